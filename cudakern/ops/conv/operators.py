"""The registered convolutions, and the weight's gradient.

Each one's derivatives are the others: the input's gradient is the transposed convolution.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.compat import allows_tf32_conv
from cudakern.dispatch import checks, recompute
from cudakern.dispatch.layout import Result, suggests_channels_last
from cudakern.dispatch.operator import Gradients, Operator
from cudakern.dispatch.problem import PerArgument, Problem, Tensors, View, Views, float32_weights
from cudakern.ops.conv import geometry as conv_geometry
from cudakern.ops.conv import reference
from cudakern.ops.conv.geometry import Geometry, geometry_of
from cudakern.ops.norm import checks as norm_checks
from cudakern.ops.norm.batch_norm import FixedNorm, channel_sums, composed_fixed
from cudakern.ops.norm.reference import normalise
from cudakern.selection.registry import Family, register_family

FAMILY = register_family(
    Family(
        "conv",
        ("conv1d", "conv2d", "conv3d", "conv_transpose2d"),
        bucketed=("pixels", "width"),
        follows_cudnn=True,
    )
)

_NO_EPILOGUE = (None,) * 5


class Conv(NamedTuple):
    """The arguments of `activation(norm(convolution + bias) + residual)`, with fixed statistics."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    mean: Tensor | None
    var: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    eps: float
    activation: str | None
    channels_last: bool | None

    def vectors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        return self.mean, self.var, self.norm_weight, self.norm_bias

    def has_norm_or_activation(self) -> bool:
        return bool(self.activation) or any(each is not None for each in self.vectors())

    def epilogue(self, y: Tensor) -> FixedNorm:
        """The steps after the convolution and the bias, whose result is `y`."""
        return FixedNorm(y, self.residual, *self.vectors(), self.eps, self.activation)


class ConvLayout(NamedTuple):
    """What a convolution's gradients depend on, beside the values of its tensors."""

    size: Sequence[int]
    taps: Sequence[int]
    geometry: Geometry
    transposed: bool
    x_channels_last: bool
    weight_channels_last: bool

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, geometry: Geometry, transposed: bool) -> "ConvLayout":
        is_last = x.stride(1) == 1, weight.stride(1) == 1 and not weight.is_contiguous()
        return cls(x.shape[2:], weight.shape[2:], geometry, transposed, *is_last)


class _SavedOperands(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    layout: ConvLayout


def gives_channels_last(x: Tensor, weight: Tensor) -> bool:
    """PyTorch's choice of the result's layout."""
    if x.dtype == torch.float64 and x.is_cuda:
        return False
    if x.dim() == 3:  # it makes a 1-D input contiguous first
        return suggests_channels_last(weight)
    return suggests_channels_last(x) or suggests_channels_last(weight)


def unfused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    transposed: bool,
    channels_last: bool | None = None,
) -> Tensor:
    """A convolution with at most a bias."""
    operator = CONVOLUTIONS[len(geometry.stride), transposed]
    y: Tensor = operator.call(x, weight, bias, *_NO_EPILOGUE, *geometry, 0.0, None, channels_last)
    return y


def conv_weight_grad(
    grad: Tensor,
    x: Tensor,
    taps: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    channels_last: bool,
) -> Tensor:
    """The weight's gradient in a convolution of `x`, whose result has the gradient `grad`."""
    y: Tensor = _weight_grad.call(grad, x, taps, stride, padding, dilation, groups, channels_last)
    return y


