"""`triangle_attention`: attention whose rows share one bias."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.compat import allowing_transforms, allows_tf32
from cudakern.dispatch import checks, foreign
from cudakern.dispatch.autograd import is_nested
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradient, Gradients
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.attention import formula
from cudakern.ops.attention.formula import RANK, TENSORS, Call, padded
from cudakern.ops.pairwise import checks as pair_checks
from cudakern.ops.pairwise.operator import Arithmetic, Pairwise, tuned_family
from cudakern.ops.pairwise.precision import NARROW, update_dtype, uses_tf32
from cudakern.selection.registry import Family, register_family

_NAME = "triangle_attention"
_SIZES = "batch", "rows", "queries", "keys"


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
    is_sharded = type(q) is not Tensor and checks.is_dtensor(q)
    call = ATTENTION.call_sharded if is_sharded else ATTENTION.call
    result: Tensor = call(q, k, v, bias, mask, kv_lengths, scale, None)
    return result


class _Attention(Pairwise[Call]):
    name = _NAME
    schema = (
        "(Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? mask, Tensor? kv_lengths, "
        "float? scale, str? precision) -> Tensor"
    )
    Arguments = Call
    family = tuned_family("attention", _NAME, *_SIZES)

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
        return formula.attend(args, arithmetic)

    def backward(self, grad: Tensor, needed: PerArgument, saved: Call) -> Gradients:
        needed = needed._replace(mask=False)
        if is_nested() or not (grad.numel() and saved.k.numel()):
            return formula.gradients(self.composed, grad, needed, saved)
        tensors = formula.with_five_dimensions(saved)[: self.tensor_count]
        wanted = needed.k or needed.v, needed.bias
        found = _GRADIENT.call(*tensors, grad, *wanted, *saved[self.tensor_count :])
        return {name: x for name, x in zip(TENSORS, found, strict=False) if getattr(needed, name)}


class _GradientCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    mask: Tensor | None
    kv_lengths: Tensor | None
    grad: Tensor
    wants_k_and_v: bool
    wants_bias: bool
    scale: float | None
    precision: str | None

    @property
    def forward(self) -> Call:
        return Call._make(getattr(self, name) for name in Call._fields)


class _AttentionGradient(Gradient[_GradientCall]):
    """Gives the gradients of q, k, v and the bias, each with five dimensions and none broadcast."""

    name = f"{_NAME}_grad"
    schema = (
        "(Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? mask, Tensor? kv_lengths, "
        "Tensor grad, bool wants_k_and_v, bool wants_bias, float? scale, str? precision) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )
    Arguments = _GradientCall
    family = register_family(Family("attention_grad", (), _SIZES))
    tf32_flags = staticmethod(allows_tf32)

    def output(self, args: _GradientCall) -> Result:
        checks.tensor_like(
            self.name, "grad", args.grad, ATTENTION.output(args.forward), "q", args.q
        )
        return _gradient_of(args.q)

    def aux_outputs(self, args: _GradientCall) -> list[Result | None]:
        bias = Result(_shapes(padded(args.q.shape), args.k.shape[-2])["bias"], args.bias.dtype)
        of_keys = [_gradient_of(x) if args.wants_k_and_v else None for x in (args.k, args.v)]
        return [*of_keys, bias if args.wants_bias else None]

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """As in csrc/attention_grad/gradient.hpp."""
        inputs, _, options, _ = ATTENTION.problem(views.forward, views.grad, ())
        return Problem((*inputs, views.grad), (*aux, out), options)

    def reference(self, args: _GradientCall) -> Any:
        call = formula.with_five_dimensions(args.forward)
        call = call._replace(bias=call.bias.expand(_shapes(call.q.shape, call.k.shape[-2])["bias"]))
        needed = Call._make(name in TENSORS[:4] for name in Call._fields)
        with allowing_transforms():
            found = formula.gradients(ATTENTION.reference, args.grad, needed, call)
        return [found[name] for name in TENSORS[:4]]


def _gradient_of(tensor: Tensor) -> Result:
    """The models' heads lie side by side. A gradient in that layout needs no copy afterwards."""
    has_heads_inside = tensor.dim() > 2 and tensor.stride(-3) == tensor.shape[-1]
    return Result(
        padded(tensor.shape), tensor.dtype, order=(4, 2, 3, 1, 0) if has_heads_inside else ()
    )


ATTENTION, _GRADIENT = _Attention(), _AttentionGradient()


def _tensors(args: Any) -> Iterator[tuple[str, Any]]:
    return zip(TENSORS, args, strict=False)


def _shapes(q: tuple[int, ...], keys: int) -> pair_checks.Shapes:
    batch, rows, heads, queries, width = q
    return {
        "q": q,
        **dict.fromkeys(("k", "v"), (batch, rows, heads, keys, width)),
        "bias": (batch, 1, heads, queries, keys),
        "mask": (batch, rows, 1, 1, keys),
        "kv_lengths": (batch, rows, 1, 1, 1),
    }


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
        if not 2 <= len(shape) <= RANK or shape[-1] == 0:
            raise ValueError(
                f"{_NAME}: {name} has shape {shape}; it must be [B, R, heads, {form}, D], "
                "with D from 1 up"
            )
    shapes = _shapes(padded(args.q.shape), args.k.shape[-2])
    for name, tensor in _tensors(args):
        if name in ("k", "v") and padded(tensor.shape) != shapes[name]:
            raise ValueError(
                f"{_NAME}: {name} has shape {tuple(tensor.shape)}; with a q of shape "
                f"{tuple(args.q.shape)} and K = {args.k.shape[-2]} it must be {shapes[name]}"
            )
        if tensor is not None:
            checks.broadcasts(_NAME, name, tensor, shapes[name])
    return shapes["q"]
