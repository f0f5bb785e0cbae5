"""`arange`, with PyTorch's rules for the result's length and dtype."""

import math
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch import checks
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradient
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.pointwise import scalars
from cudakern.ops.pointwise.family import Operation, Pointwise, pointwise_problem

_PYTHON_TYPES = {int: torch.int64, float: torch.float64}
# For int64, some versions of PyTorch truncate fractional bounds before they find the length.
_TRUNCATES_FIRST = len(torch.arange(1.5, dtype=torch.int64, device="cpu")) == 1


def arange(
    start: Tensor | float = 0,
    end: Tensor | float | None = None,
    step: Tensor | float = 1,
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | int | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`torch.arange`: `arange(end)` or `arange(start, end, step=1)`.

    `out` must have the result's length, or be empty, and is then resized.
    """
    if layout is not None and layout != torch.strided:
        raise ValueError(f"arange: layout is {layout}; it must be torch.strided")
    arguments = _arguments(start, end, step, out, dtype, device)
    like, _, dtype, *_ = arguments
    if requires_grad and not dtype.is_floating_point:
        raise TypeError(f"arange: dtype is {dtype}; with requires_grad it must be a float type")
    if pin_memory and (out is not None or not like.is_cpu):
        raise ValueError("arange: pin_memory is True; it needs the CPU as device, and no out")
    result: Tensor = _arange.call(*arguments) if out is None else _arange.call_into(out, *arguments)
    result = result.pin_memory() if pin_memory else result
    return result.requires_grad_() if requires_grad else result


def _arguments(
    start: Any, end: Any, step: Any, out: Any, dtype: Any, device: Any
) -> tuple[Any, ...]:
    if end is None:
        start, end = 0, start
    start, end, step = _bound("start", start), _bound("end", end), _bound("step", step)
    if isinstance(dtype, type):
        dtype = _PYTHON_TYPES.get(dtype, dtype)
    if out is not None:
        checks.typed_tensor("arange", "out", out, scalars.NUMERIC)
        dtype, device = dtype or out.dtype, out.device if device is None else device
    is_float = scalars.is_float(start) or scalars.is_float(end) or scalars.is_float(step)
    if dtype is None:
        dtype = torch.get_default_dtype() if is_float else torch.int64
    checks.dtype_option("arange", "dtype", dtype, scalars.NUMERIC)
    if is_float and dtype == torch.int64 and _TRUNCATES_FIRST:
        start, end, step = int(start), int(end), int(step)
    if step == 0 or (end < start if step > 0 else end > start):
        raise ValueError(
            f"arange: step is {step} from {start} to {end}; it must lead from start towards end"
        )
    length = math.ceil((end - start) / step) if is_float else -((start - end) // step)
    return torch.empty(0, device=device), length, dtype, start, end, step


def _bound(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    value = scalars.real("arange", name, value, "a real number, or a tensor of no dimensions")
    if scalars.is_float(value) and not -math.inf < value < math.inf:
        raise ValueError(f"arange: {name} is {value}; it must be finite")
    return int(value) if isinstance(value, bool) else value


class _Arguments(NamedTuple):
    like: Tensor
    length: int
    dtype: torch.dtype
    start: float
    end: float
    step: float


class _Arange(Pointwise[_Arguments, Any], Gradient[_Arguments]):
    """`like` is any tensor, and only tells the device. So there is nothing to differentiate."""

    name = "arange"
    schema = (
        "(Tensor like, SymInt length, ScalarType dtype, Scalar start, Scalar end, Scalar step) "
        "-> Tensor"
    )
    Arguments = _Arguments
    launch_scalars = ("start", "end", "step")

    def output(self, args: _Arguments) -> Result:
        return Result((args.length,), args.dtype)

    def reference(self, args: _Arguments) -> Tensor:
        like, length, dtype, start, end, step = args
        if dtype.is_floating_point:
            return torch.arange(start, end, step, dtype=dtype, device=like.device)
        return (torch.arange(length, device=like.device) * int(step) + int(start)).to(dtype)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        return pointwise_problem(Operation.ARANGE, (), out, numbers=2)

    def numbers(self, args: _Arguments) -> "array[Any]":
        return scalars.packed(args.dtype, (args.start, args.step))

    def arrange(self, slots: list[int], args: _Arguments) -> list[int]:
        _like, numbers, out = slots
        return [numbers, out]


_arange = _Arange()
