"""Processes on one machine as the ranks of a mesh. Gloo lets them share a card; NCCL does not."""

import datetime
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from cudakern.dispatch.layout import Result
from cudakern.ops.pairwise.sharded.collectives import chunk

_TIMEOUT = datetime.timedelta(seconds=120)


def join(store: str, rank: int, ranks: int, device: str) -> DeviceMesh:
    """`store` is the path of a new file, the same for all ranks."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.init()  # or the mesh may choose a card by LOCAL_RANK
    dist.init_process_group("gloo", f"file://{store}", _TIMEOUT, ranks, rank)
    world: Any = dist.group.WORLD
    return DeviceMesh.from_group(world, device)  # init_device_mesh may bring in NCCL


def own_part(whole: Tensor, mesh: DeviceMesh, *placements: Placement) -> Tensor:
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            size, dim = mesh.size(mesh_dim), placement.dim
            own = chunk(whole.shape[dim], size, mesh.get_local_rank(mesh_dim))
            whole = whole.narrow(dim, own.start, len(own))
    return whole


def distributed(whole: Tensor, mesh: DeviceMesh, *placements: Placement) -> DTensor:
    """`distribute_tensor` for a tensor that each rank has, with no collective."""
    own = own_part(whole.detach(), mesh, *placements).clone(memory_format=torch.contiguous_format)
    strides = Result(tuple(whole.shape), whole.dtype).strides
    return DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=strides)
