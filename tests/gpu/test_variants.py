"""Every variant in the table, forced. A new variant is tested here without a new test."""

import itertools

import pytest
import torch

import cudakern as ck
from cudakern.ops.explain import query_of_call
from tests.oracle import LAYOUTS, WGMMA, assert_guards_intact, assert_product, guarded, operands

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]

every_variant = pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        pytest.param(variant, dtype, id=f"{variant.name}-{str(dtype)[6:]}")
        for variant in ck.variants("matmul")
        for dtype in variant.dtypes
    ],
)
every_wgmma = pytest.mark.parametrize("variant", WGMMA, ids=lambda variant: variant.name)


@pytest.fixture(autouse=True)
def _runs_here(variant):
    if variant.architecture == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def check(name, a, b, out_dtype=None):
    out = guarded(*a.shape[:-1], b.shape[-1], dtype=out_dtype or a.dtype).fill_(torch.nan)
    with ck.force(name):
        ck.matmul(a, b, out_dtype=out_dtype, out=out)
    assert_product(out, a, b, note=f"{name} {a.shape} {a.stride()} {b.shape} {b.stride()}")
    assert_guards_intact(out)


def check_with_bias(name, a, b):
    bias = guarded(b.shape[-1], dtype=a.dtype, offset=1)
    with ck.force(name):
        assert_product(ck.linear(a, b.T, bias), a, b, bias, note=f"{name} {a.shape} {b.shape}")


@every_variant
def test_full_ragged_and_many_tiles(variant, dtype):
    m, n, k = variant.tile
    side = int(torch.cuda.get_device_properties(0).multi_processor_count ** 0.5)
    shapes = [
        (2 * m, 2 * n, (variant.stages + 2) * k),
        (m + 1, 2 * n - 1, 2 * k + 1),
        (m - 1, n + 8, 3 * k - 1),
        (1, 1, 1),
        ((2 * side + 1) * m - 3, (2 * side + 1) * n - 8, 3 * k),  # each block takes 4 or 5 tiles
    ]
    for shape, layout in itertools.product(shapes, LAYOUTS):
        a, b = operands(*shape, layout, dtype=dtype)
        check(variant.name, a, b)
        if layout == "nt":
            check_with_bias(variant.name, a, b)


@every_variant
def test_batches_unaligned_inputs_and_wide_outputs(variant, dtype):
    m, n, k = variant.tile
    a, b = operands(m + 5, n + 8, k + 3, "nn", batch=(2, 3), dtype=dtype)
    check(variant.name, a, b)
    check(variant.name, a, b[:1])
    for layout in LAYOUTS:
        odd = operands(m + 3, n + 5, 2 * k + 7, layout, (2,), dtype=dtype, offset=1, pitch_step=1)
        check(variant.name, *odd)
    if dtype.itemsize == 2:
        check(variant.name, a, b, torch.float32)
        check(variant.name, a, b[..., :-1], torch.float32)


@every_wgmma
def test_every_kind_of_argument(variant):
    m, n, k = variant.tile
    dtype = variant.dtypes[0]
    clusters = ["", "cluster_m=2", "cluster_n=2", "cluster_m=2 cluster_n=2"]
    clusters += ["cluster_m=4", "cluster_n=4"]
    orders = itertools.cycle(["raster=0 swizzle=1", "raster=1 swizzle=2", "raster=0 swizzle=4"])
    for layout in LAYOUTS:
        a, b = operands(9 * m - 7, 7 * n - 8, 7 * k + 9, layout, dtype=dtype)
        for cluster, swap, split in itertools.product(clusters, (0, 1), (1, 5)):
            name = f"{variant.name} {cluster} swap={swap} split={split} {next(orders)}"
            (check_with_bias if layout[0] == "n" else check)(name, a, b)


@every_wgmma
def test_all_that_it_offers_on_skinny_and_long_problems(variant):
    for shape, batch in [((3, 1001, 1100), ()), ((70, 45, 20000), ()), ((33, 40, 2000), (2, 2))]:
        a, b = operands(*shape, "nt", batch, dtype=variant.dtypes[0])
        for _, choice in query_of_call(ck.matmul, a, b).ranking:
            if choice.variant == variant.name:
                check(str(choice), a, b, torch.float32 if batch else None)


@every_wgmma
def test_shared_tiles_with_any_number_of_rows(variant):
    """The blocks of a cluster split a ragged tile's rows unevenly."""
    a, b = operands(70, 600, 200, dtype=variant.dtypes[0])
    for rows, cluster in itertools.product([1, 2, 3, 7, 13, 33, 63, 70], (2, 4)):
        check(f"{variant.name} cluster_n={cluster}", a[:rows], b)
        check(f"{variant.name} cluster_m={cluster} swap=1", a[:rows], b)


@every_wgmma
def test_a_transposed_output(variant):
    a, b = operands(200, 136, 96, batch=(2,), dtype=variant.dtypes[0])
    for swap in (0, 1):
        out = guarded(2, 136, 200, dtype=a.dtype).fill_(torch.nan)
        with ck.force(f"{variant.name} swap={swap}"):
            ck.matmul(a, b, out=out.mT)
        assert_product(out.mT, a, b)
        assert_guards_intact(out)


@every_wgmma
def test_a_chain_of_overlapped_launches_gives_the_same_bits(variant):
    """Each kernel starts before the last has ended, and reads what that one writes."""
    x, weight = operands(384, 1024, 1024, dtype=variant.dtypes[0])
    weight = weight / 32

    def chain(wait):
        y = x
        buffers = [torch.zeros_like(x), torch.zeros_like(x)]
        torch.cuda._sleep(0 if wait else 3_000_000)  # lets the launches queue up
        for step in range(12):
            with ck.force(f"{variant.name} split={1 + step % 3} cluster_m={1 + step % 2}"):
                y = ck.matmul(y, weight, out=buffers[step % 2])
            if wait:
                torch.cuda.synchronize()
        return y

    expected = chain(wait=True)
    assert expected.isfinite().all() and expected.any()
    assert torch.equal(chain(wait=False), expected)
