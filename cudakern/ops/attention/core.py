"""`triangle_attention`: attention whose rows share one bias."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch import checks, foreign
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.pairwise import checks as pair_checks
from cudakern.ops.pairwise.operator import Arithmetic, Pairwise, tuned_family
from cudakern.ops.pairwise.precision import NARROW, update_dtype, uses_tf32

_NAME = "triangle_attention"
_MASKED_LOGIT = -1e9
_RANK = 5
_CHUNK_LOGITS = 1 << 27
"""How many logits the formula holds at a time."""


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Tensor:
    """softmax(scale * q @ k.T + bias) @ v, in which a masked logit is -1e9.

        q           [B, R, heads, Q, D]
        k, v        [B, R, heads, K, D]
        bias        [B, 1, heads, Q, K]     of any float dtype
        mask        [B, R, 1, 1, K]         zero where a key is masked
        kv_lengths  [B, R, 1, 1, 1]         masks the keys from this one on; 0 gives zeros

    Missing leading dimensions count as 1, and the last three tensors may broadcast. The result is
    [B, R, heads, Q, D], and contiguous. `scale` is 1 / sqrt(D) by default.
    """
    if not isinstance(q, Tensor) and foreign.is_array(q):
        return foreign.call(triangle_attention, locals())
    if return_aux:
        raise ValueError(f"{_NAME}: return_aux is {return_aux!r}; only False is supported")
    if scale is not None and type(scale) is not float:
        if not isinstance(scale, (int, float, torch.SymFloat)) or isinstance(scale, bool):
            raise TypeError(f"{_NAME}: scale is {scale!r}; it must be a float or None")
        scale = float(scale)
    result: Tensor = ATTENTION.call(q, k, v, bias, mask, kv_lengths, scale, None)
    return result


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


class _Attention(Pairwise[Call]):
    name = _NAME
    schema = (
        "(Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? mask, Tensor? kv_lengths, "
        "float? scale, str? precision) -> Tensor"
    )
    Arguments = Call
    family = tuned_family("attention", _NAME, "batch", "rows", "queries", "keys")

    def output(self, args: Call) -> Result:
        pair_checks.precision(_NAME, args.precision)
        pair_checks.tensors(_NAME, args, Call._fields.index("kv_lengths"), ("k", "v", "bias"))
        _check_dtypes(args)
        if args.scale is not None and not abs(args.scale) < math.inf:
            raise ValueError(f"{_NAME}: scale is {args.scale!r}; it must be finite")
        return Result(_checked_shape(args), update_dtype(args))

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """As in csrc/attention/attention.hpp."""
        shapes = _shapes(out.shape, views.k.shape[-2])
        inputs = [each and each.expanded(shapes[name]) for name, each in _tensors(views)]
        options = {"scale": views.factor, "tf32": uses_tf32(views.precision, out.dtype)}
        return Problem(inputs, (out,), options)

    def formula(self, args: Call, arithmetic: Arithmetic) -> Tensor:
        chunks = [_attend(each, arithmetic) for _, each in _chunks(args)]
        return (chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)).to(update_dtype(args))

    def backward(self, grad: Tensor, needed: PerArgument, saved: Call) -> Gradients:
        """Chunk by chunk, since autograd would keep all of the logits."""
        needed = needed._replace(mask=False)
        wide = saved.bias.to(torch.promote_types(saved.bias.dtype, torch.float32))
        whole = super().backward
        parts = [
            whole(grad[:, rows], needed, each) for rows, each in _chunks(saved._replace(bias=wide))
        ]
        found: Gradients = {}
        for name in parts[0]:
            each: list[Any] = [part[name] for part in parts]
            total = sum(each[1:], each[0]) if name == "bias" else torch.cat(each, 1)
            found[name] = total.reshape(getattr(saved, name).shape).to(getattr(saved, name).dtype)
        return found


ATTENTION = _Attention()


def _tensors(args: Any) -> Iterator[tuple[str, Any]]:
    return zip(Call._fields[: ATTENTION.tensor_count], args, strict=False)


def _shapes(q: tuple[int, ...], keys: int) -> pair_checks.Shapes:
    batch, rows, heads, queries, width = q
    return {
        "q": q,
        **dict.fromkeys(("k", "v"), (batch, rows, heads, keys, width)),
        "bias": (batch, 1, heads, queries, keys),
        "mask": (batch, rows, 1, 1, keys),
        "kv_lengths": (batch, rows, 1, 1, 1),
    }


def _padded(shape: Any) -> tuple[int, ...]:
    return (*[1] * (_RANK - len(shape)), *shape)


def _check_dtypes(args: Call) -> None:
    """Under autocast, q, k and v may each be float32 or the result's dtype."""
    dtype = update_dtype(args)
    dtypes = (dtype, torch.float32) if args.precision in NARROW else (dtype,)
    for name in "qkv":
        checks.typed_tensor(_NAME, name, getattr(args, name), dtypes)
    if args.kv_lengths is not None:
        if args.mask is not None:
            raise ValueError(f"{_NAME}: mask and kv_lengths are both given; pass one of them")
        checks.typed_tensor(_NAME, "kv_lengths", args.kv_lengths, (torch.int32, torch.int64))
        checks.same_device(_NAME, "kv_lengths", args.kv_lengths, "q", args.q)


def _checked_shape(args: Call) -> tuple[int, ...]:
    for name, form in (("q", "Q"), ("k", "K")):
        shape = tuple(getattr(args, name).shape)
        if not 2 <= len(shape) <= _RANK or shape[-1] == 0:
            raise ValueError(
                f"{_NAME}: {name} has shape {shape}; it must be [B, R, heads, {form}, D], "
                "with D from 1 up"
            )
    shapes = _shapes(_padded(args.q.shape), args.k.shape[-2])
    for name, tensor in _tensors(args):
        if name in ("k", "v") and _padded(tensor.shape) != shapes[name]:
            raise ValueError(
                f"{_NAME}: {name} has shape {tuple(tensor.shape)}; with a q of shape "
                f"{tuple(args.q.shape)} and K = {args.k.shape[-2]} it must be {shapes[name]}"
            )
        if tensor is not None:
            checks.broadcasts(_NAME, name, tensor, shapes[name])
    return shapes["q"]


def _chunks(args: Call) -> Iterator[tuple[slice, Call]]:
    """The call for some rows at a time, with tensors of five dimensions."""
    present = {name: x.reshape(_padded(x.shape)) for name, x in _tensors(args) if x is not None}
    batch, rows, heads, queries, _ = present["q"].shape
    row_logits = batch * heads * queries * args.k.shape[-2]
    if type(rows * row_logits) is not int:  # a loop would fix a dynamic size
        yield slice(None), args._replace(**present)
        return
    step = max(1, _CHUNK_LOGITS // max(1, row_logits))
    for first in range(0, max(1, rows), step):
        some = slice(first, first + step)
        sliced = {name: x[:, some] for name, x in present.items() if x.shape[1] > 1}
        yield some, args._replace(**present | sliced)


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
