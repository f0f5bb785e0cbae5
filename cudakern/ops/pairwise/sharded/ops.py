"""Attention, the transition and `pair_bias` on a rank's rows, with any exchanges around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from cudakern.ops.attention import formula, layer
from cudakern.ops.attention.core import ATTENTION
from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.operator import Pairwise
from cudakern.ops.pairwise.sharded import collectives
from cudakern.ops.pairwise.sharded.placement import Sharding, check_eager, placed_like
from cudakern.ops.transition.op import TRANSITION


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call(operator: Pairwise[Any], arguments: tuple[Any, ...]) -> Tensor:
    """Under `torch.compile` it breaks the graph, and runs as it is."""
    args = operator.named(operator.autocast(arguments))
    check_eager(operator.name, args)
    return _BY_OPERATOR[operator](args, operator.output(args).shape)


def _transition(args: Any, shape: tuple[int, ...]) -> Tensor:
    own = Sharding(TRANSITION.name, args).differentiable(args)
    return placed_like(args.x, TRANSITION.call(*own), shape)


def _pair_bias(args: Any, shape: tuple[int, ...]) -> Tensor:
    """Its heads come before its rows."""
    own, rows = Sharding(PAIR_BIAS.name, args).differentiable(args), args.z.dim() - 3
    moved = {Shard(rows): Shard(rows + 1), Shard(-3): Shard(rows + 1)}
    placements = [moved.get(each, each) for each in args.z.placements]
    return placed_like(args.z, PAIR_BIAS.call(*own), shape, placements)


def _attention(args: Any, shape: tuple[int, ...]) -> Tensor:
    for name in "qkv":
        each = getattr(args, name)
        is_alike = isinstance(each, DTensor) and each.placements == args.q.placements
        if not (is_alike and each.dim() == formula.RANK):
            raise ValueError(
                f"{ATTENTION.name}: q is a DTensor, so {name} must be one with its placements, "
                f"and with {formula.RANK} dimensions"
            )
    sharding = Sharding(ATTENTION.name, args, formula.TENSORS[1:], rows=-4)
    return placed_like(args.q, ATTENTION.call(*sharding.differentiable(args)), shape)


def _self_attention(args: Any, shape: tuple[int, ...]) -> Tensor:
    """Only the bias couples the rows. The ending node is the starting one, on exchanged rows."""
    sharding, n = Sharding(layer.SELF_ATTENTION.name, args), shape[-2]
    own, group = sharding.differentiable(args), sharding.row_group
    x = own.x.unsqueeze(0).flatten(0, -4)
    mask = None if own.mask is None else own.mask.detach().expand(own.x.shape[:-1])
    mask = None if mask is None else mask.reshape(x.shape[:-1])
    dropout_mask = args.dropout_mask
    if args.node == "ending":
        dropout_mask = None if dropout_mask is None else dropout_mask.transpose(-3, -2)
        x = collectives.transposed(x, group)
        if mask is not None:
            mask = collectives.transposed((mask != 0)[..., None].byte(), group)[..., 0]
    options = own.eps, own.precision
    bias = PAIR_BIAS.call(x, own.norm_weight, own.norm_bias, own.bias_weight, None, *options)
    bias = collectives.gathered(bias, n, group)
    dropout_mask = dropout.with_one_batch(sharding.own_part(dropout_mask), own.x)
    rows = own._replace(x=x, mask=mask, bias_weight=bias, dropout_mask=dropout_mask)
    y = layer.ROWS.call_or_overwrite(*rows._replace(node="starting"))
    if args.node == "ending":
        y = collectives.transposed(y, group)
    return placed_like(args.x, y.reshape(own.x.shape), shape)


_BY_OPERATOR: dict[Any, Callable[[Any, tuple[int, ...]], Tensor]] = {
    TRANSITION: _transition,
    PAIR_BIAS: _pair_bias,
    ATTENTION: _attention,
    layer.SELF_ATTENTION: _self_attention,
}
