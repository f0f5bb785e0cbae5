"""trimul's memory, and sizes that overflow 32-bit offsets and grid limits."""

import contextlib

import pytest
import torch

import cudakern as ck
from cudakern.bench import memory
from cudakern.bench.trimul import cases
from tests.fixtures.calls import assert_accurate
from tests.fixtures.variants import sm80
from tests.trimul.backward_oracle import (
    assert_each_accurate,
    expected_gradients,
    gradients,
    upstream_for,
)
from tests.trimul.oracle import PARAMETERS, check, random_call, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("untuned")]


@pytest.fixture(autouse=True)
def _leaves_the_card_to_others():
    yield
    torch.cuda.empty_cache()


def forced_or_chosen(name):
    catch_alls = {"plain": ["trimul_plain"], "composed": ["trimul_grad_composed"]}
    names = {"chosen": [], "sm80": sm80("trimul", "matmul"), **catch_alls}[name]
    return ck.force(*names) if names else contextlib.nullcontext()


@pytest.mark.large
def test_more_than_two_billion_elements():
    """By sampled rows, the first and last among them. One test, to hold one such x at a time."""
    for text in ("4100", "4100,incoming,bias", "4100,inplace", "4100,incoming,inplace,fp16"):
        case = cases.case(f"trimul:{text}")
        for name in ("chosen", "sm80"):
            with forced_or_chosen(name):
                assert_accurate(*case.samples(case.make_inputs("cuda"))[:3], f"{name} {text}")
            torch.cuda.empty_cache()


@pytest.mark.large
@pytest.mark.parametrize("name", ["chosen", "composed"])
def test_gradients_of_more_than_two_billion_elements(name):
    """Only the last residues are unmasked, so their gradients are those of a small call."""
    small, n, corner = random_call("cuda", n=48, c=128, batch=()), 4100, (slice(-48, None),) * 2
    upstream, names = upstream_for(small), ["x", *PARAMETERS]

    def padded(tensor):
        large = tensor.new_zeros(n, n, *tensor.shape[2:])
        large[corner] = tensor
        return large

    large = small | {"x": padded(small["x"]), "mask": padded(small["mask"])}
    if torch.cuda.mem_get_info()[0] < 8 * large["x"].nbytes:
        pytest.skip("needs 40 GB of free GPU memory")
    with forced_or_chosen(name):
        found = gradients(run, large, names, padded(upstream))
    assert not found["x"][:-48].any()
    found["x"] = found["x"][corner]
    assert_each_accurate(found, *expected_gradients(small, names, upstream))


@pytest.mark.parametrize(
    ("name", "c"), [("chosen", 16), ("chosen", 12), ("sm80", 16), ("plain", 16)]
)
def test_more_batch_items_than_a_grid_dimension(name, c):
    with forced_or_chosen(name):
        check(random_call("cuda", n=2, c=c, batch=(66_000,)))


@pytest.mark.parametrize("setting", ["bf16", "fp16", "tf32", "fp32"])
def test_long_sums_are_as_accurate_as_pytorchs(setting):
    case = cases.case(f"trimul:1201,64,{setting},bias")
    with case.global_state("cuda"):
        assert_accurate(*case.samples(case.make_inputs("cuda"))[:3], setting)


@pytest.mark.parametrize(
    ("text", "sizes_of_x"),
    [
        ("512", 3.1),
        ("701,incoming,fp16", 3.1),
        ("512,256", 3.1),
        ("2048,inplace", 1.5),
        ("2048,inplace,incoming", 1.5),
        ("768,train", 8),
        ("768,256,incoming,train", 8),
    ],
)
def test_peak_memory(text, sizes_of_x):
    case = cases.case(f"trimul:{text}")
    assert memory.peak(case.ours, case.make_inputs("cuda")) <= sizes_of_x
