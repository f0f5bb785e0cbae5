"""The core's arguments, and its result and gradients from differentiable pieces."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch import recompute
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument
from cudakern.ops.pairwise.operator import Arithmetic
from cudakern.ops.pairwise.precision import update_dtype

_MASKED_LOGIT = -1e9
RANK = 5
_CHUNK_LOGITS = 1 << 27
"""How many logits the formula holds at a time."""


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    mask: Tensor | None
    kv_lengths: Tensor | None
    scale: float | None
    precision: str | None

    @property
    def factor(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


TENSORS = Call._fields[: Call._fields.index("scale")]


def padded(shape: Any) -> tuple[int, ...]:
    return (*[1] * (RANK - len(shape)), *shape)


def _tensors(args: Call) -> dict[str, Any]:
    return {name: x for name, x in zip(TENSORS, args, strict=False) if x is not None}


def with_five_dimensions(args: Call) -> Call:
    given = _tensors(args)
    short = {name: x.reshape(padded(x.shape)) for name, x in given.items() if x.dim() < RANK}
    return args._replace(**short)


def attend(args: Call, arithmetic: Arithmetic) -> Tensor:
    chunks = [_attend(each, arithmetic) for _, each in _chunks(args)]
    return (chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)).to(update_dtype(args))


def gradients(
    formula: Callable[[Call], Tensor], grad: Tensor, needed: PerArgument, args: Call
) -> Gradients:
    """Chunk by chunk, since autograd would keep all of the logits."""
    wide = args.bias.to(torch.promote_types(args.bias.dtype, torch.float32))
    parts = [
        recompute.backward(formula, grad[:, rows], needed, each)
        for rows, each in _chunks(args._replace(bias=wide))
    ]
    found: Gradients = {}
    for name in parts[0]:
        each: list[Any] = [part[name] for part in parts]
        total = sum(each[1:], each[0]) if name == "bias" else torch.cat(each, 1)
        found[name] = total.reshape(getattr(args, name).shape).to(getattr(args, name).dtype)
    return found


def _chunks(args: Call) -> Iterator[tuple[slice, Call]]:
    """The call for some rows at a time, with tensors of five dimensions."""
    args = with_five_dimensions(args)
    present = _tensors(args)
    batch, rows, heads, queries, _ = args.q.shape
    row_logits = batch * heads * queries * args.k.shape[-2]
    if type(rows * row_logits) is not int:  # a loop would fix a dynamic size
        yield slice(None), args
        return
    step = max(1, _CHUNK_LOGITS // max(1, row_logits))
    for first in range(0, max(1, rows), step):
        some = slice(first, first + step)
        sliced = {name: x[:, some] for name, x in present.items() if x.shape[1] > 1}
        yield some, args._replace(**sliced)


def _attend(args: Call, arithmetic: Arithmetic) -> Tensor:
    q, k, v = (each.to(arithmetic.dtype) for each in args[:3])
    logits = arithmetic.multiply(q, k.mT, True) * args.factor + args.bias.to(arithmetic.wide)
    if args.kv_lengths is not None:
        is_past = torch.arange(k.shape[-2], device=k.device) >= args.kv_lengths
        logits = logits.masked_fill(is_past, _MASKED_LOGIT)
    if args.mask is not None:
        logits = logits.masked_fill(args.mask == 0, _MASKED_LOGIT)
    result = arithmetic.multiply(logits.softmax(-1).to(arithmetic.dtype), v)
    return result if args.kv_lengths is None else result.masked_fill(args.kv_lengths <= 0, 0)
