"""TriMul's gradients against those of the formula in float64, by the accuracy rule."""

import math
import statistics

import torch

from cudakern.ops.trimul.op import update
from tests.fixtures.calls import FLOAT64_ERROR, assert_accurate, tensors_of
from tests.fixtures.guards import guarded_copy
from tests.trimul.oracle import PARAMETERS, describe, eager, exact, random_call, run

NO_BIASES = dict.fromkeys(name for name in PARAMETERS if "bias" in name)
_FEWEST = 1024


def differentiable(call):
    floats = [name for name, each in tensors_of(call).items() if each.is_floating_point()]
    return [name for name in floats if name != "dropout_mask"]


def float_mask(call, dtype=None):
    """Some zeros, and no value so near zero that one pixel's gradient would dwarf the rest."""
    x = call["x"]
    values = torch.rand(x.shape[:-1], device=x.device)
    return guarded_copy(torch.where(values < 0.2, 0, values + 0.5).to(dtype or x.dtype))


def training_call(device, setting="bf16", n=23, c=64, h=None, batch=(2,), **keywords):
    """With a float mask, and no tensor a view, so that each can be a graph's input."""
    call = random_call(device, setting, n, c, h, batch, **keywords)
    call["mask"] = keywords.get("mask", float_mask(call))
    return call | {name: each.clone() for name, each in tensors_of(call).items()}


def upstream_for(call):
    x = call["x"]
    is_narrowed = call.get("precision") == "bfloat16"
    dtype = call.get("autocast") or (torch.bfloat16 if is_narrowed else x.dtype)
    dtype = torch.promote_types(dtype, x.dtype) if call.get("residual") else dtype
    return guarded_copy(torch.randn(x.shape, dtype=dtype, device=x.device))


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

    The rule is noise on a small tensor. So it is on a parameter's gradient of any size, whose error
    comes mostly from the few channels with the largest sums. These are judged by their relative L2
    error alone. PyTorch's may be small by chance, so the mean square of all of its relative errors
    is first added to the square of this one.
    """
    assert ours.keys() == truth.keys(), note
    for name, each in ours.items():
        assert (each.shape, each.dtype) == (truth[name].shape, pytorchs[name].dtype), (name, note)
    errors, peers = (_relative_errors(side, truth) for side in (ours, pytorchs))
    table = [f"  {name} {errors[name]:.1e} {peers[name]:.1e}" for name in truth]
    table = "\n".join(["relative L2, ours and eager:", *table])
    typical = math.sqrt(statistics.fmean(each**2 for each in peers.values()))
    assert math.isfinite(typical), f"{note}: there is nothing to compare with\n{table}"
    faults = []
    for name, each in ours.items():
        if each.numel() >= _FEWEST and not name.endswith(("weight", "bias")):
            try:
                assert_accurate(each, pytorchs[name], truth[name], f"WRONG: {name}")
            except AssertionError as error:
                faults.append(str(error))
            continue
        rounding = FLOAT64_ERROR if each.dtype == torch.float64 else torch.finfo(each.dtype).eps / 2
        if not errors[name] <= (bound := 2 * math.hypot(peers[name], typical) + rounding):
            faults.append(f"WRONG: {name}: relative L2 {errors[name]:.2e}, over {bound:.2e}")
    assert not faults, "\n".join([note, *faults, table])


def check_gradients(call, names=None, upstream=None, note="", function=run, peer=eager):
    """Check them, and that no input changed."""
    names = names or differentiable(call)
    upstream = upstream_for(call) if upstream is None else upstream
    inputs = tensors_of(call) | {"upstream": upstream}
    before = {name: each.clone() for name, each in inputs.items()}
    expected = expected_gradients(call, names, upstream, peer)
    found = gradients(function, call, names, upstream)
    assert_each_accurate(found, *expected, f"{note} {describe(call)}")
    assert_same_bits(inputs, before, f"{note}: an input changed")
    return found


def assert_same_bits(found, expected, note=""):
    assert found.keys() == expected.keys(), note
    differing = [name for name, each in found.items() if not torch.equal(each, expected[name])]
    assert not differing, f"{note}: {differing}"


def _relative_errors(side, truth):
    errors = [(side[name].double() - each).norm() / each.norm() for name, each in truth.items()]
    return dict(zip(truth, torch.stack(errors).tolist(), strict=True))
