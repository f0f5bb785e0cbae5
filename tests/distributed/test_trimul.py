"""`trimul` on DTensors, forward and backward."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cudakern.bench.ranks import distributed, own_part
from cudakern.ops.trimul.sharded import exchange
from tests.distributed.compare import by_rows, check, local, placed, results, small_call
from tests.distributed.ranks import meshes, on_each_rank
from tests.trimul import oracle

ROWS, WHOLE = [Shard(1)], [Replicate()]


def in_steps():
    """As many as a large call has."""
    return mock.patch.object(exchange, "_FEWEST_STEP_BYTES", 1)


@meshes(2, 3, gpu=True)
@pytest.mark.parametrize("direction", oracle.DIRECTIONS)
@on_each_rank
def test_each_form(mesh, direction):
    for gate, residual in itertools.product(oracle.GATES, (False, True)):
        check(mesh, small_call(mesh, direction=direction, gate=gate, residual=residual))


@meshes(1, 2, 3, gpu=True)
@pytest.mark.parametrize("n", [0, 1, 2, 4, 32, 35])
@on_each_rank
def test_any_length(mesh, n):
    """Up to 4, a rank may have no rows. At 35, two of three pad theirs and the last does less."""
    for direction in oracle.DIRECTIONS:
        with in_steps():
            check(mesh, small_call(mesh, n, direction=direction))


@meshes(2, 3, gpu=True)
@on_each_rank
def test_any_batch(mesh):
    for batch in ((), (1,), (2, 3), (0,)):
        check(mesh, small_call(mesh, batch=batch))


@meshes(3, gpu=True)
@on_each_rank
def test_fewer_channels_than_ranks(mesh):
    call = oracle.random_call(mesh.device_type, "fp64", 5, 4, mesh.size() - 1, ())
    check(mesh, call)


@meshes(2, gpu=True)
@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("bf16", {}),
        ("bf16", {"direction": "incoming", "gate": "hidden", "residual": True}),
        ("autocast-bf16", {"residual": True}),
        ("autocast-bf16", {"direction": "incoming"}),
        ("fp16", {}),
        ("ieee", {"direction": "incoming"}),
    ],
    ids=str,
)
@on_each_rank
def test_accuracy(mesh, setting, options):
    # With 65, one rank pads its 33 rows to 48, and the other has just 32.
    call = oracle.random_call(mesh.device_type, setting, 65, 128, batch=(1,), **options)
    with in_steps():
        check(mesh, call)


@meshes(2, gpu=True)
@on_each_rank
def test_a_rank_with_no_rows_in_bf16(mesh):
    call = oracle.random_call(mesh.device_type, "bf16", 1, 128)
    del call["mask"]
    found = results(oracle.run, placed(call, mesh, by_rows(call)), torch.ones_like)
    exact = results(oracle.exact, placed(call, mesh, {}), torch.ones_like)
    assert found["y"].to_local().shape == (2, 1 - mesh.get_local_rank(), 1, 128)
    for name in ("p_in_weight", "p_out_weight"):
        assert (found[name] - exact[name]).norm() <= 0.05 * exact[name].norm(), name


@meshes(2, 3, gpu=True)
@on_each_rank
def test_any_mask(mesh):
    for n, direction in ((7, "outgoing"), (2, "incoming"), (1, "outgoing")):
        call = small_call(mesh, n, direction=direction)
        for shape in ((2, n, n), (n, n), (2, n, 1), (2, 1, n), (n,), ()):
            call["mask"] = call["x"].new_empty(shape).uniform_(0.5, 1.5)
            check(mesh, call, {"x": ROWS})
            check(mesh, call, {"x": ROWS, "mask": WHOLE})
            if shape[-2:-1] == (n,):
                check(mesh, call, {"x": ROWS, "mask": [Shard(len(shape) - 2)]})
    call = small_call(mesh)
    check(mesh, call | {"mask": call["mask"].bool()})
    del call["mask"]
    check(mesh, call)


@meshes(2, gpu=True)
@on_each_rank
def test_masks_with_other_batch_dimensions(mesh):
    for batch, items in (((), (1,)), ((2, 3), (6,))):
        call = small_call(mesh, batch=batch, mask=None)
        x = distributed(call["x"], mesh, Shard(len(batch)))
        whole = call["x"].new_empty(*items, 7, 7).uniform_(0.5, 1.5).requires_grad_()
        expected = oracle.exact(call | {"mask": whole.view(*batch, 7, 7)})
        (gradient,) = torch.autograd.grad(expected.sum(), whole)
        for placements in ([], WHOLE, ROWS):
            mask = distributed(whole.detach(), mesh, *placements) if placements else whole
            result = oracle.run(call | {"x": x, "mask": mask.requires_grad_()}).to_local()
            assert_close(result, own_part(expected, mesh, Shard(len(batch))))
            (found,) = torch.autograd.grad(result.sum(), mask)
            assert_close(local(found), own_part(gradient, mesh, *placements))


@meshes(2, 3, gpu=True)
@on_each_rank
def test_replicated_weights(mesh):
    call = small_call(mesh)
    for names in (oracle.PARAMETERS, oracle.PARAMETERS[::3]):
        check(mesh, call, by_rows(call) | dict.fromkeys(names, WHOLE))


@meshes(3, gpu=True)
@on_each_rank
def test_frozen_tensors(mesh):
    call = small_call(mesh, 4)
    names = set(oracle.tensors_of(call))
    for trained in ("x", "mask", "p_in_weight", "g_out_bias", "norm_in_weight"):
        assert check(mesh, call, frozen=names - {trained}).keys() == {"y", trained}


@meshes(3, gpu=True)
@on_each_rank
def test_each_rank_gets_the_same_bits_each_time(mesh):
    call = oracle.random_call(mesh.device_type, "autocast-bf16", 23, 64)
    first, second = (
        results(oracle.run, placed(call, mesh, by_rows(call)), torch.ones_like) for _ in "12"
    )
    assert torch.equal(first["x"].to_local(), second["x"].to_local())
    for name in oracle.PARAMETERS:
        theirs = first[name].cpu().clone()
        dist.broadcast(theirs, 0)
        assert theirs.any() and torch.equal(second[name].cpu(), theirs), name


@meshes(2, 3, gpu=True)
@on_each_rank
def test_a_strided_x_and_a_result_changed_in_place(mesh):
    def function(call):
        x = call["x"].transpose(0, 3).contiguous().transpose(0, 3)
        return oracle.run(call | {"x": x}).mul_(2).mul_(0.5)

    check(mesh, small_call(mesh), function=function)


@meshes(2, 3, gpu=True)
@on_each_rank
def test_the_gradient_of_a_sum(mesh):
    call = small_call(mesh)
    ours, whole = placed(call, mesh, by_rows(call)), placed(call, mesh, {})
    oracle.run(ours).sum().backward()
    oracle.exact(whole).sum().backward()
    assert_close(ours["x"].grad.to_local(), own_part(whole["x"].grad, mesh, *ROWS))
    assert_close(ours["p_in_weight"].grad, whole["p_in_weight"].grad)


@meshes(2, 3)
@on_each_rank
def test_an_upstream_gradient_in_any_placement(mesh):
    call = small_call(mesh)
    for placement in (Replicate(), Shard(2), Shard(3)):
        check(mesh, call, upstream_placements=[placement])

    def shared_out(y):
        part = torch.full(y.shape, 1 / mesh.size(), dtype=y.dtype)
        return DTensor.from_local(part, mesh, [Partial()])

    exact = results(oracle.exact, placed(call, mesh, {}), torch.ones_like)
    found = results(oracle.run, placed(call, mesh, by_rows(call)), shared_out)
    assert_close(found["x"].full_tensor(), exact["x"])
    ours = placed(call, mesh, by_rows(call))
    oracle.run(ours).full_tensor().sum().backward()
    assert_close(ours["x"].grad.full_tensor(), exact["x"])


@meshes(2)
@on_each_rank
def test_an_x_that_is_still_on_its_way(mesh):
    def function(call):
        return oracle.run(call | {"x": call["x"].redistribute(mesh, ROWS, async_op=True)})

    call = small_call(mesh, 6)
    x = DTensor.from_local(call["x"] / mesh.size(), mesh, [Partial()])
    assert_close(function(call | {"x": x}).full_tensor(), oracle.exact(call))


@meshes(2, gpu=True)
@pytest.mark.parametrize("use_reentrant", [False, True])
@on_each_rank
def test_checkpoint(mesh, use_reentrant):
    call = small_call(mesh)
    ours, whole = placed(call, mesh, by_rows(call)), placed(call, mesh, {})

    def twice(function, call, x):
        return function(call | {"x": function(call | {"x": x})})

    function = functools.partial(twice, oracle.run, ours)
    checkpoint(function, ours["x"], use_reentrant=use_reentrant).sum().backward()
    twice(oracle.exact, whole, whole["x"]).sum().backward()
    assert_close(ours["x"].grad.to_local(), own_part(whole["x"].grad, mesh, *ROWS))
    assert_close(ours["g_in_weight"].grad, whole["g_in_weight"].grad)


@meshes(2, gpu=True)
@on_each_rank
def test_inference_mode(mesh):
    call = small_call(mesh)
    ours = placed(call, mesh, by_rows(call))
    with torch.inference_mode():
        y = oracle.run(ours)
    assert_close(y._local_tensor, own_part(oracle.exact(call), mesh, *ROWS))


@meshes(2)
@on_each_rank
def test_compile_breaks_the_graph(mesh):
    def function(call):
        return oracle.run({**call, "x": call["x"] * 1}) * 1

    call = small_call(mesh, 6)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="disable"):
        torch.compile(function, backend="eager", fullgraph=True)(placed(call, mesh, by_rows(call)))
    torch._dynamo.reset()
    check(mesh, call, function=torch.compile(function, backend="aot_eager"))


@meshes(4)
@on_each_rank
def test_meshes_of_two_dimensions(mesh):
    mesh = init_device_mesh("cpu", (2, 2))
    for other, flip, items in itertools.product((Replicate(), Shard(0)), (1, -1), (3, 1)):
        call = small_call(mesh, 5, (items,), direction="incoming")
        x = [other, Shard(1)][::flip]
        check(mesh, call, {"x": x, "mask": x, "p_in_weight": WHOLE * 2})
        check(mesh, call, {"x": x, "mask": [Replicate(), Shard(1)][::flip]})
        check(mesh, call | {"mask": call["mask"][0] + 1}, {"x": x})
