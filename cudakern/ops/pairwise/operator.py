"""An op with one formula, which gives both its CPU result and its derivatives."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.compat import allows_tf32
from cudakern.dispatch import autocast, recompute
from cudakern.dispatch.checks import is_dtensor
from cudakern.dispatch.operator import Gradients, Operator
from cudakern.dispatch.problem import Args, PerArgument
from cudakern.ops.gemm import reference as gemm_reference
from cudakern.ops.gemm.linear import linear
from cudakern.ops.gemm.matmul import matmul
from cudakern.ops.pairwise.precision import NAMES, update_dtype
from cudakern.selection.registry import Family, register_family


def tuned_family(op: str, function: str, *sizes: str) -> Family:
    """Autotuning allocates a second output, so it leaves out the low-memory calls."""
    return register_family(Family(op, (function,), sizes, lambda traits: not traits["frugal"]))


class Arithmetic(NamedTuple):
    """The steps of a formula, on operands of `dtype`."""

    dtype: torch.dtype
    on_kernels: bool
    """Whether the products are our ops, or PyTorch's."""

    @classmethod
    def of_reference(cls, x: Tensor) -> "Arithmetic":
        return cls(torch.promote_types(x.dtype, torch.float32), False)

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def normalise(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        weight, bias = (None if each is None else each.to(self.wide) for each in (weight, bias))
        # On many rows, PyTorch 2.11's kernel fails to give the bias's gradient without the gain's.
        normal = F.layer_norm(x.to(self.wide), x.shape[-1:], weight, None, eps)
        return (normal if bias is None else normal + bias).to(self.dtype)

    def project(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.to(self.dtype)
        return (linear if self.on_kernels else F.linear)(x, weight.to(self.dtype), bias)

    def multiply(self, a: Tensor, b: Tensor, is_wide: bool = False) -> Tensor:
        product = matmul if self.on_kernels else gemm_reference.matmul
        return product(a, b, out_dtype=self.wide if is_wide and self.wide != a.dtype else None)


class Pairwise(Operator[Args, Any]):
    """Its arguments include `precision`. Its derivatives compute the formula again."""

    tf32_flags = staticmethod(allows_tf32)

    def __init__(self) -> None:
        self._precision = self.Arguments._fields.index("precision")  # type: ignore[attr-defined]
        super().__init__()

    @abstractmethod
    def formula(self, args: Args, arithmetic: Arithmetic) -> Tensor:
        """The result, in the op's dtype."""

    def autocast(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """No tensor is cast: the kernels read any float type, and round as they go."""
        dtype, index = autocast.dtype_for(arguments[0]), self._precision
        if dtype not in NAMES or arguments[0].dtype == torch.float64:
            return tuple(arguments)
        return (*arguments[:index], NAMES[dtype], *arguments[index + 1 :])

    def reference(self, args: Args) -> Any:
        return self.formula(args, Arithmetic.of_reference(args[0]))

    def composed(self, args: Args) -> Tensor:
        """The op from differentiable pieces."""
        return self.formula(args, self.arithmetic(args))

    def arithmetic(self, args: Args) -> Arithmetic:
        """That of those pieces, whose products follow PyTorch's TF32 flag."""
        dtype = update_dtype(args)
        would_round = dtype == torch.float32 and args[self._precision] == "ieee" and allows_tf32()
        return Arithmetic(torch.float64 if would_round else dtype, True)

    def backward(self, grad: Tensor, needed: PerArgument, saved: Any) -> Gradients:
        return recompute.backward(self.composed, grad, needed, saved)

    def jvp(self, tangents: PerArgument, args: Args) -> Tensor:
        return recompute.jvp(self.composed, tangents, args)

    def call_sharded(self, *arguments: Any) -> Tensor:
        """For an input that is a DTensor."""
        sharded: Any = importlib.import_module("cudakern.ops.pairwise.sharded.ops")  # it is slow
        result: Tensor = sharded.call(self, arguments)
        return result

    def call_or_overwrite(self, *arguments: Any) -> Tensor:
        """For an op whose last argument is `frugal`, which the public function calls `inplace`."""
        if type(arguments[0]) is not Tensor and is_dtensor(arguments[0]):
            return self.call_sharded(*arguments)
        result: Tensor = (self.call_in_place if arguments[-1] else self.call)(*arguments)
        return result
