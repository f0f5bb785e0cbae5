"""The accuracy rule on values like a trained model's, and on those that are not finite."""

import pytest
import torch

from tests.fixtures.calls import ARITHMETICS, assert_accurate
from tests.pairwise.calls import random_call, without_extras
from tests.pairwise.oracle import (
    CORE,
    LAYER,
    PAIR_BIAS,
    TRANSITION,
    check,
    describe,
    eager,
    exact,
    run,
)
from tests.pairwise.values import VALUES

_SIZES = {CORE: {"n": 70, "keys": 300}, LAYER: {"n": 37, "batch": ()}}


@pytest.mark.parametrize(("op", "kind"), [(op, kind) for op in VALUES for kind in VALUES[op]])
@pytest.mark.parametrize("setting", [*ARITHMETICS, "autocast-bf16"])
def test_values_like_a_trained_models(target, op, kind, setting):
    check(VALUES[op][kind](random_call(op, target, setting, **_SIZES.get(op, {}))), kind)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *((CORE, name) for name in ("q", "k", "v", "bias")),
        *((LAYER, name) for name in ("x", "out_weight")),
        *((TRANSITION, name) for name in ("x", "down_weight")),
        *((PAIR_BIAS, name) for name in ("x", "weight")),
    ],
)
@pytest.mark.parametrize("setting", ARITHMETICS)
def test_what_is_not_finite_spoils_only_what_reads_it(target, op, name, setting):
    """The first element lies just past another item's ragged edge."""
    call = random_call(op, target, setting, 37, width=24 if op == CORE else 104)
    call.pop("mask", None)
    pytorchs, truth, tensor = eager(call), exact(call), call[name]
    for place in [(1, *[0] * (tensor.dim() - 1)), (0, *[-1] * (tensor.dim() - 1))]:
        spoilt = call | {name: tensor.clone()}
        spoilt[name][place] = torch.nan
        reads = exact(spoilt).isnan()
        for value in (torch.nan, torch.inf):
            spoilt[name][place] = value
            result, note = run(spoilt), f"{value} at {place}: {describe(call)}"
            assert_accurate(result[~reads], pytorchs[~reads], truth[~reads], note)
            assert value == torch.inf or result[reads].isnan().all(), f"it is hidden: {note}"


@pytest.mark.parametrize("setting", ARITHMETICS)
@pytest.mark.parametrize("name", ["k", "bias"])
def test_a_masked_logit_reads_neither_its_key_nor_its_bias(target, name, setting):
    call = random_call(CORE, target, setting, keys=150)
    call["mask"] = call["mask"][0, 0, 0, 0]
    is_masked = call["mask"] == 0
    for value in (torch.nan, torch.inf):
        spoilt = call[name].masked_fill(is_masked[:, None] if name == "k" else is_masked, value)
        assert_accurate(run(call | {name: spoilt}), eager(call), exact(call), f"{value}")


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_a_hidden_row_reads_no_q_and_one_of_no_length_no_v(target, setting):
    masked = random_call(CORE, target, setting, keys=37)
    masked["mask"][:, 1] = 0
    lengths = torch.tensor([37, 0, 20], device=target).view(3, 1, 1, 1)
    for call, names in ((masked, "qk"), (masked | {"mask": None, "kv_lengths": lengths}, "qkv")):
        spoilt = {name: call[name].clone() for name in names}
        for each in spoilt.values():
            each[:, 1] = torch.nan
        assert_accurate(run(call | spoilt), eager(call), exact(call), names)


def test_exact_fp32_projections_do_not_shrink(target):
    """Tensor cores truncate. Left alone, that bias would add up through q, k and v."""
    call = without_extras(random_call(PAIR_BIAS, target, "ieee", 64, heads=64))
    truth = exact(call)
    assert abs(((run(call) - truth) * truth).sum() / truth.square().sum()) < 2**-24
