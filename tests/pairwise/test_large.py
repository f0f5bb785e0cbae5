"""Sizes that overflow 32-bit offsets and grid limits, long sums, and the memory of a call."""

import contextlib

import pytest
import torch

import cudakern as ck
from cudakern.bench import memory
from cudakern.bench.pairwise import cases
from cudakern.bench.pairwise.blocks import portable_variants
from tests.fixtures.calls import assert_accurate
from tests.pairwise.calls import every_op, random_call
from tests.pairwise.oracle import CORE, LAYER, check

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("untuned")]


@pytest.fixture(autouse=True)
def _leaves_the_card_to_others():
    yield
    torch.cuda.empty_cache()


def check_sampled_rows(text):
    case = cases.case(text)
    for name, names in {"chosen": [], "portable": portable_variants()}.items():
        with ck.force(*names) if names else contextlib.nullcontext(), case.global_state("cuda"):
            assert_accurate(*case.samples(case.make_inputs("cuda"))[:3], f"{name} {text}")
        torch.cuda.empty_cache()


@pytest.mark.large
def test_more_than_two_billion_elements():
    """By sampled rows, the first and last among them. One test, to hold one such x at a time."""
    for text in (
        "attention:4100,strided",
        "attention-layer:4100,residual",
        "attention-layer:4100,ending,residual,inplace",
        "transition:4100,residual,inplace",
        "pair-bias:4100",
    ):
        check_sampled_rows(text)


@every_op
def test_more_batch_items_than_a_grid_dimension(op):
    sizes = {CORE: {"rows": 1, "heads": 1}, LAYER: {"heads": 1, "head_width": 16}}.get(op, {})
    check(random_call(op, "cuda", n=2, batch=(66_000,), width=16, **sizes))


def test_more_rows_than_a_grid_dimension():
    check(random_call(CORE, "cuda", n=2, batch=(), rows=66_000, width=16))


@pytest.mark.parametrize("setting", ["bf16", "fp16", "tf32", "ieee"])
def test_long_sums_are_as_accurate_as_pytorchs(setting):
    call = random_call(CORE, "cuda", setting, 70, keys=5003)
    check(call | {"v": call["v"] + 1})


@pytest.mark.parametrize(
    ("text", "sizes_of_input"),
    [
        ("attention:384", 1.2),
        ("attention:384,strided", 1.2),
        ("attention-layer:384,ending", 5.3),
        ("attention-layer:1024,residual,inplace", 1.5),
        ("attention-layer:1024,ending,residual,inplace", 1.5),
        *((f"transition:384,c{c}", 1.1) for c in (64, 128, 256)),
        ("transition:384,residual,inplace", 0.1),
        ("pair-bias:384,autocast", 0.1),
    ],
)
def test_peak_memory(text, sizes_of_input):
    """With the result. It leaves no room for a copy of the input, or for the hidden values."""
    case = cases.case(text)
    with case.global_state("cuda"):
        assert memory.peak(case.ours, case.make_inputs("cuda")) <= sizes_of_input