def conv_gradients(
    grad: Tensor, needed: PerArgument, x: Any, weight: Any, layout: ConvLayout
) -> Gradients:
    """For the input, the weight and the bias. Each gradient has its tensor's memory format."""
    size, taps, geometry, transposed, is_x_last, is_weight_last = layout
    fine, coarse = (grad.shape[2:], size) if transposed else (size, grad.shape[2:])
    geometry = geometry.between(fine, coarse, taps)
    found: Gradients = {}
    if transposed and 0 in fine:  # a convolution of the empty gradient would be empty too
        if needed.x:
            found["x"] = grad.new_zeros(grad.shape[0], weight.shape[0], *size)
        if needed.weight:
            found["weight"] = grad.new_zeros(x.shape[1], grad.shape[1] // geometry.groups, *taps)
    else:
        if needed.x:
            found["x"] = unfused(grad, weight, None, geometry, not transposed, is_x_last)
        if needed.weight:
            pair = (x, grad) if transposed else (grad, x)
            found["weight"] = _weight_grad.call(*pair, tuple(taps), *geometry, is_weight_last)
    if needed.bias:
        found["bias"] = channel_sums(grad)
    return found


def core_options(args: Any, **others: float) -> dict[str, float]:
    return geometry_of(args).options() | {"tf32": allows_tf32_conv(), **others}


class Convolution(Operator[Conv, Conv | _SavedOperands]):
    schema = (
        "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? mean, Tensor? var, "
        f"Tensor? norm_weight, Tensor? norm_bias, {conv_geometry.SCHEMA}, float eps, "
        "str? activation, bool? channels_last) -> Tensor"
    )
    Arguments = Conv
    family = FAMILY
    autocast_count = Conv._fields.index("mean")  # the norm's vectors keep their dtype
    weights = 1, 2
    tf32_flags = staticmethod(allows_tf32_conv)

    def __init__(self, dims: int, transposed: bool) -> None:
        self.name = f"conv{'_transpose' * transposed}{dims}d"
        self.dims, self.transposed = dims, transposed
        super().__init__()

    def output(self, args: Conv) -> Result:
        op, x, weight, geometry = self.name, args.x, args.weight, geometry_of(args)
        given = {} if args.bias is None else {"bias": args.bias}
        checks.operands(op, checks.FLOATS, x=x, weight=weight, **given)
        conv_geometry.check_weight(op, weight, self.dims)
        geometry.check(op, self.dims)
        shape = geometry.result_shape(op, x.shape, weight.shape, self.transposed)
        norm_checks.vectors(op, x, shape[1], bias=args.bias)
        norm_checks.norm(op, x, shape[1], args.vectors(), args.eps)
        norm_checks.residual(op, args.residual, x, shape)
        norm_checks.activation(op, args.activation)
        is_last = args.channels_last
        return Result(
            shape, x.dtype, gives_channels_last(x, weight) if is_last is None else is_last
        )

    def reference(self, args: Conv) -> Tensor:
        return normalise(*args.epilogue(self.unrounded(args)))

    def unrounded(self, args: Conv) -> Tensor:
        """The reference of the convolution and the bias alone."""
        shape, geometry = self.output(args).shape, geometry_of(args)
        return reference.convolve(args.x, args.weight, args.bias, shape, *geometry, self.transposed)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        code = norm_checks.ACTIVATION_CODES[views.activation]
        options = core_options(views, transposed=self.transposed, eps=views.eps, activation=code)
        options["rounded"] = float32_weights(views.x, views.weight, views.bias)
        return Problem(views[: self.tensor_count], (out,), options)

    def save(self, needed: PerArgument, args: Conv, aux: Tensors) -> Conv | _SavedOperands:
        norm_checks.has_no_derivative(self.name, needed.mean or needed.var)
        if args.has_norm_or_activation():
            return args
        x, weight = args.x, args.weight
        layout = ConvLayout.of(x, weight, geometry_of(args), self.transposed)
        return _SavedOperands(x if needed.weight else None, weight if needed.x else None, layout)

    def backward(
        self, grad: Tensor, needed: PerArgument, saved: Conv | _SavedOperands
    ) -> Gradients:
        if isinstance(saved, Conv):
            return recompute.backward(self._composed, grad, needed, saved)
        found = conv_gradients(grad, needed, *saved)
        return found | {"residual": grad} if needed.residual else found

    def jvp(self, tangents: PerArgument, args: Conv) -> Tensor:
        if args.residual is not None or args.has_norm_or_activation():
            return recompute.jvp(self._composed, tangents, args)
        x, weight, dx = args.x, args.weight, tangents.x
        options = geometry_of(args), self.transposed, self.output(args).channels_last
        if tangents.weight is None:
            dx = torch.zeros_like(x) if dx is None else dx
            return unfused(dx, weight, tangents.bias, *options)
        found = unfused(x, tangents.weight, tangents.bias, *options)
        return found if dx is None else found + unfused(dx, weight, None, *options)

    def vmap(self, dims: PerArgument, args: Conv) -> Any:
        if args.residual is not None or any(dim is not None for dim in dims._replace(x=None)):
            return super().vmap(dims, args)
        x = args.x.movedim(dims.x, 0)
        self.output(args._replace(x=checks.one_item(x)))
        return self.call(*args._replace(x=x.flatten(0, 1))).unflatten(0, x.shape[:2]), 0

    def _composed(self, args: Conv) -> Tensor:
        options = geometry_of(args), self.transposed, args.channels_last
        return composed_fixed(args.epilogue(unfused(args.x, args.weight, args.bias, *options)))


class _ConvGrad(NamedTuple):
    grad: Tensor
    x: Tensor
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    channels_last: bool


class _WeightGrad(Operator[_ConvGrad, _ConvGrad]):
    name = "conv_weight_grad"
    schema = (
        f"(Tensor grad, Tensor x, SymInt[] taps, {conv_geometry.SCHEMA}, bool channels_last) "
        "-> Tensor"
    )
    Arguments = _ConvGrad
    family = FAMILY
    tf32_flags = staticmethod(allows_tf32_conv)

    def output(self, args: _ConvGrad) -> Result:
        op, grad, x, taps, geometry = self.name, args.grad, args.x, args.taps, geometry_of(args)
        checks.alike_tensors(op, checks.FLOATS, grad=grad, x=x)
        geometry.check(op, len(taps))
        checks.at_least(op, "taps", taps, 1)
        if not 1 <= len(taps) == grad.dim() - 2 == x.dim() - 2 <= 3:
            raise ValueError(f"{op}: grad and x must have 2 dimensions more than taps, 3 to 5")
        shape = (grad.shape[1], x.shape[1] // geometry.groups, *taps)
        expected = geometry.result_shape(op, x.shape, shape, False) if grad.numel() else None
        if expected not in (None, tuple(grad.shape)):
            raise ValueError(f"{op}: grad has shape {tuple(grad.shape)}; it must be {expected}")
        return Result(shape, x.dtype, args.channels_last)

    def reference(self, args: _ConvGrad) -> Tensor:
        shape = self.output(args).shape
        return reference.weight_gradient(args.grad, args.x, shape, *geometry_of(args))

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        return Problem((views.grad, views.x), (out,), core_options(views, weight_grad=True))

    def backward(self, grad: Tensor, needed: PerArgument, saved: _ConvGrad) -> Gradients:
        geometry = geometry_of(saved).between(saved.x.shape[2:], saved.grad.shape[2:], saved.taps)
        return {
            "grad": unfused(saved.x, grad, None, geometry, False) if needed.grad else None,
            "x": unfused(saved.grad, grad, None, geometry, True) if needed.x else None,
        }

    def jvp(self, tangents: PerArgument, args: _ConvGrad) -> Tensor:
        return recompute.bilinear_jvp(conv_weight_grad, tangents, args)


CONVOLUTIONS = {
    (dims, transposed): Convolution(dims, transposed)
    for transposed in (False, True)
    for dims in (1, 2, 3)
}
_weight_grad = _WeightGrad()
