"""trimul's gradients, forward mode and vmap, against those of the formula."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from tests.fixtures.calls import tensors_of
from tests.trimul.backward_oracle import check_gradients, gradients
from tests.trimul.oracle import DIRECTIONS, GATES, PARAMETERS, exact, random_call, run

pytestmark = pytest.mark.usefixtures("untuned")

TIGHT = {"rtol": 1e-9, "atol": 1e-9}


@pytest.fixture
def small(device):
    """A float64 call, whose mask is not just 0 and 1."""

    def make(**keywords):
        mask = torch.rand(5, 5, dtype=torch.float64, device=device)
        return random_call(device, "fp64", n=5, c=8, h=6, mask=mask, **keywords)

    return make


def of_tensors(function, call):
    """`function` of a dict of tensors that replace the call's."""
    return lambda tensors: function(call | tensors)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("residual", [False, True])
def test_every_gradient_in_float64(small, direction, gate, residual):
    call = small(direction=direction, gate=gate, residual=residual)
    question = call, list(tensors_of(call)), torch.randn_like(call["x"])
    assert_close(gradients(run, *question), gradients(exact, *question), **TIGHT)


def test_each_gradient_alone_from_an_expanded_upstream(small):
    call = small()
    upstream = call["x"].new_ones(()).expand_as(call["x"])
    for name in tensors_of(call):
        question = call, [name], upstream
        assert_close(gradients(run, *question), gradients(exact, *question), **TIGHT)


def test_gradients_with_a_bool_mask_and_no_biases(small):
    call = small(**{name: None for name in PARAMETERS if "bias" in name})
    question = (
        call | {"mask": call["mask"] < 0.8},
        ["x", "p_in_weight"],
        torch.randn_like(call["x"]),
    )
    assert_close(gradients(run, *question), gradients(exact, *question), **TIGHT)


@pytest.mark.parametrize("setting", ["bf16", "fp16", "ieee", "mixed", "bfloat16", "autocast-bf16"])
@pytest.mark.parametrize("residual", [False, True])
def test_gradients_are_as_accurate_as_pytorchs(device, setting, residual):
    """Each has its tensor's dtype."""
    call = random_call(device, setting, n=24, residual=residual)
    check_gradients(call, upstream=torch.randn_like(call["x"]).bfloat16())


def test_the_result_may_be_changed_before_the_backward_pass(small):
    call = small()
    question = call, ["x", "g_out_weight"], torch.randn_like(call["x"])
    ours = gradients(lambda each: run(each).add_(each["x"]), *question)
    assert_close(ours, gradients(lambda each: exact(each) + each["x"], *question), **TIGHT)


def test_a_second_derivative(small):
    call = small()

    def second(function):
        x, weight = (call[name].detach().requires_grad_() for name in ("x", "p_in_weight"))
        result = function(call | {"x": x, "p_in_weight": weight})
        (first,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (x, weight))

    assert_close(second(run), second(exact), **TIGHT)


@pytest.mark.parametrize("names", [["x"], ["mask"], ["g_out_bias"], ["x", "mask", *PARAMETERS]])
@pytest.mark.parametrize("route", ["duals", "torch.func"])
def test_forward_mode(small, names, route):
    call = small(direction="incoming", residual=True)
    primals = {name: call[name].clone() for name in names}
    tangents = {name: torch.randn_like(call[name]) for name in names}

    def jvp(function):
        if route == "torch.func":
            return torch.func.jvp(of_tensors(function, call), (primals,), (tangents,))
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(primals[name], tangents[name]) for name in names}
            return tuple(forward_ad.unpack_dual(function(call | duals)))

    assert_close(jvp(run), jvp(exact), **TIGHT)


@pytest.mark.parametrize(
    "names", [["x"], ["mask"], ["x", "mask"], ["p_out_weight"], ["x", "mask", *PARAMETERS]]
)
@pytest.mark.parametrize("dim", [0, -1])
def test_vmap(small, names, dim):
    call, items = small(), [small() for _ in range(3)]
    batched = {name: torch.stack([item[name] for item in items], dim) for name in names}
    expected = torch.stack([exact(call | {name: item[name] for name in names}) for item in items])
    assert_close(torch.vmap(of_tensors(run, call), dim)(batched), expected, **TIGHT)


def test_gradients_of_each_sample(small):
    call = small()

    def each_sample(function):
        def loss(weight, x):
            return function(call | {"x": x, "g_in_weight": weight}).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(call["g_in_weight"], call["x"])

    assert_close(each_sample(run), each_sample(exact), **TIGHT)
