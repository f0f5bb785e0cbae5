"""`matmul`, and the family of variants that every matrix product runs on."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.compat import ORDINARY_TYPES, allows_tf32, base_of
from cudakern.dispatch import checks, foreign, recompute
from cudakern.dispatch.autocast import NARROW
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients, Operator
from cudakern.dispatch.problem import PerArgument, Problem, Tensors, View, Views, float32_weights
from cudakern.ops.gemm import reference
from cudakern.selection.registry import Family, register_family

FAMILY = register_family(
    Family(
        "matmul",
        ("matmul", "linear", "gated_linear", "scaled_mm", "grouped_mm"),
        bucketed=("batch", "m", "n", "k"),
    )
)

_MOST_WEIGHT_DIMS = 8  # as in csrc/core/rounding.hpp


class Form(enum.IntEnum):
    """Which tensors a problem has, as in csrc/matmul/forms.hpp."""

    PLAIN = 0
    LINEAR = 1
    GATED = 2
    GATED_PAIR = 3
    SCALED = 4
    GROUPED = 5
    GROUPED_GRADIENT = 6


def matmul(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """The matrix product, by `torch.matmul`'s rules for vectors, batches and broadcasting.

    int8 inputs give their exact product in int32. `out_dtype=torch.float32` returns the fp32
    accumulators of 16-bit inputs. `out` must have the result's dtype, and its shape or no elements;
    it may have any strides, and may overlap an input.
    """
    if not isinstance(a, Tensor) and foreign.is_array(a):
        return foreign.call(matmul, locals(), None if out is None else "out")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"matmul: out_dtype is {out_dtype!r}; it must be a torch.dtype or None")
    if out is not None:
        return _matmul.call_into(out, a, b, out_dtype)
    result: Tensor = _matmul.call(a, b, out_dtype)
    return result


def gradient_dtypes(args: Any) -> PerArgument:
    """Each gradient's `out_dtype`. Writing a float32 weight's as it is saves autograd a cast."""
    is_wide = [isinstance(each, Tensor) and each.dtype == torch.float32 for each in args]
    return args._make(torch.float32 if each and not all(is_wide[:2]) else None for each in is_wide)


class _Arguments(NamedTuple):
    a: Tensor
    b: Tensor
    out_dtype: torch.dtype | None


class _Saved(NamedTuple):
    """An operand is None unless the other one needs a gradient."""

    a: Tensor | Any
    b: Tensor | Any
    a_shape: torch.Size
    b_shape: torch.Size
    dtype: torch.dtype
    out_dtypes: PerArgument


class Matmul(Operator[_Arguments, _Saved]):
    name = "matmul"
    schema = "(Tensor a, Tensor b, ScalarType? out_dtype=None) -> Tensor"
    Arguments = _Arguments
    absent_tensors = 1  # the bias
    weights = 0, 1
    family = FAMILY
    tf32_flags = staticmethod(allows_tf32)

    def uncast_weights(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """The larger operand that is a leaf, or a view of one. Saving that takes no memory."""
        sizes = [
            x.numel() if type(x) in ORDINARY_TYPES and _may_be_weight(x) else 0
            for x in arguments[:2]
        ]
        return (int(sizes[1] >= sizes[0]),) if any(sizes) else ()

    def output(self, args: _Arguments) -> Result:
        a, b, out_dtype = args
        tensors = {"b": b, "a": a} if _rounds_a(a, b) else {"a": a, "b": b}
        checks.operands("matmul", (*checks.FLOATS, torch.int8), **tensors)
        dtype = _input_dtype(a, b)
        default = torch.int32 if dtype == torch.int8 else dtype
        if out_dtype not in (None, default, torch.float32 if dtype in NARROW else None):
            raise TypeError(
                f"matmul: out_dtype is {out_dtype}; for inputs of {dtype} it must be {default}"
                + (" or torch.float32" if dtype in NARROW else "")
            )

        def mismatch(rule: str) -> ValueError:
            shapes = f"a has shape {tuple(a.shape)} and b has {tuple(b.shape)}"
            return ValueError(f"matmul: {shapes}; {rule}")

        if a.dim() == 0 or b.dim() == 0:
            raise mismatch("each needs at least one dimension")
        if a.shape[-1] != b.shape[-min(b.dim(), 2)]:
            raise mismatch("a's columns must be as many as b's rows")
        if (batch := _broadcast(a.shape[:-2], b.shape[:-2])) is None:
            raise mismatch("their batch dimensions must be equal or 1")
        shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
        return Result(shape, out_dtype or default)

    def reference(self, args: _Arguments) -> Tensor:
        return reference.matmul(*args)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        a, b, _ = views
        return Problem((a, b, None), (out,), product_options(a, b))

    def save(self, needed: PerArgument, args: _Arguments, aux: Tensors) -> _Saved:
        a, b, _ = args
        operands = a if needed.b else None, b if needed.a else None
        return _Saved(*operands, a.shape, b.shape, _input_dtype(a, b), gradient_dtypes(args))

    def backward(self, grad: Tensor, needed: PerArgument, saved: _Saved) -> Gradients:
        a, b, a_shape, b_shape, dtype, out_dtypes = saved
        if grad.dtype == torch.float32 and dtype == torch.float16:
            # out_dtype widened it, and fp16 lacks the range to hold it. Autograd rounds the result.
            a, b = (None if each is None else each.float() for each in (a, b))
        else:
            grad = grad.to(dtype)
        # Treat a vector as a matrix with one row or column.
        grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
        grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
        grad_a = grad_b = None
        if needed.a:
            b = b.unsqueeze(-1) if len(b_shape) == 1 else b
            grad_a = _summed_product(grad, b.mT, a_shape[:-2], out_dtypes.a).reshape(a_shape)
        if needed.b:
            a = a.unsqueeze(-2) if len(a_shape) == 1 else a
            grad_b = _summed_product(a.mT, grad, b_shape[:-2], out_dtypes.b).reshape(b_shape)
        return {"a": grad_a, "b": grad_b}

    def jvp(self, tangents: PerArgument, args: _Arguments) -> Tensor:
        return recompute.bilinear_jvp(self.call, tangents, args)

    def vmap(self, dims: PerArgument, args: _Arguments) -> tuple[Tensor, int]:
        a, b = batch_first(args.a, dims.a), batch_first(args.b, dims.b)
        shape = self.output(args._replace(a=checks.one_item(a), b=checks.one_item(b))).shape
        a = a.unsqueeze(-2) if a.dim() == 2 else a
        b = b.unsqueeze(-1) if b.dim() == 2 else b
        rank = max(a.dim(), b.dim())
        a, b = (x.reshape(x.shape[0], *[1] * (rank - x.dim()), *x.shape[1:]) for x in (a, b))
        result = self.call(a, b, args.out_dtype)
        return result.reshape(result.shape[0], *shape), 0


_matmul = Matmul()


def _may_be_weight(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.dim() <= _MOST_WEIGHT_DIMS and base_of(x).is_leaf


def _rounds_a(a: Any, b: Any) -> bool:
    return getattr(a, "dtype", None) == torch.float32 and getattr(b, "dtype", None) in NARROW


def _input_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    return b.dtype if _rounds_a(a, b) else a.dtype


def _broadcast(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """`torch.broadcast_shapes` would import sympy, which would make the first call slow."""
    rank = max(len(a), len(b))
    pairs = list(zip([1] * (rank - len(a)) + [*a], [1] * (rank - len(b)) + [*b], strict=True))
    if any(x != 1 and y != 1 and x != y for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in pairs)


def product_options(a: View, b: View, *others: View | None) -> dict[str, float]:
    """PyTorch's products with a vector never round to TF32, and nor does its sum for a bias."""
    rows = math.prod(a.shape[-2 if len(b.shape) > 2 else 0 : -1])
    tf32 = allows_tf32() and len(b.shape) > 1 and 1 not in (rows, *b.shape[-2:])
    return {"tf32": tf32, "rounded": float32_weights(a, b, *others)}


def rows(tensor: Tensor) -> Tensor:
    """[..., K] as a matrix. Any dimension may be empty."""
    shape = tensor.shape
    return tensor if len(shape) == 2 else tensor.reshape(math.prod(shape[:-1]), shape[-1])


def _summed_product(
    left: Tensor, right: Tensor, batch: tuple[int, ...], out_dtype: torch.dtype | None
) -> Tensor:
    """`left @ right`, summed over the batch dimensions along which `batch` was broadcast."""
    if batch or left.dim() == right.dim() == 2:
        return matmul(left, right, out_dtype=out_dtype).sum_to_size(
            *batch, left.shape[-2], right.shape[-1]
        )
    # The matrix was shared by the whole batch. Joining the items along K rounds the sum only once.
    return matmul(rows(left.mT).mT, rows(right), out_dtype=out_dtype)


def batch_first(tensor: Tensor, dim: int | None) -> Tensor:
    """For `vmap`. A tensor that is not mapped over gets a batch of one."""
    return tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
