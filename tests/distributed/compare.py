"""Makes a call of `trimul` on sharded tensors, and holds it to the formula on whole ones."""

import functools

import torch
from torch.distributed.tensor import DTensor, Shard

from cudakern.bench.ranks import distributed, own_part
from tests.trimul import oracle


def small_call(mesh, n=7, batch=(2,), **keywords):
    return oracle.random_call(mesh.device_type, "fp64", n, 6, 5, batch, **keywords)


def by_rows(call):
    """The placements of x, and of a mask of its shape."""
    rows = [Shard(call["x"].dim() - 3)]
    return {"x": rows, "mask": rows}


def placed(call, mesh, placements, frozen=()):
    """The call on new leaves, which are DTensors where `placements` names them."""
    leaves = {}
    for name, each in oracle.tensors_of(call).items():
        leaf = distributed(each, mesh, *placements[name]) if name in placements else each.detach()
        leaves[name] = leaf.requires_grad_(each.is_floating_point() and name not in frozen)
    return call | leaves


def results(function, call, upstream):
    """The result as "y", and the gradient of each tensor that requires one."""
    y = function(call)
    leaves = {name: each for name, each in oracle.tensors_of(call).items() if each.requires_grad}
    gradients = torch.autograd.grad(y, list(leaves.values()), upstream(y))
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def check(mesh, call, placements=None, frozen=(), function=oracle.run, upstream_placements=None):
    """Each rank judges its own parts. Returns them."""
    placements = by_rows(call) if placements is None else placements
    weights = torch.randn(call["x"].shape, device=mesh.device_type).bfloat16()  # exact in any dtype

    def upstream(y):
        if not isinstance(y, DTensor):
            return weights.to(y.dtype)
        return distributed(weights.to(y.dtype), mesh, *(upstream_placements or y.placements))

    found = results(function, placed(call, mesh, placements, frozen), upstream)
    wide = {n: t.double() for n, t in oracle.tensors_of(call).items() if t.is_floating_point()}
    exact = results(oracle.exact, placed(call | wide, mesh, {}, frozen), upstream)
    placements = placements | {"y": placements["x"]}
    for name, each in found.items():
        assert each.shape == exact[name].shape, name
        assert list(getattr(each, "placements", ())) == placements.get(name, []), name

    def own(name, whole):
        return own_part(whole, mesh, *placements.get(name, ()))

    found = {name: local(each) for name, each in found.items()}
    exact = {name: own(name, each) for name, each in exact.items()}
    if call["x"].dtype == torch.float64:
        torch.testing.assert_close(found, exact, rtol=1e-9, atol=1e-9)
        return found
    eager = functools.partial(oracle.eager, wide_sums=found["y"].dtype == torch.float16)
    theirs = results(eager, placed(call, mesh, {}, frozen), upstream)
    sides = [
        _with_vectors_joined(x) for x in (found, {n: own(n, t) for n, t in theirs.items()}, exact)
    ]
    for name in sides[0]:
        oracle.assert_accurate(*(side[name] for side in sides), f"{name}: {oracle.describe(call)}")
    return found


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _with_vectors_joined(tensors):
    """Alone, each has too few values for the accuracy rule."""
    vectors = torch.cat([each for each in tensors.values() if each.dim() == 1])
    return {name: each for name, each in tensors.items() if each.dim() > 1} | {"vectors": vectors}
