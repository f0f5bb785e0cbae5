"""`trimul`: AlphaFold's triangle multiplicative update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from cudakern import native
from cudakern.ops import checks, foreign, recompute
from cudakern.ops.autograd import is_nested
from cudakern.ops.launch import View, allows_tf32, core_problem
from cudakern.ops.layout import Result
from cudakern.ops.linear import linear
from cudakern.ops.matmul import matmul
from cudakern.ops.operator import Bound, Operator
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul import family
from cudakern.ops.trimul.backward import Contraction, gradients
from cudakern.ops.trimul.call import NARROW, OPTION_SCHEMA, TENSOR_SCHEMA, TENSORS, Call
from cudakern.reference.trimul import Weights

_NAMES = {dtype: name for name, dtype in NARROW.items()}


def trimul(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: object = None,
    *,
    gate: str = "output",
    residual: bool = False,
    inplace: bool = False,
) -> Tensor:
    """The triangle multiplicative update of `x` [..., N, N, C], with a hidden width of H.

        z    = LayerNorm_in(x)
        a, b = split(mask * sigmoid(g_in(z)) * p_in(z))         # p_in, g_in: [2H, C]
        t    = sum_k a[i,k] * b[j,k], or for "incoming" sum_k a[k,i] * b[k,j]
        y    = sigmoid(g_out(z)) * p_out(LayerNorm_out(t))      # gate="output"; g_out: [C, C]
        y    = p_out(sigmoid(g_out(z)) * LayerNorm_out(t))      # gate="hidden"; g_out: [H, C]

    `precision` is for an fp32 `x`: "ieee", "tf32", "bfloat16", or None to follow PyTorch's TF32
    switch. `residual` gives `x + y`. `inplace` writes the result over `x`, in the least memory,
    and has no gradient.

    `x` may be a DTensor that is sharded by rows, on dimension -3. Then so is the result.
    """
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(trimul, locals(), "x" if inplace else None)
    weights = (
        *(norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias),
        *(norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias),
        *(None, None, None, None),
    )
    return update(x, mask, weights, direction, eps, precision, gate, residual, inplace)


def update(
    x: Tensor,
    mask: Tensor | None,
    weights: Sequence[Tensor | None],
    direction: str,
    eps: float,
    precision: object = None,
    gate: str = "output",
    residual: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`trimul` for layers, with `weights` as in `Weights`, so those of a and b may lie apart."""
    arguments = (
        x,
        mask,
        *weights,
        *_options(x, direction, eps, precision, gate, residual, inplace),
    )
    if type(x) is not Tensor and checks.is_dtensor(x):
        from cudakern.ops.trimul.sharded import function  # noqa: PLC0415  # slow to import

        return function.update(Call.of(_trimul.autocast(arguments)))
    call = _trimul.call_in_place if inplace else _trimul.call
    result: Tensor = call(*arguments)
    return result


def _options(
    x: Any, direction: str, eps: float, precision: object, gate: str, residual: bool, inplace: bool
) -> tuple[object, ...]:
    trimul_checks.options(direction, eps, gate, residual=residual, inplace=inplace)
    if precision is not None:
        precision = trimul_checks.precision_named(precision)
        precision = precision if getattr(x, "dtype", None) == torch.float32 else None
    return direction, float(eps), precision, gate, residual, inplace


class _Trimul(Operator):
    name = "trimul"
    schema = f"({TENSOR_SCHEMA}, {OPTION_SCHEMA}) -> Tensor"
    family = family.FORWARD
    has_many_tensors = True
    switches = staticmethod(allows_tf32)

    def bind(self, named: dict[str, Any]) -> Bound:
        tensors = [named.get(name) for name in ("x", "mask", *Weights._fields)]
        names = ("x", "direction", "eps", "precision", "gate", "residual", "inplace")
        arguments = (*tensors, *_options(*(named[name] for name in names)))
        checks.typed_tensor("trimul", "x", named["x"], trimul_checks.DTYPES)
        return Bound(self, self.autocast(arguments), named["x"] if named["inplace"] else None)

    def output(self, *arguments: Any) -> Result:
        call = Call.of(arguments)
        trimul_checks.registered_options(call)
        trimul_checks.tensors(call.x, call.mask, call.weights, call.gate)
        return Result(tuple(call.x.shape), call.result_dtype)

    def autocast(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """No tensor is cast: the kernels read any float type, and round as they go."""
        x = arguments[0]
        backend = "cuda" if x.is_cuda else x.device.type
        if backend == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(backend):
            return tuple(arguments)
        precision = _NAMES.get(torch.get_autocast_dtype(backend), arguments[-4])
        return (*arguments[:-4], precision, *arguments[-3:])

    def reference(self, *arguments: Any) -> Tensor:
        call = Call.of(arguments)
        return call.compute(torch.promote_types(call.x.dtype, torch.float32))

    def problem(self, out: View, *arguments: Any) -> native.core.Problem:
        return core_problem(arguments[:TENSORS], (out,), Call.of(arguments).native_options())

    def save(
        self, needed: Sequence[bool], *arguments: Any
    ) -> tuple[Sequence[Tensor | None], Sequence[object]]:
        return arguments[:TENSORS], arguments[TENSORS:]

    def backward(
        self, grad: Tensor, needed: Sequence[bool], *saved: Any
    ) -> tuple[Tensor | None, ...]:
        if is_nested():
            return recompute.backward(_composed, grad, needed[:TENSORS], saved)
        call = Call.of(saved)
        return tuple(gradients(call, grad, needed[:TENSORS], Contraction(call)))

    def jvp(self, tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
        return recompute.jvp(_composed, tangents, arguments)

    def vmap(self, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        batched = {i: arguments[i].movedim(dim, 0) for i, dim in enumerate(dims) if dim is not None}
        size = len(next(iter(batched.values())))

        def item(take: Callable[[Tensor], Tensor]) -> list[Any]:
            return [take(batched[i]) if i in batched else each for i, each in enumerate(arguments)]

        shape, dtype, *_ = self.output(*item(checks.one_item))
        if max(batched) > 1:  # each item has weights of its own
            results = [self.call(*item(itemgetter(index))) for index in range(size)]
            empty = arguments[0].new_empty((0, *shape), dtype=dtype)
            return torch.stack(results) if results else empty, 0
        x, mask, *rest = item(lambda batch: batch)
        if 1 in batched:
            mask = mask[(slice(None), *[None] * (len(shape) - mask.dim()))]
        return self.call(x.expand(size, *shape), mask, *rest), 0


_trimul = _Trimul()


def _composed(*arguments: Any) -> Tensor:
    """The op from differentiable pieces, with the products on the matmul family's kernels."""
    call = Call.of(arguments)
    return call.compute(call.update_dtype, linear=linear, matmul=matmul)
