"""`batch_norm`, with a residual and an activation in the same pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch import autograd, checks, recompute
from cudakern.dispatch.autocast import dtype_for, is_castable
from cudakern.dispatch.layout import Result, suggests_channels_last
from cudakern.dispatch.operator import Gradient, Gradients, Operator
from cudakern.dispatch.problem import Args, PerArgument, Problem, Tensors, View, Views
from cudakern.ops.norm import checks as norm_checks
from cudakern.ops.norm import reference
from cudakern.selection.registry import Family, Traits, register_family

_LARGEST_TUNED_BYTES = 64 << 20  # no L2 holds more, and then there is one candidate


def _is_tuned(traits: Traits) -> bool:
    dtype: torch.dtype = getattr(torch, str(traits["dtype"]))
    size = int(traits["channels"]) * int(traits["pixels"]) * dtype.itemsize
    return bool(traits["totals"]) and 0 < size <= _LARGEST_TUNED_BYTES


FAMILY = register_family(
    Family("batch_norm", ("batch_norm",), ("pixels",), _is_tuned, follows_cudnn=True)
)

_INPUTS = "Tensor? residual, Tensor? mean, Tensor? var, Tensor? weight, Tensor? bias"
_DIFFERENTIABLE = "x", "residual", "weight", "bias"

FixedNorm = reference.FixedNorm


class Norm(NamedTuple):
    """`F.batch_norm`'s arguments after the input."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def vectors(self) -> tuple[Tensor | None, ...]:
        """The first four. PyTorch 2.7 cannot compile a slice of a named tuple."""
        return self.running_mean, self.running_var, self.weight, self.bias


