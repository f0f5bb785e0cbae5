"""`batch_norm`'s cases, forward and backward. The peer is eager PyTorch."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.bench import bandwidth, slices
from cudakern.bench.case import Case, Inputs, Part, Stage
from cudakern.bench.conv.storage import STORAGE_GRAMMAR, Storage
from cudakern.bench.words import Words
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.norm.batch_norm import batch_norm, gradients

GRAMMAR = f"bn:Nx[[Dx]Hx]W,C{STORAGE_GRAMMAR}[,train][,backward][,residual][,relu]"

_EPS = 1e-5
# This close to zero, rounding may decide whether ReLU passes a gradient.
_RELU_MARGIN = 1 / 16


def case(text: str) -> Case:
    """The case for text such as "bn:128x56x56,256,train,residual,relu". Its vectors are fp32."""
    words = Words(text, GRAMMAR)
    batch, *size = words.sizes("batch and size", {2, 3, 4})
    shape, storage = (batch, *words.sizes("channels", {1}), *size), Storage.read(words, len(size))
    is_backward, training, has_residual = map(words.flag, ("backward", "train", "residual"))
    activation = words.one_of(["relu"])
    words.finish()

    def forward_inputs(device: str) -> Inputs:
        """x, the residual and the four vectors."""
        x = storage.normal(shape, device)
        return x, torch.randn_like(x) if has_residual else None, *random_vectors(shape[1], device)

    def backward_inputs(device: str) -> Inputs:
        """After those come the gradient, and what eager PyTorch keeps: its result and 1 / std."""
        x, residual, mean, var, weight, bias = forward_inputs(device)
        if training:
            var, mean = torch.var_mean(x.float(), (0, *range(2, x.dim())), correction=0)
        y = eager_epilogue(x, (mean, var, weight, bias), False, residual, None)
        grad = torch.randn_like(x).masked_fill_(y.abs() < _RELU_MARGIN, 0)
        kept = y.relu_() if activation else None
        return x, residual, mean, var, weight, bias, grad, kept, (var + _EPS).rsqrt()

    def bind(x: Tensor, residual: Tensor | None, *rest: Any) -> partial[Tensor]:
        options: dict[str, Any] = {"training": training, "activation": activation}
        return partial(batch_norm, x, *rest[:4], residual=residual, **options)

    def ours(*inputs: Any) -> Any:
        """A backward pass makes all the gradients, and that of x is checked."""
        if not is_backward:
            return bind(*inputs)()
        x, residual, *vectors, grad = inputs[:7]
        tensors = x, residual if activation else None, *vectors
        options = _EPS, activation, training
        return gradients(grad, (True, has_residual, True, True), tensors, options)[0]

    def peer(x: Tensor, residual: Tensor | None, *rest: Any) -> Any:
        if not is_backward:
            return eager_epilogue(x, rest, training, residual, activation)
        mean, var, weight, _, grad, y, inverse_std = rest
        if activation:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        return torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, var, mean, inverse_std, training, _EPS, (True,) * 3
        )[0]

    def exact(*inputs: Any) -> Part:
        channels = slices.channels(shape[1], inputs[0].device)
        wide = [slices.widened(x, int(x is not None and x.dim() > 1), channels) for x in inputs]
        return (slice(None), channels), peer(*wide)

    # In training x, and any gradient, are read twice: for their sums, and to apply them.
    if is_backward:
        tensors_moved = 3 + 2 * training + 2 * (has_residual and activation is not None)
    else:
        tensors_moved = 2 + training + has_residual
    return Case(
        words.label,
        ours,
        peer,
        backward_inputs if is_backward else forward_inputs,
        (Stage(0, tensors_moved * math.prod(shape) * storage.dtype.itemsize),),
        bind=bind,
        exact=exact,
        measure=bandwidth.share_row,
    )


def random_vectors(channels: int, device: str) -> list[Tensor]:
    """A norm's mean, variance, weight and bias."""
    ranges = (-0.5, 0.5), (0.5, 1.5), (0.5, 1.5), (-0.5, 0.5)
    return [torch.empty(channels, device=device).uniform_(*each) for each in ranges]


def eager_epilogue(
    y: Tensor, vectors: Inputs, training: bool, residual: Tensor | None, activation: str | None
) -> Tensor:
    """A batch norm, if it has vectors, and then the rest in place, as torchvision has it."""
    if vectors:
        mean, var, weight, bias = vectors
        y = F.batch_norm(y, mean, var, weight, bias, training)
    if residual is not None:
        y += residual
    return y.relu_() if activation == "relu" else ACTIVATIONS[activation](y)
