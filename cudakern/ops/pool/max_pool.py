"""`max_pool2d`. For the gradient it keeps each maximum's position in its window, a byte each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch import autograd, checks, foreign
from cudakern.dispatch.layout import Result, suggests_channels_last
from cudakern.dispatch.operator import Gradient, Gradients, Operator
from cudakern.dispatch.problem import PerArgument, Problem, Tensors, View, Views
from cudakern.ops.pool import reference
from cudakern.ops.pool.reference import Window
from cudakern.selection.registry import Family, register_family

FAMILY = register_family(Family.untuned("max_pool", "max_pool2d"))

Size = int | Sequence[int]

_OP = "max_pool2d"
_WINDOW = "int[] kernel_size, int[] stride, int[] padding, int[] dilation"


def max_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`F.max_pool2d`, with its ties and NaNs, for `x` of shape [N, C, H, W] or [C, H, W]."""
    if not isinstance(x, Tensor) and foreign.is_array(x):
        if return_indices:
            raise TypeError(
                f"{_OP}: x is a {type(x).__name__}; return_indices needs a torch.Tensor"
            )
        return foreign.call(max_pool2d, locals())
    size = checks.integers(_OP, "kernel_size", kernel_size, 2)
    is_unset = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    window = Window(
        size,
        size if is_unset else checks.integers(_OP, "stride", stride, 2),
        checks.integers(_OP, "padding", padding, 2),
        checks.integers(_OP, "dilation", dilation, 2),
    )
    batch = x[None] if isinstance(x, Tensor) and x.dim() == 3 else x
    # A trace may be run with gradients later, and is checked without them.
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    keeps_positions = bool(return_indices) or autograd.is_needed(x) or is_traced
    found = _pool.call(batch, *window, bool(ceil_mode), keeps_positions)
    result = found[0] if batch is x else found[0][0]
    if not return_indices:
        return result
    indices = reference.flat_indices(found[1], window, batch.shape)
    return result, indices if batch is x else indices[0]


def _window(args: "_Pool | _PoolGrad") -> Window:
    return Window(args.kernel_size, args.stride, args.padding, args.dilation)


def _options(window: Window, **others: float) -> dict[str, float]:
    return others | {
        f"{name}_{axis}": value
        for name, values in window._asdict().items()
        for axis, value in zip("hw", values, strict=True)
    }


def _position_dtype(window: Window) -> torch.dtype:
    area = window.size[0] * window.size[1]
    return torch.uint8 if area <= 256 else torch.int32 if area < 2**31 else torch.int64


def _check_window(window: Window) -> None:
    for name, values in zip(("kernel_size", "stride", "padding", "dilation"), window, strict=True):
        if len(values) != 2:
            raise ValueError(f"{_OP}: {name} is {values}; it must be 2 integers")
        checks.at_least(_OP, name, values, int(name != "padding"))
    if any(2 * pad > size for pad, size in zip(window.padding, window.size, strict=True)):
        raise ValueError(
            f"{_OP}: padding is {window.padding}; "
            f"it must be at most half of kernel_size, {window.size}"
        )


class _Pool(NamedTuple):
    x: Tensor
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool
    keeps_positions: bool


class _Saved(NamedTuple):
    x: Tensor | None
    positions: Tensor | None
    shape: Sequence[int]
    channels_last: bool
    window: Window
    ceil_mode: bool


