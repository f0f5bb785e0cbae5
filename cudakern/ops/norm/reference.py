"""Batch normalisation from elementwise ops and sums, which differentiate to any order."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudakern.ops.activation import ACTIVATIONS, slope
from cudakern.ops.precision import widened


class FixedNorm(NamedTuple):
    """The arguments of a norm with given statistics. A backward pass takes these too."""

    x: Tensor
    residual: Tensor | None
    mean: Tensor | None
    var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    activation: str | None


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance."""
    mean = widened(x).mean(_other_dims(x))
    return mean, (widened(x) - _per_channel(mean, x)).square().mean(_other_dims(x))


def update(running: Tensor | None, batch: Tensor, momentum: float) -> None:
    if running is not None:
        running.data.copy_(torch.lerp(running.to(batch.dtype), batch, momentum))


def normalise(
    x: Tensor,
    residual: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
) -> Tensor:
    """The unrounded result. Without `mean` and `var`, `x` is taken as it is."""
    y = _standardised(x, mean, var, eps)
    y = y if weight is None else y * _per_channel(weight, x)
    y = y if bias is None else y + _per_channel(bias, x)
    return ACTIVATIONS[activation](y if residual is None else y + residual)


def gradients(grad: Tensor, args: FixedNorm, training: bool) -> tuple[Tensor, ...]:
    """For `x`, `residual`, `weight` and `bias`. In training, the statistics depend on `x`."""
    x, _, mean, var, weight, _, eps, activation = args
    inner = widened(grad)
    if activation:
        inner = inner * slope(activation, normalise(*args._replace(activation=None)))
    standard = _standardised(x, mean, var, eps)
    grad_weight, grad_bias = (inner * standard).sum(_other_dims(x)), inner.sum(_other_dims(x))
    grad_x = inner
    if training:
        count = max(x.numel() // max(x.shape[1], 1), 1)
        through_moments = _per_channel(grad_bias, x) + standard * _per_channel(grad_weight, x)
        grad_x = grad_x - through_moments / count
    grad_x = grad_x if var is None else grad_x * torch.rsqrt(_per_channel(var, x) + eps)
    grad_x = grad_x if weight is None else grad_x * _per_channel(weight, x)
    return grad_x, inner, grad_weight, grad_bias


def _standardised(x: Tensor, mean: Tensor | None, var: Tensor | None, eps: float) -> Tensor:
    if mean is None or var is None:
        return widened(x)
    return (widened(x) - _per_channel(mean, x)) * torch.rsqrt(_per_channel(var, x) + eps)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return widened(vector).reshape(vector.shape[0], *[1] * (x.dim() - 2))


def _other_dims(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.dim()))
