"""TriMul's gradients against those of the formula in float64, by the accuracy rule."""

import math

import torch

from cudakern.bench.accuracy import judge
from cudakern.ops.trimul.op import update
from tests.trimul_oracle import (
    PARAMETERS,
    assert_accurate,
    describe,
    eager,
    exact,
    fenced,
    run,
    tensors_of,
)

NO_BIASES = dict.fromkeys(name for name in PARAMETERS if "bias" in name)
_FEWEST = 1024


class InaccurateError(AssertionError):
    def __init__(self, message, may_be_chance):
        super().__init__(message)
        self.may_be_chance = may_be_chance


def differentiable(call):
    return [name for name, each in tensors_of(call).items() if each.is_floating_point()]


def float_mask(call, dtype=None):
    """Some zeros, and no value so near zero that one pixel's gradient would dwarf the rest."""
    x = call["x"]
    values = torch.rand(x.shape[:-1], device=x.device)
    return fenced(torch.where(values < 0.2, 0, values + 0.5).to(dtype or x.dtype))


def upstream_for(call):
    x = call["x"]
    is_narrowed = call.get("precision") == "bfloat16"
    dtype = call.get("autocast") or (torch.bfloat16 if is_narrowed else x.dtype)
    dtype = torch.promote_types(dtype, x.dtype) if call.get("residual") else dtype
    return fenced(torch.randn(x.shape, dtype=dtype, device=x.device))


def run_apart(call):
    """`run`, with b's weights in tensors of their own, as OpenFold keeps them."""

    def apart(x, mask=None, direction="outgoing", eps=1e-5, **rest):
        weights = [rest.pop(name, None) for name in PARAMETERS]
        halves = [
            (None, None) if each is None else [half.clone() for half in each.chunk(2)]
            for each in weights[2:6]
        ]
        weights[2:6], of_b = zip(*halves, strict=True)
        return update(x, mask, [*weights, *of_b], direction, eps, **rest)

    return run(call, apart)


def gradients(function, call, names, upstream):
    leaves = {name: call[name].detach().requires_grad_() for name in names}
    result = function(call | leaves)
    found = torch.autograd.grad(result, [*leaves.values()], upstream.to(result.dtype))
    return dict(zip(names, found, strict=True))


def expected_gradients(call, names, upstream, peer=eager):
    """PyTorch's, and the exact ones."""
    wide = call | {name: call[name].double() for name in names}
    return gradients(peer, call, names, upstream), gradients(exact, wide, names, upstream)


def assert_each_accurate(ours, pytorchs, truth, note=""):
    """The rule on each tensor of these dicts. The message names all that fail.

    It is noise on a small tensor, so those are brought to one scale and judged as one. If they are
    still too few, the first elements of a large one make up the number.
    """
    assert ours.keys() == truth.keys(), note
    for name, each in ours.items():
        assert (each.shape, each.dtype) == (truth[name].shape, pytorchs[name].dtype), (name, note)
    sides = ours, pytorchs, truth
    small = [name for name, each in truth.items() if each.numel() < _FEWEST]
    large = [name for name in truth if name not in small]
    groups = {name: [side[name] for side in sides] for name in large}
    if small:
        counts = {name: truth[name].numel() for name in small}
        if large and sum(counts.values()) < _FEWEST:
            counts[large[-1]] = _FEWEST - sum(counts.values())
        scales = {name: _scale(truth[name], f"{name} {note}") for name in counts}
        groups[", ".join(f"{name}[{count}]" for name, count in counts.items())] = [
            torch.cat([side[name].flatten()[:n] * scales[name] for name, n in counts.items()])
            for side in sides
        ]
    faults = {}
    for name, group in groups.items():
        try:
            assert_accurate(*group, f"WRONG: {name}")
        except AssertionError as error:
            faults[name] = str(error)
    if faults:
        message = "\n".join([note, *faults.values(), _relative_errors(*sides)])
        raise InaccurateError(message, all(_may_be_chance(x, groups[x]) for x in faults))


def check_gradients(
    call, names=None, upstream=None, note="", function=run, peer=eager, is_drawn=False
):
    """Check them, and that no input changed. `is_drawn` says that a given upstream is any one.

    A parameter's largest error comes from the one or two channels whose sums dwarf the others',
    which is too few for the rule: up to one check in 50 misses it by chance. If that is all that
    is wrong, the rule must hold on three more upstream gradients, taken as one.
    """
    names = names or differentiable(call)
    if upstream is None:
        upstream, is_drawn = upstream_for(call), True
    inputs = tensors_of(call) | {"upstream": upstream}
    before = {name: each.clone() for name, each in inputs.items()}

    def sides(upstream):
        expected = expected_gradients(call, names, upstream, peer)
        return gradients(function, call, names, upstream), *expected

    first = sides(upstream)
    try:
        assert_each_accurate(*first, f"{note} {describe(call)}")
    except InaccurateError as error:
        if not (is_drawn and error.may_be_chance):
            raise
        draws = [sides(upstream_for(call)) for _ in range(3)]
        pooled = [
            {name: torch.stack([each[name] for each in side]) for name in names}
            for side in zip(*draws, strict=True)
        ]
        assert_each_accurate(*pooled, f"{note} {describe(call)}")
    assert_same_bits(inputs, before, f"{note}: an input changed")
    return first[0]


def assert_same_bits(found, expected, note=""):
    assert found.keys() == expected.keys(), note
    differing = [name for name, each in found.items() if not torch.equal(each, expected[name])]
    assert not differing, f"{note}: {differing}"


def _may_be_chance(name, group):
    verdict = judge(*group)
    return name not in ("x", "mask") and verdict.error <= 2 * verdict.peer_error


def _scale(truth, note):
    """A power of two, which rounds nothing."""
    size = truth.square().mean().sqrt().item()
    assert size > 0, f"{note}: there is nothing to compare with"
    return 2.0 ** -round(math.log2(size))


def _relative_errors(ours, pytorchs, truth):
    def error(side, name):
        return (side[name].double() - truth[name]).norm() / truth[name].norm()

    lines = (f"  {name} {error(ours, name):.1e} {error(pytorchs, name):.1e}" for name in truth)
    return "\n".join(["relative L2, ours and eager:", *lines])