class _MaxPool(Operator[_Pool, _Saved]):
    name = _OP
    schema = f"(Tensor x, {_WINDOW}, bool ceil_mode, bool keeps_positions) -> (Tensor, Tensor)"
    Arguments = _Pool
    family = FAMILY
    autocast_count = 0

    def output(self, args: _Pool) -> Result:
        x = args.x
        checks.typed_tensor(_OP, "x", x, checks.FLOATS)
        if x.dim() != 4:
            raise ValueError(
                f"{_OP}: x has shape {tuple(x.shape)}; it must be [N, C, H, W] or [C, H, W]"
            )
        window, sizes = _window(args), []
        _check_window(window)
        for length, size, stride, padding, dilation in zip(x.shape[2:], *window, strict=True):
            last_start = length + 2 * padding - dilation * (size - 1) - 1
            if args.ceil_mode:  # a last, partial window counts unless it starts in the padding
                last_start = torch.sym_min(last_start + stride - 1, length + padding - 1)
            if last_start < 0 and length != 0:
                raise ValueError(
                    f"{_OP}: x has shape {tuple(x.shape)}; with padding {window.padding} it must "
                    f"hold a window of {window.size} at dilation {window.dilation}"
                )
            sizes.append(0 if length == 0 else last_start // stride + 1)
        return Result((*x.shape[:2], *sizes), x.dtype, suggests_channels_last(x))

    def aux_outputs(self, args: _Pool) -> Sequence[Result | None]:
        dtype = _position_dtype(_window(args))
        return [self.output(args)._replace(dtype=dtype) if args.keeps_positions else None]

    def reference(self, args: _Pool) -> Any:
        return reference.max_pool(args.x, _window(args), self.output(args).shape)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        return Problem((views.x,), (*aux, out), _options(_window(views)))

    def save(self, needed: PerArgument, args: _Pool, aux: Tensors) -> _Saved:
        x, (positions,) = args.x, aux
        # Under nested transforms, a call may not know that it will be differentiated.
        saved_x, positions = (None, positions) if args.keeps_positions else (x, None)
        return _Saved(saved_x, positions, x.shape, x.stride(1) == 1, _window(args), args.ceil_mode)

    def backward(self, grad: Tensor, needed: PerArgument, saved: _Saved) -> Gradients:
        x, positions, shape, is_last, window, ceil_mode = saved
        if x is not None:
            _, positions = self.call(x.detach(), *window, ceil_mode, True)
        assert positions is not None
        if autograd.is_nested():
            return {"x": reference.scatter(grad, positions, window, shape)}
        # The strides of a single pixel's positions would not tell the layouts apart.
        is_last = bool(is_last and positions.stride(1) == 1)
        return {"x": _backward.call(grad, positions, *window, tuple(shape[2:]), is_last)}

    def jvp(self, tangents: PerArgument, args: _Pool) -> Tensor:
        _, positions = self.call(*args._replace(x=args.x.detach(), keeps_positions=True))
        indices = reference.flat_indices(positions, _window(args), args.x.shape)
        return reference.gather(tangents.x, indices)


class _PoolGrad(NamedTuple):
    grad: Tensor
    positions: Tensor
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    size: Sequence[int]
    channels_last: bool


class _Backward(Gradient[_PoolGrad]):
    name = "max_pool2d_backward"
    schema = (
        f"(Tensor grad, Tensor positions, {_WINDOW}, SymInt[] size, bool channels_last) -> Tensor"
    )
    Arguments = _PoolGrad
    family = FAMILY

    def output(self, args: _PoolGrad) -> Result:
        grad, positions, window = args.grad, args.positions, _window(args)
        _check_window(window)
        checks.typed_tensor(self.name, "grad", grad, checks.FLOATS)
        checks.typed_tensor(self.name, "positions", positions, [_position_dtype(window)])
        checks.same_device(self.name, "positions", positions, "grad", grad)
        if grad.dim() != 4 or grad.shape != positions.shape:
            raise ValueError(f"{self.name}: grad and positions must have one shape, [N, C, H, W]")
        return Result((*grad.shape[:2], *args.size), grad.dtype, args.channels_last)

    def reference(self, args: _PoolGrad) -> Tensor:
        shape = (*args.grad.shape[:2], *args.size)
        return reference.scatter(args.grad, args.positions, _window(args), shape)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        options = _options(_window(views), backward=True)
        return Problem((views.grad, views.positions), (out,), options)


_pool, _backward = _MaxPool(), _Backward()
