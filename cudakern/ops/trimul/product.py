"""The stages' matrix products, which follow the call's precision and not PyTorch's TF32 switch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cudakern import native
from cudakern.ops import matmul
from cudakern.ops.gradient import Gradient
from cudakern.ops.launch import View, allows_tf32, core_problem
from cudakern.ops.layout import Result
from cudakern.ops.operator import OPERATORS
from cudakern.ops.trimul.call import Call


def operand_dtype(call: Call) -> torch.dtype:
    """fp16 has too little range for `t` and the gradients. TF32 has its mantissa."""
    return torch.float32 if call.update_dtype == torch.float16 else call.update_dtype


def product(
    call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None, *, is_wide: bool = False
) -> Tensor:
    """`a @ b + bias`. With `is_wide`, sums of bf16 are not rounded."""
    precision = "tf32" if call.update_dtype == torch.float16 else call.precision
    result: Tensor = _product.call(a, b, bias, precision, is_wide)
    return result


class _Product(Gradient):
    name = "trimul_product"
    schema = "(Tensor a, Tensor b, Tensor? bias, str? precision, bool is_wide) -> Tensor"
    family = matmul.FAMILY
    switches = staticmethod(allows_tf32)

    def output(self, a: Tensor, b: Tensor, bias: Tensor | None, *options: Any) -> Result:
        dtype = torch.promote_types(a.dtype, torch.float32) if options[1] else None
        result = OPERATORS["matmul"].output(a, b, dtype)
        if bias is not None and (bias.dtype, tuple(bias.shape)) != (a.dtype, result.shape[-1:]):
            raise ValueError(f"{self.name}: bias must have a's dtype, and a value for each column")
        return result

    def reference(self, a: Tensor, b: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        wide = torch.promote_types(a.dtype, torch.float32)
        sums = a.to(wide) @ b.to(wide)
        return sums if bias is None else sums + bias

    def problem(
        self, out: View, a: View, b: View, bias: View | None, precision: str | None, _: bool
    ) -> native.core.Problem:
        is_tf32 = allows_tf32() if precision is None else precision == "tf32"
        return core_problem((a, b, bias), (out,), {"tf32": is_tf32 and a.dtype == torch.float32})


_product = _Product()
