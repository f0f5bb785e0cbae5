"""trimul's gradients against float64, for each precision, width and kind of mask."""

import pytest
import torch
from torch.testing import assert_close

from cudakern.bench import cublas
from tests.fixtures.calls import SETTINGS, scaled, tensors_of
from tests.trimul.backward_oracle import (
    NO_BIASES,
    assert_each_accurate,
    check_gradients,
    differentiable,
    expected_gradients,
    gradients,
    run_apart,
    training_call,
    upstream_for,
)
from tests.trimul.oracle import DIRECTIONS, GATES, PARAMETERS, PROJECTIONS, eager, exact, run

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")

TIGHT = {"rtol": 1e-9, "atol": 1e-9}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("gate", GATES)
def test_each_gradient_meets_the_accuracy_rule(device, setting, gate):
    for turn, direction in enumerate(DIRECTIONS):
        residual = turn == GATES.index(gate)
        check_gradients(
            training_call(device, setting, direction=direction, gate=gate, residual=residual)
        )


@pytest.mark.parametrize("setting", ["autocast-bf16", "tf32", "ieee"])
def test_pytorch_with_other_roundings_meets_the_rule_on_every_draw(setting):
    def rescaled(call):
        weights = {f"{layer}_weight": call[f"{layer}_weight"] / 1.37 for layer in PROJECTIONS}
        return eager(scaled(call, norm_in=1.37, norm_out=1.37) | weights)

    for _ in range(30):
        check_gradients(training_call("cpu", setting, 13, 20, 45), PARAMETERS, function=rescaled)


@pytest.mark.parametrize(
    "widths", [(128, 128), (256, 256), (64, 128), (384, 128), (100, 36)], ids=str
)
def test_the_widths_of_models_and_others(device, widths):
    check_gradients(training_call(device, "bf16", 23, *widths, **NO_BIASES))
    check_gradients(training_call(device, "autocast-bf16", 23, *widths), function=run_apart)


@pytest.mark.parametrize("batch", [(), (2, 1), (2, 3)], ids=str)
def test_any_batch_with_a_mask_that_broadcasts(device, batch):
    call = training_call(device, n=33, c=32, batch=batch, direction="incoming")
    for mask in {call["mask"], call["mask"][(0,) * len(batch[:1])], call["mask"][..., :1, :]}:
        check_gradients(call | {"mask": mask}, note=f"mask {tuple(mask.shape)}")


@pytest.mark.parametrize("gate", GATES)
def test_in_float64_the_gradients_are_the_formulas(device, gate):
    call = training_call(device, "fp64", 13, 12, 7, gate=gate, residual=True)
    question = call, differentiable(call), upstream_for(call)
    assert_close(gradients(run, *question), gradients(exact, *question), **TIGHT)


@pytest.mark.parametrize("setting", ["bf16", "fp16", "ieee"])
@pytest.mark.parametrize(("n", "batch"), [(0, (2,)), (5, (0,)), (5, (2, 0))])
def test_no_pixels_give_zeros(device, setting, n, batch):
    call = training_call(device, setting, n, batch=batch)
    found = gradients(run, call, differentiable(call), upstream_for(call))
    assert_close(found, {name: torch.zeros_like(call[name]) for name in found}, rtol=0, atol=0)


def test_the_gradient_of_a_sum(device):
    call = training_call(device, residual=True)
    check_gradients(call, upstream=call["x"].new_ones(()).expand_as(call["x"]))


def test_fp16_survives_a_contraction_beyond_its_range(device):
    call = scaled(training_call(device, "fp16"), p_in=300)
    assert not eager(call).isfinite().all()
    check_gradients(call, peer=lambda each: eager(each, wide_sums=True))


def test_ieee_holds_whatever_the_tf32_switch_says(device):
    call = training_call(device, "ieee")
    names, upstream = differentiable(call), upstream_for(call)
    with cublas.tf32(True):
        ours = gradients(run, call, names, upstream)
    assert_each_accurate(ours, *expected_gradients(call, names, upstream))


@pytest.mark.parametrize("setting", ["bf16", "autocast-bf16", "ieee"])
def test_a_backward_pass_inside_autocast_is_the_same(device, setting):
    call = training_call(device, setting)
    leaves = [each.requires_grad_() for each in tensors_of(call).values()]
    result, upstream = run(call), upstream_for(call)
    expected = torch.autograd.grad(result, leaves, upstream, retain_graph=True)
    with torch.autocast(device, torch.float16):
        assert_close(torch.autograd.grad(result, leaves, upstream), expected, rtol=0, atol=0)
