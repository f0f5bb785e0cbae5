"""Batched products of planes, in the call's precision, which overrides PyTorch's TF32 flag."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudakern.compat import allows_tf32
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import OPERATORS, Gradient
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.gemm import matmul
from cudakern.ops.pairwise.precision import uses_tf32
from cudakern.ops.trimul.call import Call


def operand_dtype(call: Call) -> torch.dtype:
    """fp16 has too little range for `t` and the gradients. TF32 has its mantissa."""
    return torch.float32 if call.update_dtype == torch.float16 else call.update_dtype


def product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    precision = "tf32" if call.update_dtype == torch.float16 else call.precision
    result: Tensor = _product.call(a, b, precision)
    return result


class _Operands(NamedTuple):
    a: Tensor
    b: Tensor
    precision: str | None


class _Product(Gradient[_Operands]):
    name = "trimul_product"
    schema = "(Tensor a, Tensor b, str? precision) -> Tensor"
    Arguments = _Operands
    family = matmul.FAMILY
    absent_tensors = 1
    tf32_flags = staticmethod(allows_tf32)

    def output(self, args: _Operands) -> Result:
        return OPERATORS["matmul"].check((args.a, args.b, None))

    def reference(self, args: _Operands) -> Tensor:
        wide = torch.promote_types(args.a.dtype, torch.float32)
        return args.a.to(wide) @ args.b.to(wide)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        a, b, precision = views
        return Problem((a, b, None), (out,), {"tf32": uses_tf32(precision, a.dtype)})


_product = _Product()
