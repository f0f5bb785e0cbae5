"""Accelerated models under DDP and FSDP2, against the model as it was on the whole batch."""

import copy

import pytest
import torch
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import cudakern as ck
from cudakern.acceleration.folding import Accelerated
from cudakern.bench.pairwise.models import randomised
from cudakern.bench.ranks import distributed, own_part
from tests.accelerate.folding import stand_in_blocks, stand_ins
from tests.accelerate.folding.models import assert_same, inputs
from tests.distributed.ranks import meshes, on_each_rank

WIDTH = 16


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [stand_ins.BoltzOutgoing(WIDTH), stand_ins.OpenFold(WIDTH, WIDTH, False, bias=True)]
        )
        self.layers.append(stand_in_blocks.PairBlock(WIDTH))
        self.layers[-1].ps_dropout_row_layer.dropout.p = 0  # the whole batch would draw other masks
        self.head = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, 24), torch.nn.GELU(), torch.nn.Linear(24, WIDTH)
        )

    def forward(self, z, mask):
        for layer in self.layers:
            z = z + 0.5 * layer(z, mask)
        return self.head(z)


def train(model, z, mask, steps=2, gain=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.5 / gain, momentum=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        model(z, mask).float().square().mean().backward()
        optimizer.step()


def models_and_batch(mesh):
    """The start, and where training on all the ranks' items takes it; and this rank's items."""
    start = randomised(Stack()).train().to(mesh.device_type)
    batch = inputs(WIDTH, mesh.device_type, (2 * mesh.size(),))
    trained = copy.deepcopy(start)
    train(trained, *batch)
    return start, trained, [own_part(each, mesh, Shard(0)) for each in batch]


def assert_moved_alike(model, start, trained, own=lambda whole: whole):
    for name, first in start.named_parameters():
        found = model.get_parameter(name)
        found = found.to_local() if hasattr(found, "to_local") else found
        if own(first).numel():  # a rank may have none of a small weight
            assert_same(found - own(first), own(trained.get_parameter(name) - first), name)


@meshes(2, 3, gpu=True)
@pytest.mark.parametrize("as_views", [False, True])
@on_each_rank
def test_ddp(mesh, as_views):
    start, trained, batch = models_and_batch(mesh)
    model = ck.accelerate(copy.deepcopy(start))
    assert all(isinstance(each, Accelerated) for each in model.layers)
    train(DistributedDataParallel(model, gradient_as_bucket_view=as_views), *batch)
    assert_moved_alike(model, start, trained)


def fsdp2s_gain(mesh):
    """What it multiplies any model's gradients by. Over gloo, PyTorch 2.7 sums the ranks'."""
    layer = fully_shard(torch.nn.Linear(1, mesh.size(), device=mesh.device_type), mesh=mesh)
    layer(torch.ones(1, 1, device=mesh.device_type)).sum().backward()
    return round(layer.bias.grad.to_local().item())


def sharded(start, mesh, shards_first, **options):
    model = copy.deepcopy(start)
    if not shards_first:
        ck.accelerate(model)
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, **options)
    if shards_first:
        ck.accelerate(model)
    assert all(isinstance(x, Accelerated) and isinstance(x, FSDPModule) for x in model.layers)
    return model


@meshes(2, 3, gpu=True)
@pytest.mark.parametrize("shards_first", [False, True])
@on_each_rank
def test_fsdp2(mesh, shards_first):
    start, trained, batch = models_and_batch(mesh)
    model = sharded(start, mesh, shards_first)
    train(model, *batch, gain=fsdp2s_gain(mesh))
    assert_moved_alike(model, start, trained, lambda whole: own_part(whole, mesh, Shard(0)))


@meshes(2, gpu=True)
@on_each_rank
def test_fsdp2_with_parameters_in_bf16(mesh):
    start, trained, batch = models_and_batch(mesh)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(start, mesh, False, mp_policy=policy)
    train(model, *batch, gain=fsdp2s_gain(mesh))

    def flat(parameters):
        return torch.cat([each.detach().flatten() for each in parameters])

    first, last = (
        flat(own_part(each, mesh, Shard(0)) for each in whole.parameters())
        for whole in (start, trained)
    )
    found = flat(each.to_local() for each in model.parameters())
    assert (found - last).norm() < 0.05 * (last - first).norm()


@meshes(2, 3, gpu=True)
@on_each_rank
def test_an_accelerated_layer_takes_a_pair_tensor_sharded_by_rows(mesh):
    before = randomised(stand_ins.BoltzIncoming(WIDTH)).to(mesh.device_type)
    after = ck.accelerate(copy.deepcopy(before))
    z, mask = inputs(WIDTH, mesh.device_type)
    expected = before(z, mask)
    result = after(distributed(z, mesh, Shard(1)), mask).to_local()
    assert_same(result, own_part(expected, mesh, Shard(1)))
    for each in (expected, result):
        each.square().sum().backward()
    for name, parameter in before.named_parameters():
        assert_same(after.get_parameter(name).grad, parameter.grad, name)
