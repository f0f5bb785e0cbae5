"""A convolution and a batch norm in training: the convolution's epilogue gathers the statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cudakern.compat import allows_tf32_conv
from cudakern.dispatch import autograd, recompute
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients, Operator
from cudakern.dispatch.problem import PerArgument, Problem, Tensors, View, Views, float32_weights
from cudakern.ops.conv import geometry as conv_geometry
from cudakern.ops.conv import operators as conv
from cudakern.ops.conv.geometry import geometry_of
from cudakern.ops.norm import batch_norm
from cudakern.ops.norm import checks as norm_checks


class _ConvTraining(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    momentum: float
    eps: float
    activation: str | None
    channels_last: bool | None

    def vectors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        return self.running_mean, self.running_var, self.norm_weight, self.norm_bias

    def fixed(self) -> conv.Conv:
        """The same call with the running statistics, as in inference."""
        tensors = self.x, self.weight, self.bias, self.residual, *self.vectors()
        return conv.Conv(
            *tensors, *geometry_of(self), self.eps, self.activation, self.channels_last
        )


class _Saved(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor | None
    residual: Tensor | None
    mean: Tensor | None
    var: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    activation: str | None
    layout: conv.ConvLayout


class _ConvBatchNorm(Operator[_ConvTraining, _Saved]):
    name = "conv_batch_norm"
    schema = (
        "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor(a!)? running_mean, "
        f"Tensor(b!)? running_var, Tensor? norm_weight, Tensor? norm_bias, {conv_geometry.SCHEMA}, "
        "bool transposed, float momentum, float eps, str? activation, bool? channels_last) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )
    Arguments = _ConvTraining
    family = conv.FAMILY
    autocast_count, weights = conv.Convolution.autocast_count, conv.Convolution.weights
    tf32_flags = staticmethod(allows_tf32_conv)

    def output(self, args: _ConvTraining) -> Result:
        fixed = conv.CONVOLUTIONS.get((len(args.stride), args.transposed))
        if fixed is None:
            raise ValueError(f"{self.name}: stride is {args.stride}; it must have 1 to 3 values")
        result = fixed.output(args.fixed())
        norm_checks.training(fixed.name, result.shape, args)
        return result

    def aux_outputs(self, args: _ConvTraining) -> Sequence[Result | None]:
        """The convolution's result, and its mean and biased variance."""
        result = self.output(args)
        return [result, *[batch_norm.statistic(result.shape[1], args.x)] * 2]

    def reference(self, args: _ConvTraining) -> Any:
        fixed = conv.CONVOLUTIONS[len(args.stride), args.transposed]
        y = fixed.unrounded(args.fixed()).to(args.x.dtype)
        options = args.momentum, args.eps, args.activation
        norm = batch_norm.TrainingNorm(y, args.residual, *args.vectors(), *options)
        out, mean, var = batch_norm.train(norm)
        return out, y, mean, var

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        options = conv.core_options(
            views,
            transposed=views.transposed,
            training=True,
            rounded=float32_weights(views.x, views.weight, views.bias),
            momentum=views.momentum,
            eps=views.eps,
            activation=norm_checks.ACTIVATION_CODES[views.activation],
        )
        updated = [*map(self.tensor_names.index, norm_checks.RUNNING)]
        return Problem(views[: self.tensor_count], (*aux, out), options, updated)

    def save(self, needed: PerArgument, args: _ConvTraining, aux: Tensors) -> _Saved:
        norm_checks.has_no_derivative(self.name, needed.running_mean or needed.running_var)
        (y, mean, var), residual = aux, args.residual if args.activation else None
        layout = conv.ConvLayout.of(args.x, args.weight, geometry_of(args), args.transposed)
        norm = y, residual, mean, var, args.norm_weight, args.norm_bias, args.eps, args.activation
        return _Saved(args.x, args.weight, args.bias, *norm, layout)

    def backward(self, grad: Tensor, needed: PerArgument, saved: _Saved) -> Gradients:
        x, weight, bias, *norm_tensors, eps, activation, layout = saved
        if autograd.is_nested():
            vectors = None, None, saved.norm_weight, saved.norm_bias
            options = *layout.geometry, layout.transposed, 0.0, eps, activation, None
            args = self.named((x, weight, bias, saved.residual, *vectors, *options))
            return batch_norm.recomputed_gradients(_composed, grad, needed, args)
        needs_y = needed.x or needed.weight or needed.bias
        wanted = needs_y, needed.residual, needed.norm_weight, needed.norm_bias
        grad_y, *others = batch_norm.gradients(grad, wanted, norm_tensors, (eps, activation, True))
        found = dict(zip(("residual", "norm_weight", "norm_bias"), others, strict=True))
        if grad_y is not None:
            found |= conv.conv_gradients(grad_y, needed, x, weight, layout)
        return found

    def jvp(self, tangents: PerArgument, args: _ConvTraining) -> Tensor:
        tangents = tangents._replace(running_mean=None, running_var=None)
        return recompute.jvp(_composed, tangents, args)

    def vmap(self, dims: PerArgument, args: _ConvTraining) -> Any:
        norm_checks.batches_statistics(self.name, dims, args)
        return super().vmap(dims, args)


def _composed(args: _ConvTraining) -> Tensor:
    y = conv.unfused(args.x, args.weight, args.bias, geometry_of(args), args.transposed)
    return batch_norm.composed_training(args.fixed().epilogue(y))


CONV_BATCH_NORM = _ConvBatchNorm()
