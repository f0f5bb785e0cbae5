"""A convolution's case: forward with its epilogue, or one gradient. The peer is eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import cudnn, slices, speed
from cudakern.bench.case import Case, Part, calling
from cudakern.bench.conv.batch_norm import eager_epilogue
from cudakern.bench.conv.shape import Shape
from cudakern.bench.slices import widened
from cudakern.bench.timing import FEW_ROUNDS, Contender
from cudakern.ops.conv.functions import convolve
from cudakern.ops.conv.geometry import Geometry
from cudakern.ops.conv.operators import conv_weight_grad
from cudakern.ops.norm.batch_norm import Norm

_Calls = tuple[Callable[..., partial[Tensor]], Callable[..., Tensor], Callable[..., Part]]
"""A case's `bind`, `peer` and `exact`."""


def case(text: str) -> Case:
    """The case for a `Shape`'s text."""
    shape = Shape.parse(text)
    passes = {None: _forward, "dgrad": _data_gradient, "wgrad": _weight_gradient}
    bind, peer, exact = passes[shape.gradient](shape)
    return Case(
        shape.label,
        calling(bind),
        peer,
        shape.make_inputs,
        shape.stages,
        has_floor=shape.storage.dtype.itemsize == 2,
        global_state=lambda _: cudnn.at_its_best(tf32=shape.storage.precision == "tf32"),
        bind=bind,
        exact=exact,
        measure=lambda case: speed.device_row(case, FEW_ROUNDS, _alternatives(shape, case)),
    )


def _forward(shape: Shape) -> _Calls:
    def bind(x: Tensor, weight: Tensor, bias: Any, residual: Any, *vectors: Any) -> partial[Tensor]:
        norm = Norm._make((*vectors, shape.norm == "bn", 0.1, 1e-5)) if vectors else None
        options = shape.geometry, shape.transposed, norm, residual, shape.activation
        return partial(convolve, x, weight, bias, *options)

    def peer(x: Tensor, weight: Tensor, bias: Any, residual: Any, *vectors: Any) -> Tensor:
        y = torch.convolution(x, weight, bias, *shape.aten_options)
        return eager_epilogue(y, vectors, shape.norm == "bn", residual, shape.activation)

    def exact(x: Tensor, weight: Tensor, bias: Any, residual: Any, *vectors: Any) -> Part:
        if shape.norm != "bn":
            items = slices.items(x)
            product = widened(x, 0, items), widened(weight), widened(bias)
            return items, peer(*product, widened(residual, 0, items), *map(widened, vectors))
        if shape.geometry.groups > 1:
            return ..., peer(*map(widened, (x, weight, bias, residual, *vectors)))
        dim, channels = _output_channels(shape, x.device)
        product = widened(x), widened(weight, dim, channels), widened(bias, 0, channels)
        rest = widened(residual, 1, channels), *(widened(each, 0, channels) for each in vectors)
        return (slice(None), channels), peer(*product, *rest)

    return bind, peer, exact


def _data_gradient(shape: Shape) -> _Calls:
    def bind(grad: Tensor, weight: Tensor) -> partial[Tensor]:
        return partial(convolve, grad, weight, None, _between(shape), not shape.transposed)

    def peer(grad: Tensor, weight: Tensor) -> Tensor:
        return _aten_backward(shape, 0, grad, shape.storage.empty(shape.x, grad.device), weight)

    def exact(grad: Tensor, weight: Tensor) -> Part:
        items = slices.items(grad)
        grad = widened(grad, 0, items)
        x = grad.new_empty(len(items), *shape.x[1:])
        return items, _aten_backward(shape, 0, grad, x, widened(weight))

    return bind, peer, exact


def _weight_gradient(shape: Shape) -> _Calls:
    def bind(*inputs: Tensor) -> partial[Tensor]:
        grad, x = inputs[::-1] if shape.transposed else inputs
        weight = shape.storage.empty(shape.weight, "meta")
        is_last = weight.stride(1) == 1 and not weight.is_contiguous()  # as autograd asks for it
        return partial(conv_weight_grad, grad, x, shape.weight[2:], *_between(shape), is_last)

    def peer(grad: Tensor, x: Tensor) -> Tensor:
        return _aten_backward(shape, 1, grad, x, shape.storage.empty(shape.weight, x.device))

    def exact(grad: Tensor, x: Tensor) -> Part:
        if shape.geometry.groups > 1:
            tensors = map(widened, (grad, x, x.new_zeros(shape.weight)))
            return ..., _aten_backward(shape, 1, *tensors)
        dim, channels = _output_channels(shape, x.device)
        weight = widened(x.new_zeros(shape.weight), dim, channels)
        found = _aten_backward(shape, 1, widened(grad, 1, channels), widened(x), weight)
        return (*[slice(None)] * dim, channels), found

    return bind, peer, exact


def _output_channels(shape: Shape, device: torch.device) -> tuple[int, Tensor]:
    """A dimension of an ungrouped weight, and indices along it."""
    dim = int(shape.transposed)
    return dim, slices.channels(shape.weight[dim], device)


def _between(shape: Shape) -> Geometry:
    fine, coarse = (shape.y, shape.x) if shape.transposed else (shape.x, shape.y)
    return shape.geometry.between(fine[2:], coarse[2:], shape.weight[2:])


def _aten_backward(shape: Shape, index: int, *tensors: Tensor) -> Tensor:
    """Takes the gradient, x and the weight. Of x or the weight it reads only shape and layout."""
    options = None, *shape.aten_options, (index == 0, index == 1, False)
    found: Tensor = torch.ops.aten.convolution_backward(*tensors, *options)[index]
    return found


def _alternatives(shape: Shape, case: Case) -> dict[str, Contender]:
    """cuDNN's own fusion of a bias and a ReLU, where it has one."""
    stride, padding, dilation, transposed, _, groups = shape.aten_options
    epilogue = shape.bias, shape.norm, shape.residual, shape.activation
    if epilogue != (True, None, False, "relu") or transposed or len(stride) == 1:
        return {}

    def fused(x: Tensor, weight: Tensor, bias: Tensor, _: None) -> Tensor:
        return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, groups)

    try:
        fused(*case.make_inputs("cuda"))
    except RuntimeError:  # it finds no engine for some problems
        return {}
    return {"cudnn_fused": fused}
