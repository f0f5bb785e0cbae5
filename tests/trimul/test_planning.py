"""TriMul's layout analysis, acceptance rules and memory, planned without a GPU."""

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.dispatch.explain import query_of_call
from cudakern.selection import selector
from cudakern.selection.choice import Choice
from cudakern.selection.settings import Settings
from tests.fixtures.tensors import meta
from tests.fixtures.variants import WGMMA, needs_wgmma

HELD = [each for each in ck.variants("trimul") if each.schedule in ("fused", "stored")]
every_held = pytest.mark.parametrize("variant", HELD, ids=lambda variant: variant.name)


def call_of(n=64, c=128, h=128, dtype=torch.bfloat16, **keywords):
    gates = h if keywords.get("gate") == "hidden" else c
    shapes = {"p_in": (2 * h, c), "g_in": (2 * h, c), "p_out": (c, h), "g_out": (gates, c)}
    weights = {f"{name}_weight": meta(*shape, dtype=dtype) for name, shape in shapes.items()}
    return {"x": meta(n, n, c, dtype=dtype)} | weights | keywords


def query_of(**keywords):
    return query_of_call(ck.trimul, **call_of(**keywords))


def explain(**keywords):
    return ck.explain(ck.trimul, **call_of(**keywords))


def sizes_of_x(**keywords):
    """The workspace, and what is allocated for the output."""
    plan = selector.select(query_of(**keywords), Settings()).plan
    size = call_of(**keywords)["x"].nbytes
    return plan.workspace_bytes / size, max(plan.output_bytes / size, 1)


@pytest.mark.parametrize(
    ("x", "mask", "expected"),
    [
        (meta(2, 3, 8, 8, 128), None, (6, "rows", 1)),
        (meta(2, 3, 8, 8, 128), meta(2, 1, 8, 8), (3, "rows", 1)),
        (meta(3, 5, 8, 8, 128).transpose(0, 1), None, (5, "rows", 1)),
        (meta(8, 8, 128).transpose(0, 1), None, (1, "columns", 1)),
        (meta(9, 9, 256)[1:, 1:, 128:], None, (1, "rows", 1)),
        (meta(8, 8, 129)[..., :128], None, (1, "rows", 0)),
        (meta(8, 8, 256)[..., ::2], None, (1, "rows", 0)),
    ],
)
def test_how_x_is_read(x, mask, expected):
    traits = query_of(x=x, mask=mask).traits
    assert (traits["batch"], traits["x"], traits["aligned"]) == expected


@needs_wgmma
@pytest.mark.parametrize(
    ("dtype", "precision", "word"),
    [
        (torch.bfloat16, None, "_bf16_"),
        (torch.float16, None, "_f16_"),
        (torch.float32, "bfloat16", "_bf16_"),
        (torch.float32, "tf32", "_f16_"),
        (torch.float32, "ieee", "_f16x2_"),
        (torch.float64, None, "_plain"),
    ],
)
def test_a_precision_is_served_by_its_own_arithmetic_and_the_catch_all(dtype, precision, word):
    explanation = explain(dtype=dtype, precision=precision)
    assert word in explanation.chosen
    assert {name for name in explanation.candidates if word not in name} <= {"trimul_plain"}


def test_the_catch_all_comes_last():
    assert explain().candidates[-1] == "trimul_plain"


@every_held
def test_a_variant_that_holds_rows_says_why_it_refuses(variant):
    _, c, h = variant.tile

    def refusal(**keywords):
        call = {"c": c, "h": h, "dtype": variant.dtypes[0]} | keywords
        return query_of(**call).refusals.get(variant.name)

    assert refusal() is None
    assert f"C up to {c}" in refusal(c=c + 8) and f"H up to {h}" in refusal(h=h + 8)
    assert "aligned" in refusal(c=c - 1)
    assert "computes to" in refusal(dtype=torch.float32, precision="ieee")


@every_held
def test_a_bad_argument_is_refused(variant):
    query = query_of(c=variant.tile[1], h=variant.tile[2], dtype=variant.dtypes[0])
    for arguments, reason in [
        ({"emit_parts": 99}, "from 0 to"),
        ({"split": 2}, "no argument split"),
        ({"cached": 3 if variant.architecture == "sm90" else 1}, "takes cached from 0 to"),
    ]:
        with pytest.raises(native.core.Refusal, match=reason):
            selector.planned(query, Settings(), False, Choice.of(variant.name, arguments), "")


def test_the_contraction_is_the_matmul_familys_and_can_be_forced():
    (part,) = explain(n=512).parts
    assert part.chosen.startswith("matmul_wgmma" if WGMMA else "matmul_mma")
    assert "part (" in str(explain(n=512))
    with ck.force("matmul_tile"):
        (part,) = explain(n=512).parts
    assert (part.chosen, part.source) == ("matmul_tile", "forced")


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("n", [512, 513, 701, 1025, 4100])
@pytest.mark.parametrize("width", [64, 100, 128, 192, 256, 512])
def test_one_operand_is_kept_in_the_output(n, direction, width, request):
    if width == 100 or (n, width) == (513, 512):
        reason = (
            "the padded gates do not fit in b" if width == 100 else "padding and weights add up"
        )
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    workspace, output = sizes_of_x(n=n, c=width, h=width, direction=direction)
    assert workspace > 2 and workspace + output <= 3.1


@pytest.mark.parametrize("gpu", ["H100", "A100", "4090"])
@pytest.mark.parametrize("n", [512, 701, 1024])
def test_a_large_fp16_call_keeps_its_fp32_sums_in_the_same_memory(built_as, gpu, n):
    if native.build().starter and not (WGMMA and gpu == "H100"):
        pytest.skip("needs CUDAKERN_VARIANTS=all")
    built_as(architectures=[(80, True), (90, False)])
    assert sum(sizes_of_x(n=n, dtype=torch.float16, gpu=gpu)) <= 3.1


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("n", [1024, 2048, 4100])
def test_in_place_keeps_one_operand_and_a_band(n, direction):
    workspace, output = sizes_of_x(n=n, direction=direction, inplace=True)
    assert 1 < workspace <= 1.5 and output == 1
