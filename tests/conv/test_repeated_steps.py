"""A training step reuses an earlier step's launches only if it matches that step."""

import re

import pytest
import torch

import cudakern as ck
from cudakern.ops.conv import training as conv_training
from tests.conv.cases import Case
from tests.conv.implementations import ours
from tests.conv.inputs import make_inputs
from tests.conv.oracle import assert_gradients, check_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]

CASE = Case(in_channels=16, out_channels=16, padding=1)
CHAIN = {"norm": "training", "residual": True, "activation": "silu"}


def fresh(**changes):
    return make_inputs(CASE, "cuda", **CHAIN | changes)


@pytest.fixture(autouse=True)
def _seen_before():
    with ck.tuning("off"):
        for _ in range(2):
            check_gradients(CASE, fresh())
        yield


def test_the_third_backward_pass_is_not_worked_out_again(monkeypatch):
    monkeypatch.setattr(conv_training.CONV_BATCH_NORM, "backward", lambda *_: pytest.fail("ran"))
    check_gradients(CASE, fresh())


@pytest.mark.parametrize(
    "changes",
    [{"offset": 3}, {"gaps": True}, {"activation": None}, {"residual": False}, {"bias": True}],
    ids=str,
)
def test_other_tensors_and_options(changes):
    for _ in range(3):
        check_gradients(CASE, fresh(**changes))
    check_gradients(CASE, fresh())


@pytest.mark.parametrize("wanted", [["x"], ["weight"], ["residual"], ["norm_bias", "x"]], ids=str)
def test_other_gradients(wanted):
    for _ in range(3):
        check_gradients(CASE, fresh(), wanted)


def test_a_step_in_which_two_tensors_were_one_does_not_mislead_the_next():
    inputs = fresh(activation="gelu")
    x = inputs.x.detach().requires_grad_()
    shared = inputs.having(x=x, residual=x.detach())
    grad = torch.randn_like(x)
    (found,) = torch.autograd.grad(ours(CASE, shared), x, grad)
    assert_gradients({"x": found}, CASE, inputs.having(residual=inputs.x), grad)
    check_gradients(CASE, fresh(activation="gelu"), ["x"])


def test_a_forced_variant_is_still_run():
    inputs = fresh()
    torch.manual_seed(1)
    usual = check_gradients(CASE, inputs)["weight"]
    with ck.force("conv_direct"), torch.profiler.profile() as profile:
        torch.manual_seed(1)
        torch.testing.assert_close(
            check_gradients(CASE, inputs)["weight"], usual, atol=0.5, rtol=0.05
        )
    assert not [
        event.name for event in profile.events() if re.search("cudakern::sm[89]0", event.name)
    ]
