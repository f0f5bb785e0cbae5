"""Every matmul variant, forced on every form that it takes. A new one needs no new test."""

import pytest
import torch

import cudakern as ck
from cudakern.bench.accuracy import judge
from cudakern.bench.cublas import tf32
from tests.fixtures.products import operands
from tests.fixtures.variants import runs_here
from tests.gemm.calls import Plain
from tests.gemm.variant_calls import JOBS, calls_for, choices_for
from tests.gemm.variants import FP8, TYPED_VARIANTS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]


def every(*kinds):
    return pytest.mark.parametrize(
        "tested", [x for x in TYPED_VARIANTS if x.kind in kinds], ids=str
    )


@pytest.fixture(autouse=True)
def _runs_here(tested):
    if not runs_here(tested.variant):
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize(
    ("tested", "job"),
    [
        pytest.param(tested, job, id=f"{tested}-{job.__name__}")
        for tested in TYPED_VARIANTS
        for job in JOBS
        if any(calls_for(tested, job))
    ],
)
def test_every_call_is_right(tested, job):
    found = []
    for call, arguments in calls_for(tested, job):
        lines = list(call.faults(choices_for(tested, call, arguments), "cuda"))
        found += lines[:2] + [f"  and {len(lines) - 2} more for this call"] * (len(lines) > 2)
    if found:
        pytest.fail("\n".join(found), pytrace=False)


@every("tf32", "tf32x3")
def test_fp32_sums_are_as_accurate_as_cublas(tested):
    a, b = torch.randn(2, 1024, 4096, device="cuda")
    with tf32(tested.kind == "tf32"), ck.force(f"{tested.variant.name} split=1"):
        verdict = judge(ck.matmul(a, b.T), a @ b.T, a.double() @ b.T.double())
    assert verdict.accurate, verdict


@every("fp8", "fp8fast")
def test_fp8_sums_are_as_accurate_as_cublas(tested):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("cuBLAS has no fp8 on this GPU")
    a = torch.randn(512, 8192, device="cuda").to(tested.dtype)
    b = torch.randn(512, 8192, device="cuda").to(torch.float8_e4m3fn).T
    one, is_fast = torch.ones((), device="cuda"), tested.kind == "fp8fast"
    with ck.force(f"{tested.variant.name} split=1"):
        ours = ck.scaled_mm(a, b, one, one, out_dtype=torch.float32, fast_accumulation=is_fast)
    peers = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=is_fast)
    verdict = judge(ours, peers, a.double() @ b.double())
    assert verdict.accurate, verdict


@pytest.mark.parametrize(
    "tested", [x for x in TYPED_VARIANTS if x.dtype in FP8 and x.is_multistage], ids=str
)
def test_each_fp8_value_is_widened_exactly(tested):
    """Subnormals, infinities and NaN too, in either operand and at each place in a step."""
    codes = torch.zeros(256, 32, 32, dtype=torch.uint8, device="cuda")
    codes.diagonal(0, 1, 2).copy_(torch.arange(256)[:, None])
    values, one = codes.view(-1, 32).view(tested.dtype), torch.ones((), device="cuda")
    expected = values.float().sum(1, keepdim=True).expand(-1, 16)
    for other in FP8:
        ones = torch.ones(16, 32, device="cuda").to(other)
        with ck.force(tested.variant.name):
            left = ck.scaled_mm(values, ones.T, one, one, out_dtype=torch.float32)
            right = ck.scaled_mm(ones, values.T, one, one, out_dtype=torch.float32)
        for found in (left, right.T):
            torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


@every("i8")
def test_int8_sums_are_exact_past_the_digits_of_fp32(tested):
    a, b = torch.randint(100, 128, (2, 72, 20_000), dtype=torch.int8, device="cuda")
    exact = a.double() @ b.T.double()
    for split in (1, 3):
        with ck.force(f"{tested.variant.name} split={split}"):
            error = (ck.matmul(a, b.T) - exact).abs().max().item()
        assert error == 0, f"split={split}: sums near {exact.mean():.3g} are off by up to {error}"


@every("bf16", "f16", "tf32", "tf32x3")
def test_a_chain_of_overlapped_launches_gives_the_same_bits(tested):
    """Each kernel starts before the last has ended, and reads what that one writes."""
    x, weight = operands(384, 1024, 1024, dtype=tested.dtype)
    weight, call = weight / 32, Plain((384, 1024, 1024))

    def chain(wait):
        y = x
        buffers = [torch.zeros_like(x), torch.zeros_like(x)]
        torch.cuda._sleep(0 if wait else 3_000_000)  # lets the launches queue up
        for step in range(12):
            split, layers = ((1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (1, 2))[step // 2]
            arguments = f"split={split} cluster_m={1 + step % 2} cluster_k={layers}"
            (choice,) = tested.choices(call, [arguments])
            with tf32(tested.kind == "tf32"), ck.force(choice):
                y = ck.matmul(y, weight, out=buffers[step % 2])
            if wait:
                torch.cuda.synchronize()
        return y

    expected = chain(wait=True)
    assert expected.isfinite().all() and expected.any()
    assert torch.equal(chain(wait=False), expected)