class TrainingNorm(NamedTuple):
    """The arguments of a norm that computes the batch's statistics."""

    x: Tensor
    residual: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float
    activation: str | None

    def fixed(self, mean: Any, var: Any) -> FixedNorm:
        affine = self.weight, self.bias
        return FixedNorm(self.x, self.residual, mean, var, *affine, self.eps, self.activation)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.batch_norm(x, ...) + residual)`, for `x` of shape [N, C, ...].

    In training it uses the batch's statistics, and updates the running ones if they are given.
    """
    norm_checks.activation("batch_norm", activation)
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps)
    given = x
    if isinstance(x, Tensor) and not 2 <= x.dim() <= 5:
        x, residual = _in_three_dims(x, residual)
    arguments = x, residual, *norm.vectors(), *norm_options("batch_norm", norm), activation
    result: Tensor = _training.call(*arguments)[0] if training else _fixed.call(*arguments)
    return result if x is given else result.view(given.shape)


def activate(x: Tensor, activation: str | None) -> Tensor:
    """The activation alone."""
    result: Tensor = _fixed.call(x, None, None, None, None, None, 0.0, activation)
    return result


def channel_sums(grad: Tensor) -> Tensor:
    """The gradient of a bias that has one value a channel."""
    if autograd.is_nested():
        return grad.sum((0, *range(2, grad.dim())))
    wanted = False, False, False, True
    sums: Tensor = _backward.call(grad, *[None] * 6, 0.0, None, False, wanted)[3]
    return sums


def gradients(
    grad: Tensor, needed: Sequence[bool], tensors: Sequence[Any], options: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """For x, the residual, the weight and the bias. `tensors` are those of a `FixedNorm`."""
    (needs_x, needs_residual, *needs_affine), (eps, activation, training) = needed, options
    wanted = needs_x, needs_residual and activation is not None, *needs_affine
    arguments = grad, *tensors, eps, activation, training, wanted
    grad_x, grad_residual, *affine = _backward.call(*arguments) if any(wanted) else (None,) * 4
    found = grad_x, grad if activation is None else grad_residual, *affine
    return tuple(each if is_needed else None for each, is_needed in zip(found, needed, strict=True))


def recomputed_gradients(
    composed: Callable[[Any], Tensor], grad: Tensor, needed: PerArgument, args: Any
) -> Gradients:
    """The residual is saved only for an activation. Without one, its gradient is `grad`."""
    if args.residual is not None or not needed.residual:
        return recompute.backward(composed, grad, needed, args)
    others = recompute.backward(composed, grad, needed._replace(residual=False), args)
    return others | {"residual": grad}


def norm_options(op: str, norm: Norm) -> tuple[float, ...]:
    """The op's checked `eps`, with `momentum` before it in training."""
    eps = norm.eps if type(norm.eps) is float else norm_checks.number(op, "eps", norm.eps)
    if norm.training:
        # This is checked here, before the op has updated them.
        norm_checks.has_no_derivative(op, autograd.is_needed(norm.running_mean, norm.running_var))
        is_float = type(norm.momentum) is float
        return norm.momentum if is_float else norm_checks.number(op, "momentum", norm.momentum), eps
    if norm.running_mean is None or norm.running_var is None:
        raise ValueError(f"{op}: without training=True, running_mean and running_var are needed")
    return (eps,)


def train(args: TrainingNorm) -> tuple[Tensor, Tensor, Tensor]:
    """The reference of a training step: the result, and the batch's mean and variance."""
    mean, var = reference.moments(args.x)
    if (count := args.x.shape[0] * math.prod(args.x.shape[2:])) > 1:
        reference.update(args.running_mean, mean, args.momentum)
        reference.update(args.running_var, var * (count / (count - 1)), args.momentum)
    return reference.normalise(*args.fixed(mean, var)), mean, var


def composed_fixed(args: FixedNorm) -> Tensor:
    return reference.normalise(*args).to(args.x.dtype)


def composed_training(args: FixedNorm) -> Tensor:
    """It computes the statistics from `x`, so that they are differentiated too."""
    mean, var = reference.moments(args.x)
    return composed_fixed(args._replace(mean=mean, var=var))


def statistic(channels: int, x: Tensor) -> Result:
    return Result((channels,), torch.promote_types(x.dtype, torch.float32))


def _in_three_dims(x: Tensor, residual: Any) -> tuple[Tensor, Any]:
    """The kernels take 2 to 5 dimensions. PyTorch takes more, and any empty tensor."""
    if x.dim() < 2 and x.numel():
        raise ValueError(f"batch_norm: x has shape {tuple(x.shape)}; it must be [N, C, ...]")
    if isinstance(residual, Tensor) and residual.shape != x.shape:
        norm_checks.residual("batch_norm", residual, x, x.shape)
    shape = (*x.shape[:2], math.prod(x.shape[2:])) if x.dim() > 1 else (0, 0, 0)
    return x.reshape(shape), residual.reshape(shape) if isinstance(residual, Tensor) else residual


def _like(x: Tensor) -> Result:
    return Result(tuple(x.shape), x.dtype, suggests_channels_last(x))


def _normalised(x: Tensor) -> Result:
    """PyTorch's norms never give [N, C, L] channels-last, though its activations keep that."""
    return Result(tuple(x.shape), x.dtype) if x.dim() == 3 else _like(x)


def _options(args: Any, **others: float) -> dict[str, float]:
    return {"eps": args.eps, "activation": norm_checks.ACTIVATION_CODES[args.activation], **others}


class _Forward(Operator[Args, FixedNorm]):
    family = FAMILY
    is_training = False

    def autocast(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """`x` keeps its dtype, as in PyTorch. A residual takes that too, as in a convolution."""
        x, residual, *rest = arguments
        if is_castable(residual) and is_castable(x) and dtype_for(x):
            residual = residual.to(x.dtype)
        return x, residual, *rest

    def backward(self, grad: Tensor, needed: PerArgument, saved: FixedNorm) -> Gradients:
        if autograd.is_nested():
            if not self.is_training:
                return recomputed_gradients(composed_fixed, grad, needed, saved)
            return recomputed_gradients(composed_training, grad, needed.fixed(False, False), saved)
        *tensors, eps, activation = saved
        wanted = needed.x, needed.residual, needed.weight, needed.bias
        found = gradients(grad, wanted, tensors, (eps, activation, self.is_training))
        return dict(zip(_DIFFERENTIABLE, found, strict=True))


class _Fixed(_Forward[FixedNorm]):
    """With given statistics, or with none."""

    name = "batch_norm"
    schema = f"(Tensor x, {_INPUTS}, float eps, str? activation) -> Tensor"
    Arguments = FixedNorm

    def output(self, args: FixedNorm) -> Result:
        x, residual, *vectors, eps, activation = args
        checks.typed_tensor("batch_norm", "x", x, checks.FLOATS)
        if not 2 <= x.dim() <= 5:
            raise ValueError(
                f"batch_norm: x has shape {tuple(x.shape)}; "
                "it must be [N, C, ...], with 2 to 5 dimensions"
            )
        norm_checks.norm("batch_norm", x, x.shape[1], vectors, eps)
        norm_checks.residual("batch_norm", residual, x, x.shape)
        norm_checks.activation("batch_norm", activation)
        return _like(x) if args.mean is None else _normalised(x)

    def reference(self, args: FixedNorm) -> Tensor:
        found = reference.normalise(*args)
        return found.clone() if found is args.x else found

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        return Problem(views[: self.tensor_count], (out,), _options(views))

    def save(self, needed: PerArgument, args: FixedNorm, aux: Tensors) -> FixedNorm:
        norm_checks.has_no_derivative("batch_norm", needed.mean or needed.var)
        return args if args.activation or args.residual is None else args._replace(residual=None)

    def jvp(self, tangents: PerArgument, args: FixedNorm) -> Tensor:
        return recompute.jvp(composed_fixed, tangents, args)


class _Training(_Forward[TrainingNorm]):
    name = "batch_norm_training"
    schema = (
        "(Tensor x, Tensor? residual, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
        "Tensor? weight, Tensor? bias, float momentum, float eps, str? activation) "
        "-> (Tensor, Tensor, Tensor)"
    )
    Arguments = TrainingNorm
    is_training = True

    def output(self, args: TrainingNorm) -> Result:
        shape = _fixed.output(args.fixed(args.running_mean, args.running_var)).shape
        norm_checks.training("batch_norm", shape, args)
        return _normalised(args.x)

    def aux_outputs(self, args: TrainingNorm) -> Sequence[Result | None]:
        """The batch's mean and biased variance."""
        return [statistic(args.x.shape[1], args.x)] * 2

    def reference(self, args: TrainingNorm) -> Any:
        return train(args)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        options = _options(views, training=True, momentum=views.momentum)
        updated = [*map(self.tensor_names.index, norm_checks.RUNNING)]
        return Problem(views[: self.tensor_count], (*aux, out), options, updated)

    def save(self, needed: PerArgument, args: TrainingNorm, aux: Tensors) -> FixedNorm:
        needed = needed.fixed(needed.running_mean, needed.running_var)
        return _fixed.save(needed, args.fixed(*aux), ())

    def jvp(self, tangents: PerArgument, args: TrainingNorm) -> Tensor:
        return recompute.jvp(composed_training, tangents.fixed(None, None), args.fixed(None, None))

    def vmap(self, dims: PerArgument, args: TrainingNorm) -> Any:
        norm_checks.batches_statistics("batch_norm", dims, args)
        return super().vmap(dims, args)


class _NormGrad(NamedTuple):
    grad: Tensor
    x: Tensor | None
    residual: Tensor | None
    mean: Tensor | None
    var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    activation: str | None
    training: bool
    wanted: Sequence[bool]
    """Which of the gradients of x, the residual, the weight and the bias to compute."""

    def forward(self) -> FixedNorm:
        """The forward pass's arguments, where `grad` stands in for a missing `x`."""
        x = self.grad if self.x is None else self.x
        vectors = self.mean, self.var, self.weight, self.bias
        return FixedNorm(x, self.residual, *vectors, self.eps, self.activation)


class _Backward(Gradient[_NormGrad]):
    name = "batch_norm_backward"
    schema = (
        f"(Tensor grad, Tensor? x, {_INPUTS}, float eps, str? activation, "
        "bool training, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    Arguments = _NormGrad
    family = FAMILY

    def output(self, args: _NormGrad) -> Result:
        forward, (wants_x, wants_residual, wants_weight, _) = args.forward(), args.wanted
        norm_checks.residual(self.name, args.grad, forward.x, _fixed.output(forward).shape)
        if args.x is None and (wants_x or wants_residual or wants_weight or args.activation):
            raise ValueError(f"{self.name}: without x, it gives only the sums of grad")
        return _like(forward.x) if wants_x else Result((0,), args.grad.dtype)

    def aux_outputs(self, args: _NormGrad) -> Sequence[Result | None]:
        grad, (_, wants_residual, wants_weight, wants_bias) = args.grad, args.wanted
        sums = [
            Result((grad.shape[1],), (grad if vector is None else vector).dtype) if wanted else None
            for vector, wanted in ((args.weight, wants_weight), (args.bias, wants_bias))
        ]
        return [_like(args.forward().x) if wants_residual else None, *sums]

    def reference(self, args: _NormGrad) -> Any:
        grad, (wants_x, wants_residual, *_) = args.grad, args.wanted
        grad_x, grad_residual, *affine = reference.gradients(grad, args.forward(), args.training)
        grad_x = grad_x.clone() if wants_x else grad.new_empty(0)  # either may be `grad` itself
        return grad_x, grad_residual.clone() if wants_residual else None, *affine

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        wants_x, *_ = views.wanted
        options = _options(views, training=views.training, backward=True)
        return Problem(views[: self.tensor_count], (*aux, out if wants_x else None), options)


_fixed, _training, _backward = _Fixed(), _Training(), _Backward()
