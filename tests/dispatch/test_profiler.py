"""A profile shows each op under its own name, on every route."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import cudakern as ck
from tests.dispatch.test_eager_route import (
    averaging,
    outer_product_mean,
    self_attention,
    transition,
)
from tests.trimul import oracle as trimul_oracle

pytestmark = pytest.mark.usefixtures("untuned")

CALLS = {
    "matmul": (ck.matmul, [(5, 8), (8, 6)]),
    "linear": (ck.linear, [(5, 8), (6, 8), (6,)]),
    "conv2d": (ck.conv2d, [(2, 8, 5, 5), (8, 8, 3, 3)]),
    "max_pool2d": (lambda x: ck.max_pool2d(x, 2), [(2, 8, 4, 4)]),
    "add": (ck.add, [(5,), (5,)]),
    "triangle_attention": (ck.triangle_attention, [*[(1, 3, 2, 5, 8)] * 3, (1, 1, 2, 5, 5)]),
    "triangle_self_attention": (lambda x: self_attention(x, *[x[0].detach()] * 6), [(8, 8, 8)]),
    "transition": (lambda x: transition(x, *[x.detach()] * 3), [(8, 8)]),
    "pair_bias": (lambda x: ck.pair_bias(x, x[0].detach()), [(5, 5, 8)]),
    "outer_product_mean": (
        lambda m: outer_product_mean(m, *[m[0, :2].detach()] * 3),
        [(3, 5, 4)],
    ),
    "pair_weighted_averaging": (lambda m: averaging(m, m, *[m[0].detach()] * 4), [(8, 8, 8)]),
}


def our_events(run):
    """Of a call that repeats an earlier one, as nearly all in a profile do."""
    run()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as found:
        run()
    return [each for each in found.events() if each.name.startswith("cudakern::")]


@pytest.mark.parametrize("name", CALLS)
def test_inference_and_training(device, name):
    function, shapes = CALLS[name]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    (event,) = our_events(lambda: function(*inputs))
    assert event.name == f"cudakern::{name}"
    assert event.input_shapes[: len(shapes)] == [list(shape) for shape in shapes]

    inputs[0].requires_grad_()
    forward, backward, *_ = our_events(lambda: function(*inputs).sum().backward())
    trained = event.name + "_training" * (name == "triangle_self_attention")
    assert (forward.name, backward.name) == (trained, f"{trained}Backward")


def test_results_that_are_written_into_a_given_tensor(device):
    a, out = torch.randn(2, 8, 8, device=device)
    call = trimul_oracle.random_call(device, n=5, inplace=True)
    events = our_events(lambda: (ck.matmul(a, a, out=out), trimul_oracle.run(call)))
    assert [each.name for each in events] == ["cudakern::matmul", "cudakern::trimul"]


def test_trimul_in_training(device):
    call = trimul_oracle.random_call(device, n=5)
    call["x"].requires_grad_()
    names = {each.name for each in our_events(lambda: trimul_oracle.run(call).sum().backward())}
    assert names >= {"cudakern::trimul_training", "cudakern::trimul_trainingBackward"}
