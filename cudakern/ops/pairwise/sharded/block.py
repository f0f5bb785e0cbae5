"""The steps of a Pairformer block between its ops, for a `z` that is a DTensor."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.pairwise.sharded import collectives
from cudakern.ops.pairwise.sharded.placement import Sharding

_NAME = "PairformerBlock"


class _Pairs(NamedTuple):
    z: Tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def share(dropout_mask: Tensor, z: Tensor) -> None:
    """A dropout mask spans the ranks, so all take the first one's."""
    dist.broadcast(dropout_mask, group=Sharding(_NAME, _Pairs(z)).row_group, group_src=0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def whole_bias(*arguments: Any) -> Tensor:
    """`pair_bias` for the single track, which is not sharded, and which each rank computes."""
    args = PAIR_BIAS.named(arguments)
    sharding = Sharding(_NAME, args)
    if len(sharding.groups) > 1:
        raise ValueError(
            f"{_NAME}: z has placements {sharding.placements}; beside a single track, only its "
            "rows may be sharded"
        )
    own = PAIR_BIAS.call(*sharding.differentiable(args))
    return collectives.gathered(own, args.z.shape[-3], sharding.row_group, is_same_work=True)
