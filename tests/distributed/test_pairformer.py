"""Attention, the transition, `pair_bias` and a whole block on DTensors, forward and backward."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cudakern as ck
from cudakern.bench.pairwise.models import randomised
from cudakern.bench.ranks import distributed, own_part
from tests.distributed.compare import local
from tests.distributed.ranks import meshes, on_each_rank
from tests.fixtures.calls import assert_accurate, input_name
from tests.pairwise.calls import random_call
from tests.pairwise.gradients import floats_of, gradients, random_upstream
from tests.pairwise.oracle import CORE, LAYER, OPS, PAIR_BIAS, TRANSITION, eager, exact, run

TIGHT = {"rtol": 1e-9, "atol": 1e-9}
ROWS = Shard(1)


def small_call(mesh, op, n=7, **keywords):
    sizes = {LAYER: {"heads": 2, "head_width": 3}, CORE: {"rows": n}, PAIR_BIAS: {"heads": 3}}
    return random_call(op, mesh.device_type, "fp64", n, width=6, **sizes.get(op, {}) | keywords)


def by_rows(call):
    names = "qkv" if call["op"] == CORE else "x"
    rows = Shard(1 if call["op"] == CORE else call["x"].dim() - 3)
    return {name: [rows] for name in (*names, *["mask"] * (call.get("mask") is not None))}


def check(mesh, call, placements=None):
    """Each rank judges its own part of the result and of every gradient."""
    placements = placements or by_rows(call)
    names, upstream = [*floats_of(call)], random_upstream(call)
    placed = call | {name: distributed(call[name], mesh, *x) for name, x in placements.items()}
    leaves = {name: placed[name].detach().requires_grad_() for name in names}
    y = run(placed | leaves)
    placements = placements | {"y": y.placements}
    own_upstream = distributed(upstream.to(y.dtype), mesh, *y.placements)
    found = dict(zip(names, torch.autograd.grad(y, [*leaves.values()], own_upstream), strict=True))

    def whole(function, call):
        every = gradients(function, call, names, upstream) | {"y": function(call)}
        return {name: own_part(x, mesh, *placements.get(name, ())) for name, x in every.items()}

    truths = whole(exact, call | {name: call[name].double() for name in names})
    pytorchs = whole(eager, call)
    for name, each in (found | {"y": y.detach()}).items():
        assert [*getattr(each, "placements", ())] == [*placements.get(name, ())], name
        if y.dtype == torch.float64:
            assert_close(local(each), truths[name], **TIGHT)
        elif truths[name].numel() >= 1024:
            assert_accurate(local(each), pytorchs[name], truths[name], name)


@meshes(2, 3, gpu=True)
@pytest.mark.parametrize("n", [1, 2, 7])
@on_each_rank
def test_each_op_at_any_length(mesh, n):
    """Below 3, a rank may have no rows."""
    for op in OPS:
        check(mesh, small_call(mesh, op, n))
    check(mesh, small_call(mesh, TRANSITION, n, masked=True, residual=True))
    for transposes in (False, True):
        options = {"node": "ending", "transpose_bias": transposes, "residual": transposes}
        check(mesh, small_call(mesh, LAYER, n, **options))


@meshes(2, gpu=True)
@on_each_rank
def test_any_batch_and_any_placement_of_the_others(mesh):
    for batch in ((), (2, 3)):
        check(mesh, small_call(mesh, LAYER, batch=batch, node="ending"))
        check(mesh, small_call(mesh, PAIR_BIAS, batch=batch))
    call = small_call(mesh, LAYER, node="ending")
    for mask in (call["mask"], call["mask"][0, 0], call["mask"][..., :1], None):
        check(mesh, call | {"mask": mask}, {"x": [ROWS], "q_weight": [Replicate()]})
    core = small_call(mesh, CORE, mask=None)
    lengths = torch.arange(7, device=mesh.device_type).view(7, 1, 1, 1)
    check(mesh, core | {"kv_lengths": lengths}, by_rows(core) | {"bias": [Replicate()]})


@meshes(2)
@on_each_rank
def test_a_mesh_that_also_shards_the_batch(mesh):
    grid = init_device_mesh(mesh.device_type, (2, 1))
    for op in (LAYER, PAIR_BIAS, CORE):
        call = small_call(mesh, op)
        check(grid, call, {name: [Shard(0), ROWS] for name in by_rows(call)})


@meshes(2, gpu=True)
@pytest.mark.parametrize("setting", ["bf16", "autocast-bf16"])
@on_each_rank
def test_accuracy(mesh, setting):
    n = 65 if mesh.device_type == "cuda" else 13
    for op, options in ((LAYER, {"node": "ending", "residual": True}), (TRANSITION, {})):
        check(mesh, random_call(op, mesh.device_type, setting, n, (1,), **options))


@meshes(2, 3, gpu=True)
@on_each_rank
def test_a_checkpointed_block_with_dropout_and_a_single_track(mesh):
    """Each rank has random numbers of its own, and the block takes the first one's."""
    like = {"device": mesh.device_type, "dtype": torch.float64}
    block = ck.nn.PairformerBlock(8, 12, heads=2, head_width=4, single_heads=3, **like)
    s, z = torch.randn(2, 7, 12, **like), torch.randn(2, 7, 7, 8, **like)
    mask, upstream = torch.rand(2, 7, **like) < 0.8, torch.randn_like(z)
    randomised(block).train()

    def step(place, seed):
        torch.manual_seed(seed)
        leaves = s.detach().requires_grad_(), place(z).detach().requires_grad_()
        masks = mask, mask[:, None] & mask[..., None]
        results = checkpoint(block, *leaves, *masks, use_reentrant=False)
        wanted = *leaves, *block.parameters()
        return *results, *torch.autograd.grad(
            results, wanted, (torch.ones_like(s), place(upstream))
        )

    found = step(lambda x: distributed(x, mesh, ROWS), mesh.get_local_rank())
    for ours, expected in zip(found, step(lambda x: x, 0), strict=True):
        own = own_part(expected, mesh, ROWS) if expected.shape == z.shape else expected
        assert isinstance(ours, DTensor) == (expected.shape == z.shape)
        assert_close(local(ours), own, **TIGHT)


@meshes(2)
@on_each_rank
def test_what_cannot_be_sharded_is_refused(mesh):
    for op in OPS:
        call = small_call(mesh, op)
        first = input_name(call)
        columns = {
            name: distributed(call[name], mesh, Shard(2))
            for name in by_rows(call)
            if name != "mask"
        }
        with pytest.raises(ValueError, match=f"{op}: .* one dimension of the mesh must shard"):
            run(call | columns)
        by_row = call | {first: distributed(call[first], mesh, ROWS)}
        if op == CORE:
            with pytest.raises(ValueError, match="q is a DTensor, so k must be one"):
                run(by_row)
        elif op != PAIR_BIAS:
            with pytest.raises(ValueError, match="inplace is True"):
                run(by_row | {"inplace": True})
