"""`matmul` and `linear`: two ways to describe one family's problem, with their derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudakern import native
from cudakern.ops import checks
from cudakern.ops.launch import View, core_problem
from cudakern.ops.layout import Result
from cudakern.ops.matmul_cost import estimate
from cudakern.ops.operator import Operator
from cudakern.reference import matmul as reference
from cudakern.selection.registry import Family, register_family

FAMILY = register_family(
    Family("matmul", ("matmul", "linear"), bucketed=("batch", "m", "n", "k"), estimate=estimate)
)


def matmul(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """The matrix product, by `torch.matmul`'s rules for vectors, batches and broadcasting.

    `out_dtype=torch.float32` keeps the unrounded sums of 16-bit inputs. `out` must have the
    result's shape and dtype; it may have any strides, and may overlap an input.
    """
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"matmul: out_dtype is {out_dtype!r}; it must be a torch.dtype or None")
    if out is not None:
        return _matmul.call_into(out, a, b, out_dtype)
    result: Tensor = _matmul.call(a, b, out_dtype)
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of shape [..., K], `weight` [N, K] and `bias` [N]."""
    result: Tensor = _linear.call(x, weight, bias)
    return result


class _Matmul(Operator):
    name = "matmul"
    schema = "(Tensor a, Tensor b, ScalarType? out_dtype=None) -> Tensor"
    absent_tensors = 1  # the bias
    family = FAMILY
    reference = staticmethod(reference.matmul)

    def output(self, a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> Result:
        checks.alike_tensors("matmul", checks.FLOATS, a=a, b=b)
        widens = out_dtype == torch.float32 and a.dtype in (torch.bfloat16, torch.float16)
        if out_dtype not in (None, a.dtype) and not widens:
            raise TypeError(
                f"matmul: out_dtype is {out_dtype}; it must be the inputs' {a.dtype}, "
                "or torch.float32 for 16-bit inputs"
            )

        def mismatch(rule: str) -> ValueError:
            return ValueError(f"matmul: a has shape {_shape(a)} and b has {_shape(b)}; {rule}")

        if a.dim() == 0 or b.dim() == 0:
            raise mismatch("each needs at least one dimension")
        if a.shape[-1] != b.shape[-min(b.dim(), 2)]:
            raise mismatch("a's columns must be as many as b's rows")
        if (batch := _broadcast(a.shape[:-2], b.shape[:-2])) is None:
            raise mismatch("their batch dimensions must be equal or 1")
        shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
        return Result(shape, out_dtype or a.dtype)

    def problem(self, out: View, a: View, b: View, _: object) -> native.core.Problem:
        return core_problem((a, b, None), (out,), {})

    def save(
        self, needed: Sequence[bool], a: Tensor, b: Tensor, _: object
    ) -> tuple[Sequence[Tensor | None], Sequence[object]]:
        return (a if needed[1] else None, b if needed[0] else None), (a.shape, b.shape, a.dtype)

    def backward(
        self, grad: Tensor, needed: Sequence[bool], *saved: Any
    ) -> tuple[Tensor | None, ...]:
        a, b, a_shape, b_shape, dtype = saved
        if grad.dtype == torch.float32 and dtype == torch.float16:
            # out_dtype widened it, and fp16 lacks the range to hold it. Autograd rounds the result.
            a, b = (None if each is None else each.float() for each in (a, b))
        else:
            grad = grad.to(dtype)
        # Treat a vector as a matrix with one row or column.
        grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
        grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
        grad_a = grad_b = None
        if needed[0]:
            b = b.unsqueeze(-1) if len(b_shape) == 1 else b
            grad_a = _summed_product(grad, b.mT, a_shape[:-2]).reshape(a_shape)
        if needed[1]:
            a = a.unsqueeze(-2) if len(a_shape) == 1 else a
            grad_b = _summed_product(a.mT, grad, b_shape[:-2]).reshape(b_shape)
        return grad_a, grad_b

    def jvp(
        self, tangents: Sequence[Tensor | None], a: Tensor, b: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor:
        da, db = tangents
        pairs = [(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
        products: list[Tensor] = [self.call(x, y, out_dtype) for x, y in pairs]
        return sum(products[1:], products[0])

    def vmap(
        self, dims: Sequence[int | None], a: Tensor, b: Tensor, out_dtype: torch.dtype | None
    ) -> tuple[Tensor, int]:
        a, b = _batch_first(a, dims[0]), _batch_first(b, dims[1])
        shape = self.output(checks.one_item(a), checks.one_item(b), out_dtype).shape
        a = a.unsqueeze(-2) if a.dim() == 2 else a
        b = b.unsqueeze(-1) if b.dim() == 2 else b
        rank = max(a.dim(), b.dim())
        a, b = (x.reshape(x.shape[0], *[1] * (rank - x.dim()), *x.shape[1:]) for x in (a, b))
        result = self.call(a, b, out_dtype)
        return result.reshape(result.shape[0], *shape), 0


class _Linear(Operator):
    name = "linear"
    schema = "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor"
    family = FAMILY
    reference = staticmethod(reference.linear)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Result:
        given = {} if bias is None else {"bias": bias}
        checks.alike_tensors("linear", checks.FLOATS, x=x, weight=weight, **given)
        if weight.dim() != 2:
            raise ValueError(f"linear: weight has shape {_shape(weight)}; it must be [N, K]")
        n, k = weight.shape
        if x.dim() == 0 or x.shape[-1] != k:
            raise ValueError(
                f"linear: x has shape {_shape(x)}; with a weight of shape {_shape(weight)} "
                f"it must be [..., {k}]"
            )
        if bias is not None and (bias.dim() != 1 or bias.shape[0] != n):
            raise ValueError(
                f"linear: bias has shape {_shape(bias)}; with a weight of shape {_shape(weight)} "
                f"it must be [{n}]"
            )
        return Result((*x.shape[:-1], n), x.dtype)

    def problem(self, out: View, x: View, weight: View, bias: View | None) -> native.core.Problem:
        transposed = weight._replace(shape=weight.shape[::-1], strides=weight.strides[::-1])
        return core_problem((x, transposed, bias), (out,), {})

    def save(
        self, needed: Sequence[bool], x: Tensor, weight: Tensor, _: object
    ) -> tuple[Sequence[Tensor | None], Sequence[object]]:
        return (x if needed[1] else None, weight if needed[0] else None), ()

    def backward(
        self, grad: Tensor, needed: Sequence[bool], *saved: Any
    ) -> tuple[Tensor | None, ...]:
        x, weight = saved
        grad_x = matmul(grad, weight) if needed[0] else None
        rows = _rows(grad) if needed[1] or needed[2] else grad
        grad_weight = matmul(rows.mT, _rows(x)) if needed[1] else None
        grad_bias = matmul(rows.new_ones(rows.shape[0]), rows) if needed[2] else None
        return grad_x, grad_weight, grad_bias

    def jvp(
        self, tangents: Sequence[Tensor | None], x: Tensor, weight: Tensor, _: object
    ) -> Tensor:
        dx, dweight, dbias = tangents
        if dx is not None:
            return linear(dx, weight, dbias) + (0 if dweight is None else linear(x, dweight))
        if dweight is not None:
            return linear(x, dweight, dbias)
        assert dbias is not None
        return dbias.expand(*x.shape[:-1], -1).clone()

    def vmap(
        self, dims: Sequence[int | None], x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, int]:
        if dims[1] is None and dims[2] is None:
            return self.call(_batch_first(x, dims[0]), weight, bias), 0
        x, weight = _batch_first(x, dims[0]), _batch_first(weight, dims[1])
        bias = None if bias is None else _batch_first(bias, dims[2])
        shape, *_ = self.output(
            checks.one_item(x),
            checks.one_item(weight),
            None if bias is None else checks.one_item(bias),
        )
        result = matmul(x.reshape(x.shape[0], math.prod(shape[:-1]), x.shape[-1]), weight.mT)
        result = result if bias is None else result + bias.unsqueeze(1)
        return result.reshape(result.shape[0], *shape), 0


_matmul = _Matmul()
_linear = _Linear()


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def _broadcast(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """`torch.broadcast_shapes` would import sympy, which takes longer than a first call may."""
    rank = max(len(a), len(b))
    pairs = list(zip([1] * (rank - len(a)) + [*a], [1] * (rank - len(b)) + [*b], strict=True))
    if any(x != 1 and y != 1 and x != y for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in pairs)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _summed_product(left: Tensor, right: Tensor, batch: tuple[int, ...]) -> Tensor:
    """`left @ right`, summed over the batch dimensions along which `batch` was broadcast."""
    if batch or left.dim() == right.dim() == 2:
        return matmul(left, right).sum_to_size(*batch, left.shape[-2], right.shape[-1])
    # One matrix served every batch item, so the items line up along K, and round only once.
    return matmul(_rows(left.mT).mT, _rows(right))


def _batch_first(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
