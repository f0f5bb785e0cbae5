"""What the four ops choose on described GPUs."""

from functools import partial

import pytest
import torch

import cudakern as ck
from cudakern.dispatch.launch import noting
from cudakern.ops.attention.layer import ROWS
from tests.fixtures.variants import needs_all
from tests.pairwise.calls import every_op, random_call
from tests.pairwise.oracle import CORE, LAYER, TRANSITION, run
from tests.pairwise.variants import VARIANTS, modes_of

pytestmark = needs_all


@pytest.fixture(autouse=True)
def _built_for_all(built_as):
    built_as(architectures=[(80, True), (90, False)])


def kernels(op, gpu, setting="bf16", n=301, **keywords):
    """The names of the variants that do the work."""
    found = run(random_call(op, "meta", setting, n, **keywords), partial(ck.explain, gpu=gpu))
    return [each.chosen for each in (found.parts if op == LAYER else [found])]


@every_op
@pytest.mark.parametrize(
    ("gpu", "kind"), [("H100", "_sm90_"), ("A100", "_sm80_"), ("4090", "_sm80_")]
)
@pytest.mark.parametrize("setting", ["bf16", "fp16", "mixed"])
def test_16_bits_run_on_the_cards_own_tensor_cores(op, gpu, kind, setting):
    names = kernels(op, gpu, setting)
    assert names and all(kind in name for name in names), names


@pytest.mark.parametrize("width", [16, 24, 32, 48, 64])
@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
def test_the_models_heads_are_not_left_to_the_catch_all(width, setting):
    assert "mma_sm" in kernels(CORE, "H100", setting, width=width)[0]


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
def test_the_models_transitions_are_one_kernel(width, setting):
    assert "_sm90_" in kernels(TRANSITION, "H100", setting, width=width)[0]


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("gpu", ["A100", "A6000", "4090"])
def test_the_models_transitions_are_one_kernel_on_ampere_and_ada(width, gpu):
    assert "_sm80_" in kernels(TRANSITION, gpu, width=width)[0]


@every_op
def test_float64_is_left_to_the_catch_alls(op):
    assert all(name.endswith(("_plain", "_composed")) for name in kernels(op, "H100", "fp64"))


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)
def test_each_variant_accepts_some_call(variant):
    assert modes_of(variant, "cpu")


def test_a_ranks_rows_keep_o_only_for_a_gradient(launches):
    x, weight = torch.ones(1, 8, 16, 64).bfloat16(), torch.ones(64, 64).bfloat16()
    layers = *[weight] * 3, torch.ones(1, 2, 16, 16), weight, None, weight, None
    rest, counts = (None, "starting", False, 1e-5, None, True, False), []
    with ck.tuning("off"), noting(lambda _, __, outputs: counts.append(len(outputs))):
        for trains in (False, True):
            ROWS.call_or_overwrite(x.requires_grad_(trains), None, None, None, *layers, *rest)
    assert counts == [1, 2]
