"""The four ops' gradients, forward mode and vmap, against those of their formulas."""

import pytest
import torch
from torch.testing import assert_close

from cudakern.ops.attention import formula
from tests.fixtures.calls import input_name, tensors_of
from tests.pairwise.calls import every_op, random_call
from tests.pairwise.gradients import floats_of, gradients
from tests.pairwise.oracle import CORE, LAYER, TRANSITION, exact, run
from tests.pairwise.values import MASKS

pytestmark = pytest.mark.usefixtures("untuned")

TIGHT = {"rtol": 1e-9, "atol": 1e-9}
_OPTIONS = {
    CORE: {"keys": 7, "scale": 0.4},
    LAYER: {"head_width": 3, "node": "ending", "transpose_bias": True, "residual": True},
    TRANSITION: {"residual": True},
}


@pytest.fixture
def small(device, op):
    """A float64 call. Its mask hides some rows whole."""
    call = random_call(op, device, "fp64", n=5, width=8, **_OPTIONS.get(op, {}))
    return call | ({"mask": MASKS["some rows hidden"](call["mask"])} if "mask" in call else {})


def assert_as_the_formula(derivative, call):
    """`derivative` takes a function of a dict of tensors that replace the call's."""
    ours, expected = (derivative(lambda some, f=f: f(call | some)) for f in (run, exact))
    assert_close(ours, expected, **TIGHT)


@every_op
def test_all_gradients_and_each_alone_from_an_expanded_upstream(small):
    result, names = run(small), [*floats_of(small)]
    ones = result.new_ones(()).expand_as(result)
    for question in [(names, torch.randn_like(result)), *(([name], ones) for name in names)]:
        assert_close(gradients(run, small, *question), gradients(exact, small, *question), **TIGHT)


@pytest.mark.parametrize("op", [CORE])
def test_the_cores_gradients_by_chunks_and_with_missing_dimensions(small, monkeypatch):
    monkeypatch.setattr(formula, "_CHUNK_LOGITS", 1)
    lengths = torch.tensor([0, 3, 9], device=small["q"].device).view(3, 1, 1, 1)
    unbatched = {name: each[0] for name, each in floats_of(small).items()}
    for call in (small, small | unbatched | {"mask": None, "kv_lengths": lengths}):
        question = call, [*floats_of(small)], torch.randn_like(run(call))
        assert_close(gradients(run, *question), gradients(exact, *question), **TIGHT)


@every_op
def test_the_result_may_be_changed_before_the_backward_pass(small):
    question = small, [input_name(small)], torch.randn_like(run(small))
    ours = gradients(lambda each: run(each).mul_(2), *question)
    assert_close(ours, gradients(lambda each: exact(each) * 2, *question), **TIGHT)


@every_op
def test_a_second_derivative(small):
    name = input_name(small)

    def second(function):
        x = small[name].clone().requires_grad_()
        (first,) = torch.autograd.grad(function({name: x}).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    assert_as_the_formula(second, small)


@every_op
def test_forward_mode(small):
    primals = {name: each.clone() for name, each in floats_of(small).items()}
    tangents = {name: torch.randn_like(each) for name, each in primals.items()}
    assert_as_the_formula(lambda f: torch.func.jvp(f, (primals,), (tangents,)), small)


@every_op
def test_vmap_over_each_tensor(small):
    for name, tensor in tensors_of(small).items():
        stacked = {name: torch.stack([tensor, tensor.flip(-1), 2 * tensor])}
        assert_as_the_formula(lambda f, stacked=stacked: torch.vmap(f)(stacked), small)


@pytest.mark.gpu
def test_the_gradient_of_the_norms_bias_alone_on_many_rows():
    call = random_call(TRANSITION, "cuda", "fp64", n=272, width=8)
    upstream = torch.randn_like(call["x"])
    ours, expected = (gradients(each, call, ["norm_bias"], upstream) for each in (run, exact))
    assert_close(ours, expected, **TIGHT)


def test_hardswishs_gradients_in_float64(device):
    call = random_call(TRANSITION, device, "fp64", n=5, width=8, activation="hardswish")
    names, upstream = [*floats_of(call)], torch.randn_like(call["x"])
    assert_close(*(gradients(each, call, names, upstream) for each in (run, exact)), **TIGHT)
