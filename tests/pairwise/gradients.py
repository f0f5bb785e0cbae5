"""The check of a call's gradients against float64."""

import contextlib

import torch

from cudakern.bench import cublas
from tests.fixtures.calls import arithmetic_of, assert_accurate, tensors_of
from tests.pairwise.oracle import CORE, describe, eager, exact, run

_LEAST_JUDGED = 1024


def floats_of(call):
    given = tensors_of(call).items()
    return {
        name: each for name, each in given if name not in ("mask", "kv_lengths", "dropout_mask")
    }


def gradients(function, call, names, upstream):
    """The core reads PyTorch's TF32 flag again in its backward pass."""
    leaves = {name: call[name].detach().requires_grad_() for name in names}
    result = function(call | leaves)
    follows_flag = function is run and call["op"] == CORE and call.get("precision") == "tf32"
    with cublas.tf32(True) if follows_flag else contextlib.nullcontext():
        found = torch.autograd.grad(result, [*leaves.values()], upstream.to(result))
    return dict(zip(names, found, strict=True))


def random_upstream(call):
    """Its values are those of every dtype."""
    like = eager(call | {name: each.to("meta") for name, each in tensors_of(call).items()})
    device = next(iter(tensors_of(call).values())).device
    return torch.randn(like.shape, device=device).bfloat16().half().float()


def check_gradients(call, note="", names=None, through=gradients):
    """The accuracy rule. It is noise on small tensors, which may be off by a few roundings more."""
    names, upstream = names or [*floats_of(call)], random_upstream(call)
    found = through(run, call, names, upstream)
    pytorchs = gradients(eager, call, names, upstream)
    truths = gradients(exact, call | {x: call[x].double() for x in names}, names, upstream)
    faults = []
    for name in names:
        ours, theirs, truth = found[name], pytorchs[name], truths[name]
        error, floor = (ours - truth).abs().max(), _cancelled(call, name, upstream, truth)
        try:
            assert (ours.shape, ours.dtype) == (call[name].shape, call[name].dtype), name
            if floor is not None:
                assert error <= floor + 2 * (theirs - truth).abs().max(), f"{name} is {error}"
            elif truth.numel() >= _LEAST_JUDGED:
                assert_accurate(ours, theirs, truth, name)
            else:
                rounding = max(torch.finfo(ours.dtype).eps, _epsilon(call)) * truth.abs().max()
                limit = 8 * (theirs - truth).abs().max() + 4 * rounding
                assert error <= limit, f"{name} is off by {error}, of {limit}"
        except AssertionError as fault:
            faults.append(str(fault))
    assert not faults, "\n".join([f"{note}: {describe(call)}", *faults])
    return found


def check_all(calls, names=None):
    """For pairs of a note and a call. It reports every one that fails."""
    faults = []
    for note, call in calls:
        try:
            check_gradients(call, note, names)
        except AssertionError as fault:
            faults.append(str(fault))
    assert not faults, "\n".join(faults)


def _epsilon(call):
    """Of the products' operands. Float64 has no wider reference."""
    return (
        2**-10
        if call.get("precision") == "tf32"
        else max(torch.finfo(arithmetic_of(call)).eps, 2**-42)
    )


def _cancelled(call, name, upstream, truth):
    """If a gradient of the core is far smaller than its terms, a few of their fp32 roundings.

    With all the weight on one key, PyTorch subtracts a number from itself, and so has no error.
    """
    size = upstream.double().abs().max()
    if call["op"] != CORE:  # a layer with one key
        return None if truth.any() else 2**-16 * size
    if name != "v":
        size = size * call["v"].double().abs().max()
    if name in "qk":
        size = size * call["k" if name == "q" else "q"].double().abs().max()
    return 2**-18 * size if truth.abs().max() <= 2**-24 * size else None
