"""What trimul's backward pass saves, frees and skips, and that steps do not affect each other."""

from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import cudakern as ck
from cudakern.ops.trimul import backward
from cudakern.selection import selector
from tests.fixtures.calls import tensors_of
from tests.fixtures.recorder import Recorder
from tests.trimul.backward_oracle import (
    assert_same_bits,
    check_gradients,
    differentiable,
    gradients,
    run_apart,
    training_call,
    upstream_for,
)
from tests.trimul.oracle import DIRECTIONS, PARAMETERS, assert_update, run

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")


@pytest.mark.parametrize("setting", ["bf16", "autocast-bf16", "tf32"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["x"], {"emit_grad": [False], "project_grad": [False, False]}),
        (["x", "mask"], {"emit_grad": [False], "project_grad": [False, True]}),
        (PARAMETERS[2:6], {"emit_grad": [False], "project_grad": [True, False]}),
        (PARAMETERS[6:], {"emit_grad": [True]}),
    ],
    ids=["x", "x and the mask", "the first projections", "the last layers"],
)
def test_frozen_tensors_cost_nothing(device, setting, names, expected):
    """`expected` holds the flags of each stage that must run: `trains`, and `wants_mask`."""
    call = training_call(device, setting)
    check_gradients(call, names)
    with Recorder() as recorder:
        gradients(run, call, names, upstream_for(call))
    ran = [(op.name().removeprefix("cudakern::trimul_"), args) for op, args in recorder.calls]
    flags = {op: [x for x in args[:-6] if type(x) is bool] for op, args in ran if "_grad" in op}
    assert flags == expected
    assert [op for op, _ in ran].count("product") == 2 * ("project_grad" in expected)


@pytest.mark.parametrize("setting", ["autocast-bf16", "fp16", "tf32"])
def test_what_is_kept_for_the_backward_pass(device, setting):
    call, kept = training_call(device, setting), {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor

    given = [each.requires_grad_() for each in tensors_of(call).values()]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        run(call)
    for each in given:
        del kept[each.data_ptr()]
    assert [each.shape for each in kept.values()] == [(2, 64, 32, 32)] * 3


def test_each_kept_plane_is_freed_after_its_last_use(device):
    call, planes, alive = training_call(device), [], []
    call["x"].requires_grad_()

    def keep(tensor):
        if tensor.shape == (2, 64, 32, 32):
            planes.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    def listen():
        alive.append(sum(not each.expired() for each in planes))

    def product(*arguments):
        listen()
        return original(*arguments)

    original = backward.product
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        result = run(call)
    selector.forget()  # an earlier pass like this one would be replayed
    with mock.patch.object(backward, "product", product):
        result.backward(upstream_for(call))
    listen()
    assert alive == [2, 1, 0]


@pytest.mark.parametrize("batch", [(), (2,), (2, 1)], ids=str)
def test_later_steps_repeat_the_first_on_their_own_tensors(device, batch):
    calls = [training_call(device, batch=batch, direction=each) for each in DIRECTIONS * 2]
    for names in (None, ["x"], PARAMETERS[6:], None):
        for call in calls:
            check_gradients(call, names)


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_a_result_that_needs_a_gradient_is_accurate_and_may_be_changed_in_place(device, batch):
    call = training_call(device, batch=batch, n=33)
    for _ in range(2):
        assert_update(run(call | {"x": call["x"].clone().requires_grad_()}).detach(), call)
    check_gradients(call, function=lambda each: run(each).neg_().neg_())


@pytest.mark.parametrize("name", ["x", "mask", "g_out_weight"])
def test_an_input_changed_before_the_backward_pass_is_an_error(device, name):
    call = training_call(device)
    call["p_in_weight"].requires_grad_()
    result = run(call)
    call[name].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("function", [run, run_apart])
def test_accumulated_gradients_do_not_overlap(device, function):
    """The parameters' gradients are pieces of one tensor, which autograd may keep as `.grad`."""
    call = training_call(device, "mixed", residual=True)
    names, upstream = differentiable(call), upstream_for(call)
    once = gradients(function, call, names, upstream)
    leaves = {name: call[name].requires_grad_() for name in names}
    for _ in range(2):
        function(call).backward(upstream)
    assert_same_bits({name: each.grad / 2 for name, each in leaves.items()}, once)


@pytest.mark.parametrize("setting", ["bf16", "autocast-bf16", "tf32"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_changes_no_bit(device, setting, reentrant):
    call = training_call(device, setting, residual=True)
    names, upstream = differentiable(call), upstream_for(call)

    def two_layers(x, **rest):
        return ck.trimul(ck.trimul(x, "outgoing", **rest), "incoming", **rest)

    def checkpointed(x, **rest):
        return checkpoint(lambda x: two_layers(x, **rest), x, use_reentrant=reentrant)

    def found_by(function):
        leaves = {name: call[name].detach().requires_grad_() for name in names}
        run(call | leaves, function).backward(upstream)
        return {name: each.grad for name, each in leaves.items()}

    expected = found_by(two_layers)
    assert all(each.any() for each in expected.values())
    assert_same_bits(found_by(checkpointed), expected)
