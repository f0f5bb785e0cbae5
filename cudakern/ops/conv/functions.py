"""`conv1d`, `conv2d`, `conv3d` and `conv_transpose2d`, and `convolve`, which layers call."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_compiling

from cudakern.dispatch import autograd, foreign
from cudakern.ops.conv.geometry import Geometry
from cudakern.ops.conv.operators import CONVOLUTIONS, gives_channels_last
from cudakern.ops.conv.training import CONV_BATCH_NORM
from cudakern.ops.norm import checks as norm_checks
from cudakern.ops.norm.batch_norm import Norm, activate, batch_norm, norm_options

Size = int | Sequence[int]
_NO_EPS: tuple[float, ...] = (0.0,)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv1d(x, weight, ...) + residual)`."""
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(conv1d, locals())
    geometry = Geometry.of("conv1d", 1, weight, stride, padding, dilation, groups)
    return convolve(x, weight, bias, geometry, False, None, residual, activation)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv2d(x, weight, ...) + residual)`. Channels-last is the fast layout."""
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(conv2d, locals())
    geometry = Geometry.of("conv2d", 2, weight, stride, padding, dilation, groups)
    return convolve(x, weight, bias, geometry, False, None, residual, activation)


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv3d(x, weight, ...) + residual)`. Channels-last is the fast layout."""
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(conv3d, locals())
    geometry = Geometry.of("conv3d", 3, weight, stride, padding, dilation, groups)
    return convolve(x, weight, bias, geometry, False, None, residual, activation)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv_transpose2d(x, weight, ...) + residual)`."""
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(conv_transpose2d, locals())
    geometry = transposed_geometry(2, stride, padding, output_padding, groups, dilation)
    return convolve(x, weight, bias, geometry, True, None, residual, activation)


def transposed_geometry(
    dims: int, stride: Size, padding: Size, output_padding: Size, groups: int, dilation: Size
) -> Geometry:
    op = f"conv_transpose{dims}d"
    if isinstance(padding, str):
        raise TypeError(f"{op}: padding is {padding!r}; it must be an integer, or {dims} of them")
    geometry = Geometry.of(op, dims, None, stride, padding, dilation, groups)
    return geometry.with_output_padding(op, output_padding)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    transposed: bool = False,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """`activation(batch_norm(convolution + bias) + residual)`, where each step is optional.

    As in PyTorch, `x` may lack a batch dimension if there is no norm. `channels_last` is the
    result's layout, or None for the one that PyTorch would give.
    """
    dims = len(geometry.stride)
    if norm is None and isinstance(x, Tensor) and x.dim() == dims + 1:
        residual = residual[None] if isinstance(residual, Tensor) else residual
        return convolve(x[None], weight, bias, geometry, transposed, None, residual, activation)[0]
    operator, layout = CONVOLUTIONS[dims, transposed], channels_last
    if activation is not None:
        norm_checks.activation(operator.name, activation)
    if layout is None and is_compiling() and isinstance(x, Tensor) and isinstance(weight, Tensor):
        # A compiler may change the strides of dimensions of size 1, on which the layout can depend.
        layout = gives_channels_last(x, weight)
    tensors: tuple[Tensor | None, ...]
    if norm is None:
        tensors, options = (x, weight, bias, residual, None, None, None, None), _NO_EPS
    else:
        tensors = x, weight, bias, residual, *norm.vectors()
        options = norm_options(operator.name, norm)

    result: Tensor
    if norm is not None and norm.training:
        result, *_ = CONV_BATCH_NORM.call(
            *tensors, *geometry, transposed, *options, activation, layout
        )
    elif (norm is not None or activation) and autograd.is_needed(*tensors):
        # The gradient needs the input of these steps, so they run as a separate op.
        if norm is None:
            y = convolve(x, weight, bias, geometry, transposed, None, residual, None, layout)
            return activate(y, activation)
        y = convolve(x, weight, bias, geometry, transposed, None, None, None, layout)
        result = batch_norm(y, *norm, activation=activation, residual=residual)
    else:
        result = operator.call(*tensors, *geometry, *options, activation, layout)
    return result
