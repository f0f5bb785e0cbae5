"""Sizes that overflow 32-bit offsets and grid limits."""

import pytest
import torch

import cudakern as ck
from tests.oracle import assert_product

pytestmark = pytest.mark.gpu


def forced_or_chosen(name):
    return ck.force(name) if name else ck.tuning("off")


@pytest.mark.large
def test_more_than_two_billion_elements():
    """One test, so that parallel workers do not hold several of these tensors at once."""
    rows = (1 << 24) + 1000
    x = torch.randn(rows, 128, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(128, 128, dtype=torch.bfloat16, device="cuda")
    for name in (None, "matmul_tile", "matmul_naive"):
        for a, b in [(x, weight), (x[:, 1:], weight[:-1]), (x[:, :8], weight[:8, :127])]:
            with forced_or_chosen(name):
                y = ck.matmul(a, b)
            for part in (
                slice(0, 500),
                slice(rows // 2 - 500, rows // 2 + 500),
                slice(-2000, None),
            ):
                assert_product(y[part], a[part], b, note=name)
            del y

    # Along K, only the last rows count, so an offset that wraps finds zeros.
    x[:-300] = 0
    with ck.tuning("off"):
        assert_product(ck.matmul(x.T, x), x[-300:].T, x[-300:])
    del x, a
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", [None, "matmul_tile", "matmul_naive"])
def test_more_batch_items_than_a_grid_dimension(name):
    a = torch.randn(70_000, 3, 16, dtype=torch.float16, device="cuda")
    b = torch.randn(70_000, 16, 8, dtype=torch.float16, device="cuda")
    with forced_or_chosen(name):
        assert_product(ck.matmul(a, b), a, b)


@pytest.mark.parametrize("shape", [(1, 2048, 8192), (64, 64, 65536), (1024, 1024, 4096)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_long_sums_are_as_accurate_as_pytorchs(shape, dtype):
    m, n, k = shape
    a, b = (torch.randn(size, dtype=dtype, device="cuda") for size in [(m, k), (k, n)])
    assert_product(ck.matmul(a, b), a, b)
