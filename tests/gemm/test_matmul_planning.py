"""`matmul`'s layout analysis and its variants' acceptance rules, planned without a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cudakern as ck
from cudakern import native
from cudakern.bench.cublas import tf32
from cudakern.dispatch.explain import query_of_call
from cudakern.selection.choice import Choice
from tests.fixtures.tensors import meta
from tests.fixtures.variants import SIXTEEN_BIT, needs_wgmma

every_variant = pytest.mark.parametrize("variant", SIXTEEN_BIT, ids=lambda variant: variant.name)


def traits(a, b, names, **options):
    found = query_of_call(ck.matmul, a, b, **options).traits
    return tuple(found[name] for name in names.split())


@pytest.mark.parametrize(
    ("a", "order"),
    [
        (meta(32, 64), "k-major"),
        (meta(64, 32).T, "mn-major"),
        (meta(32, 256)[:, 64:128], "k-major"),
        (meta(64, 64)[::2], "k-major"),
        (meta(64, 40)[:, :33].T, "mn-major"),
        (meta(64, 1).T, "k-major"),
        (meta(64, 8)[:, :1].T, "mn-major"),
        (meta(1, 64).as_strided((1, 64), (3, 1)), "k-major"),
        (meta(32, 128)[:, ::2], "strided"),
        (meta(32, 67)[:, :64], "strided"),
        (meta(1, 64).expand(32, 64), "strided"),
        (meta(1, 1).expand(32, 64), "strided"),
        (torch.empty(32, 72, dtype=torch.bfloat16)[:, 8:], "k-major"),
        (torch.empty(32, 72, dtype=torch.bfloat16)[:, 1:65], "strided"),
        (meta(32, 72)[:, 1:65], "strided"),
    ],
)
def test_how_an_operand_is_read(a, order):
    b = torch.empty(64, 16, dtype=a.dtype, device=a.device)
    assert traits(a, b, "a") == (order,)
    assert traits(b.T, a.T, "b") == (order,)


@pytest.mark.parametrize(
    ("a", "b", "sizes"),
    [
        (meta(8), meta(8), (1, 1, 1, 8)),
        (meta(2, 3, 5, 8), meta(8, 16), (1, 30, 16, 8)),
        (meta(40, 1, 8), meta(8, 16), (1, 40, 16, 8)),
        (meta(5, 40, 8).transpose(0, 1), meta(8, 16), (5, 40, 16, 8)),
        (meta(40, 9, 8)[:, :2], meta(8, 16), (2, 40, 16, 8)),
        (meta(2, 3, 5, 8), meta(2, 3, 8, 16), (6, 5, 16, 8)),
        (meta(2, 3, 5, 8), meta(2, 1, 8, 16), (2, 15, 16, 8)),
        (meta(5, 8), meta(7, 8, 16), (7, 5, 16, 8)),
        (meta(5, 8).expand(40, 5, 8), meta(8, 16), (40, 5, 16, 8)),
    ],
)
def test_batches_that_share_b_become_rows(a, b, sizes):
    assert traits(a, b, "batch m n k") == sizes


def test_how_the_output_is_written():
    a, b = meta(32, 64), meta(64, 16)
    assert traits(a, b, "out") == ("rows",)
    assert traits(a, b, "out", out=meta(16, 32).T) == ("columns",)
    assert traits(a, b[:, :15], "out") == ("strided",)


@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 8), (7, 2), None, (4, 2)],
        [(4, 8), (8, 2), None, (4, 3)],
        [(4, 8), (8, 2), None, ()],
        [(8,), (8, 2), None, ()],
        [(4, 8), (8, 2), (3,), (4, 2)],
        [(2, 4, 8), (3, 8, 2), None, (2, 4, 2)],
        [(4, 8), (8, 2), None, None],
        [(4, 8)],
    ],
)
def test_the_core_checks_shapes_for_itself(shapes):
    tensors = [
        None if shape is None else native.core.Tensor("float16", shape, [1] * len(shape), 16, False)
        for shape in shapes
    ]
    with pytest.raises(ValueError, match="matmul: "):
        native.core.traits("matmul", native.core.Problem(tensors, {}))


@every_variant
def test_what_a_tensor_core_variant_refuses(variant):
    dtype = variant.dtypes[0]
    other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16

    def refusal(m, k, dtype=dtype, **options):
        a, b = meta(m, k, dtype=dtype), meta(k, 64, dtype=dtype)
        return ck.explain(ck.matmul, a, b, **options).refused.get(variant.name)

    assert refusal(1, 1) is refusal(4097, 4099) is refusal(64, 64, out_dtype=torch.float32) is None
    assert "not float32" in refusal(64, 64, torch.float32)
    assert f"not {str(other)[6:]}" in refusal(64, 64, other)
    assert "at least 1" in refusal(64, 0)
    assert "2^31" in refusal(1 << 31, 8)


@every_variant
def test_arguments_are_checked(variant):
    reasons = {
        f"split={512 // variant.tile[2] + 1}": "cannot split K = 512",
        "split=0": "takes split from 1",
        "swizzle=0": "takes swizzle from 1",
        "speed=11": "has no argument speed",
    }
    if variant.architecture == "sm90":
        reasons["cluster_m=3"] = "has no 3 x 1 cluster"
        reasons["cluster_m=4 cluster_n=4"] = "has no 4 x 4 cluster"
        reasons["cluster_m=2 cluster_k=3"] = "has no 2 x 1 x 3 cluster"
        is_16_bit = variant.dtypes[0].itemsize == 2
        layers = f"cluster_k=2 split={256 // variant.tile[2] + 1}"
        reasons[layers] = "cannot split K = 512" if is_16_bit else "only in 16 bits"
    else:
        reasons |= {f"{name}=1": f"has no argument {name}" for name in ("swap", "cluster_m")}
    a = meta(512, 512, dtype=variant.dtypes[0])
    for arguments, reason in reasons.items():
        with pytest.raises(native.core.Refusal, match=reason):
            query_of_call(ck.matmul, a, a).plan(Choice.parse(f"{variant.name} {arguments}"))


@every_variant
def test_workspace_is_for_packs_and_splits_alone(variant):
    def workspace(a, b, arguments=""):
        choice = Choice.parse(f"{variant.name} {arguments}".strip())
        return query_of_call(ck.matmul, a, b).plan(choice).workspace_bytes

    def like(*shape):
        return meta(*shape, dtype=variant.dtypes[0])

    a = like(512, 1024)
    assert [workspace(x, y) for x in (a, like(1024, 512).T) for y in (a.T, like(1024, 8))] == [
        0
    ] * 4
    assert workspace(like(4, 1, 512, 512), like(3, 512, 512)) == 0
    assert workspace(a, a.T, "split=3") == 3 * 512 * 512 * 4
    assert workspace(a[:, ::2].expand(9, 512, 512), like(9, 512, 512)) == 512 * 512 * 2


def test_a_tf32_weight_gradient_needs_no_copy_if_its_stages_are_transposed():
    choice = "matmul_wgmma_sm90_tf32_128x256x32_coop_s4"
    if choice not in {each.name for each in ck.variants("matmul")}:
        pytest.skip("needs every variant")
    a = meta(100_000, 512, dtype=torch.float32)
    with tf32(True):
        query, along_k = query_of_call(ck.matmul, a.T, a), query_of_call(ck.matmul, a, a[:512])
    assert query.plan(Choice.parse(choice)).workspace_bytes == a.numel() * 4
    assert query.plan(Choice.parse(f"{choice} transpose=1")).workspace_bytes == 0
    assert ("transpose", 1) in query.ranking[0].choice.arguments
    with pytest.raises(native.core.Refusal, match="transposes only"):
        along_k.plan(Choice.parse(f"{choice} transpose=1"))


@needs_wgmma
@pytest.mark.parametrize(("columns", "is_narrowed"), [(3 * 256, False), (3 * 232, True)])
def test_a_tile_is_narrowed_where_that_adds_no_wave(columns, is_narrowed):
    """44 rows of tiles by 3 columns fill an H100."""
    query = query_of_call(ck.linear, meta(44 * 128, 4096), meta(columns, 4096))
    found = [
        dict(choice.arguments)
        for _, choice in query.ranking
        if "_bf16_128x256x64_" in choice.variant
    ]
    plain = {"swap": 0, "split": 1, "cluster_m": 1, "cluster_n": 1}
    assert {"narrow" in each for each in found if plain.items() <= each.items()} == {is_narrowed}


def test_few_tiles_and_a_long_k_need_no_workspace():
    query = query_of_call(ck.linear, meta(256, 8192), meta(2560, 8192))
    layered = [choice for _, choice in query.ranking if "cluster_k" in dict(choice.arguments)]
    assert min(query.plan(choice).workspace_bytes for choice in layered) == 0
    large = query_of_call(ck.linear, meta(8192, 8192), meta(8192, 8192))
    assert not any("cluster_k" in dict(choice.arguments) for _, choice in large.ranking)


def test_an_exact_product_needs_no_copy_if_its_stages_are_split():
    choice = "matmul_wgmma_sm90_tf32x3_128x64x32_coop_s6"
    if choice not in {each.name for each in ck.variants("matmul")}:
        pytest.skip("needs every variant")
    x, weight = meta(400, 768, dtype=torch.float32), meta(768, 768, dtype=torch.float32)
    with tf32(False):
        query, along_n = query_of_call(ck.linear, x, weight), query_of_call(ck.matmul, x, weight)
    assert query.plan(Choice.parse(choice)).workspace_bytes == weight.numel() * 8
    assert query.plan(Choice.parse(f"{choice} split_terms=1")).workspace_bytes == 0
    with pytest.raises(native.core.Refusal, match="splits terms only"):
        along_n.plan(Choice.parse(f"{choice} split_terms=1"))


@given(
    sizes=st.tuples(*[st.integers(0, 300) | st.integers(1, 200_000)] * 3),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
    transposed=st.booleans(),
)
def test_all_that_is_offered_can_be_planned_and_the_catch_alls_always_offer(
    sizes, dtype, transposed
):
    m, n, k = sizes
    a = meta(k, m, dtype=dtype).T if transposed else meta(m, k, dtype=dtype)
    query = query_of_call(ck.matmul, a, meta(k, n, dtype=dtype))
    assert {"matmul_naive", "matmul_tile"} <= {choice.variant for _, choice in query.ranking}
    for estimate, choice in query.ranking:
        assert estimate > 0
        assert query.plan(choice).workspace_bytes >= 0


def test_a_plan_for_a_described_gpu_does_not_run():
    plan = query_of_call(ck.matmul, meta(8, 8), meta(8, 8)).plan(Choice("matmul_tile"))
    with pytest.raises(ValueError, match="described device"):
        plan.run([16, 16, 0, 16], 0, 0)
