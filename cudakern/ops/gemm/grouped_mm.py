"""`grouped_mm`: a matrix for each run of rows, as in a mixture of experts.

This op and the op for its weight's gradient express each other's derivatives, to any order. The
host never reads the offsets of a CUDA call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch import checks, foreign, recompute
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients, Operator
from cudakern.dispatch.problem import (
    Args,
    PerArgument,
    Problem,
    Tensors,
    View,
    Views,
    float32_weights,
)
from cudakern.ops.gemm import reference
from cudakern.ops.gemm.matmul import FAMILY, Form


def grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """The rows of `a` [T, K] in group g, times `b[g]`, for `b` [G, K, N]. The result is [T, N].

    `offsets` is int32 [G], on the same device, and holds each group's end. Each is clamped between
    the end before it and T. Rows after the last end give zeros.
    """
    if not isinstance(a, Tensor) and foreign.is_array(a):
        return foreign.call(grouped_mm, locals())
    result: Tensor = _grouped.call(a, b, offsets)
    return result


def grouped_weight_grad(a: Tensor, grad: Tensor, offsets: Tensor) -> Tensor:
    result: Tensor = _weight_grad.call(a, grad, offsets)
    return result


class _ProductArguments(NamedTuple):
    a: Tensor
    b: Tensor
    offsets: Tensor


class _WeightGradArguments(NamedTuple):
    a: Tensor
    grad: Tensor
    offsets: Tensor


class _Saved(NamedTuple):
    """An operand is None unless the other one needs a gradient."""

    left: Tensor | Any
    right: Tensor | Any
    offsets: Tensor
    is_right_transposed: bool


class _Grouped(Operator[Args, _Saved]):
    """It is linear in each of its first two tensors."""

    family = FAMILY

    def check_offsets(self, offsets: Tensor, a: Tensor) -> None:
        checks.typed_tensor(self.name, "offsets", offsets, (torch.int32,))
        checks.same_device(self.name, "offsets", offsets, "a", a)
        if offsets.dim() != 1:
            raise ValueError(
                f"{self.name}: offsets has shape {tuple(offsets.shape)}; "
                "it must be [G], the end of each group"
            )

    def save(self, needed: PerArgument, args: Args, aux: Tensors) -> _Saved:
        (left, right, offsets), (needs_left, needs_right, _) = args, needed
        operands = left if needs_right else None, right if needs_left else None
        return _Saved(*operands, offsets, right.stride(-1) != 1)

    def jvp(self, tangents: PerArgument, args: Args) -> Tensor:
        return recompute.bilinear_jvp(self.call, tangents, args)


class _Product(_Grouped[_ProductArguments]):
    name = "grouped_mm"
    schema = "(Tensor a, Tensor b, Tensor offsets) -> Tensor"
    Arguments = _ProductArguments
    weights = (1,)

    def output(self, args: _ProductArguments) -> Result:
        a, b, offsets = args
        checks.operands(self.name, checks.FLOATS, a=a, b=b)
        self.check_offsets(offsets, a)
        if a.dim() != 2 or b.dim() != 3 or a.shape[1] != b.shape[1]:
            raise ValueError(
                f"{self.name}: a has shape {tuple(a.shape)} and b has {tuple(b.shape)}; "
                "they must be [T, K] and [G, K, N]"
            )
        if offsets.shape[0] != b.shape[0]:
            raise ValueError(
                f"{self.name}: offsets has shape {tuple(offsets.shape)}; "
                f"with b of shape {tuple(b.shape)} it must be [{b.shape[0]}]"
            )
        return Result((a.shape[0], b.shape[2]), a.dtype)

    def reference(self, args: _ProductArguments) -> Tensor:
        return reference.grouped_mm(*args)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        return Problem(views, (out,), {"form": Form.GROUPED, "rounded": float32_weights(*views)})

    def backward(self, grad: Tensor, needed: PerArgument, saved: _Saved) -> Gradients:
        a, b, offsets, is_transposed = saved
        grad_a = grouped_mm(grad, b.mT, offsets) if needed.a else None
        if not needed.b:
            return {"a": grad_a}
        if is_transposed:  # a gradient in b's own layout saves autograd a copy
            return {"a": grad_a, "b": grouped_weight_grad(grad, a, offsets).mT}
        return {"a": grad_a, "b": grouped_weight_grad(a, grad, offsets)}


class _WeightGrad(_Grouped[_WeightGradArguments]):
    """Each group's `a.T @ grad`."""

    name = "grouped_weight_grad"
    schema = "(Tensor a, Tensor grad, Tensor offsets) -> Tensor"
    Arguments = _WeightGradArguments

    def output(self, args: _WeightGradArguments) -> Result:
        a, grad, offsets = args
        checks.alike_tensors(self.name, checks.FLOATS, a=a, grad=grad)
        self.check_offsets(offsets, a)
        if a.dim() != 2 or grad.dim() != 2 or a.shape[0] != grad.shape[0]:
            raise ValueError(
                f"{self.name}: a has shape {tuple(a.shape)} and grad has {tuple(grad.shape)}; "
                "they must be [T, K] and [T, N]"
            )
        return Result((offsets.shape[0], a.shape[1], grad.shape[1]), a.dtype)

    def reference(self, args: _WeightGradArguments) -> Tensor:
        return reference.grouped_weight_grad(*args)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        a, grad, offsets = views
        return Problem((a.transposed, grad, offsets), (out,), {"form": Form.GROUPED_GRADIENT})

    def backward(self, grad: Tensor, needed: PerArgument, saved: _Saved) -> Gradients:
        return {
            "a": grouped_mm(saved.right, grad.mT, saved.offsets) if needed.a else None,
            "grad": grouped_mm(saved.left, grad, saved.offsets) if needed.grad else None,
        }


_grouped, _weight_grad = _Product(), _WeightGrad()
