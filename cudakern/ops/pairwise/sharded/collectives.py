"""Differentiable exchanges among the ranks that share a pair tensor's rows.

Every sum is in the order of the ranks, whereas an all-reduce's order is the backend's choice.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from cudakern.dispatch.autograd import is_needed


def chunk(size: int, parts: int, index: int) -> range:
    """As `Shard` divides a dimension: the last parts may be shorter, or empty."""
    most = -(-size // parts)
    return range(min(index * most, size), min((index + 1) * most, size))


def total(own: Tensor, groups: Sequence[ProcessGroup]) -> Tensor:
    for group in groups:
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group)
        own = functools.reduce(Tensor.add_, parts)
    return own


def shared(tensors: Sequence[Any], groups: Sequence[ProcessGroup]) -> list[Any]:
    """Tensors that all these ranks hold, whose gradients are summed over them.

    Those come in fp32 or wider, so that each gradient is rounded only after its sum.
    """
    trained = [each for each in tensors if is_needed(each)]
    if not (trained and groups):
        return [*tensors]
    wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in trained]
    found = iter(_Shared.apply(groups, *wide))  # type: ignore[no-untyped-call]
    return [next(found) if is_needed(each) else each for each in tensors]


def gathered(own: Tensor, rows: int, group: ProcessGroup, is_same_work: bool = False) -> Tensor:
    """All `rows` of [..., own rows, J]. Unless the ranks do the same work with it, their gradients
    are summed, in fp32 or wider."""
    whole: Tensor = _Gathered.apply(own, rows, group, is_same_work)  # type: ignore[no-untyped-call]
    return whole


def transposed(own: Tensor, group: ProcessGroup) -> Tensor:
    """This rank's rows of the transposed tensor, from its rows of [B, N, N, C]."""
    found: Tensor = _Transposed.apply(own, group)  # type: ignore[no-untyped-call]
    return found


def _sizes(length: int, group: ProcessGroup) -> list[int]:
    return [len(chunk(length, group.size(), rank)) for rank in range(group.size())]


def _exchanged(sent: Sequence[Tensor], heights: list[int], group: ProcessGroup) -> Tensor:
    """Sends a tensor to each rank. Gives those that came, joined along their first dimension."""
    sizes, like = [each.numel() for each in sent], sent[group.rank()]
    buffer = like.new_empty(sum(sizes))
    for part, each in zip(buffer.split(sizes), sent, strict=True):
        part.view(each.shape).copy_(each)
    found, line = like.new_empty(sum(heights), *like.shape[1:]), like.shape[1:].numel()
    dist.all_to_all_single(found.view(-1), buffer, [line * x for x in heights], sizes, group)
    return found


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, groups: Sequence[ProcessGroup], *tensors: Tensor) -> Any:
        ctx.groups = groups
        return tuple(each.view_as(each) for each in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        sums = total(torch.cat([each.flatten() for each in grads]), ctx.groups)
        parts = zip(sums.split([each.numel() for each in grads]), grads, strict=True)
        return None, *(part.view(like.shape) for part, like in parts)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, rows: int, group: ProcessGroup, is_same_work: bool) -> Any:
        ctx.group, ctx.sizes, ctx.is_same_work = group, _sizes(rows, group), is_same_work
        whole = _exchanged([own.movedim(-2, 0)] * group.size(), ctx.sizes, group).movedim(0, -2)
        dtype = own.dtype if is_same_work else torch.promote_types(own.dtype, torch.float32)
        return whole.new_empty(whole.shape, dtype=dtype).copy_(whole)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        group, parts = ctx.group, grad.split(ctx.sizes, -2)
        own = parts[group.rank()]
        if not ctx.is_same_work:
            terms = _exchanged([each[None] for each in parts], [1] * group.size(), group)
            own = functools.reduce(Tensor.add_, terms.unbind())
        return own, None, None, None


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: ProcessGroup) -> Any:
        ctx.group, sizes = group, _sizes(own.shape[2], group)
        return _exchanged(own.transpose(0, 1).split(sizes, 2), sizes, group).permute(1, 2, 0, 3)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return transposed(grad, ctx.group), None
