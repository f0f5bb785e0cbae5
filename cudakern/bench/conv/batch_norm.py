"""`batch_norm`'s cases, forward and backward. The peer is eager PyTorch."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import bandwidth, cudnn, slices
from cudakern.bench.case import Case, Inputs, Samples, Stage
from cudakern.bench.conv import eager
from cudakern.bench.conv.storage import STORAGE_GRAMMAR, Storage
from cudakern.bench.words import Words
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
    kind = _Backward if words.flag("backward") else _Forward
    calls = kind(
        shape, storage, words.flag("train"), words.flag("residual"), words.one_of(["relu"])
    )
    words.finish()
    return Case(
        words.label,
        calls.ours,
        calls.peer,
        calls.make_inputs,
        (Stage(0, calls.tensors_moved() * math.prod(shape) * storage.dtype.itemsize),),
        bind=calls.bind,
        sample=calls.sample,
        measure=bandwidth.share_row,
    )


def random_vectors(channels: int, device: str) -> list[Tensor]:
    """A norm's mean, variance, weight and bias."""
    ranges = (-0.5, 0.5), (0.5, 1.5), (0.5, 1.5), (-0.5, 0.5)
    return [torch.empty(channels, device=device).uniform_(*each) for each in ranges]


@dataclass(frozen=True)
class _Forward:
    """The inputs are x, the residual and the four vectors."""

    shape: tuple[int, ...]
    storage: Storage
    training: bool
    residual: bool
    activation: str | None

    def tensors_moved(self) -> int:
        """In training x is read twice: for its statistics, and to apply them."""
        return 2 + self.training + self.residual

    def make_inputs(self, device: str) -> Inputs:
        x = self.storage.normal(self.shape, device)
        residual = torch.randn_like(x) if self.residual else None
        return x, residual, *random_vectors(self.shape[1], device)

    def bind(self, *inputs: Any) -> partial[Tensor]:
        options = {"training": self.training, "activation": self.activation, "residual": inputs[1]}
        return partial(batch_norm, inputs[0], *inputs[2:6], **options)

    def ours(self, *inputs: Any) -> Tensor:
        return self.bind(*inputs)()

    def peer(self, *inputs: Any) -> Tensor:
        return eager.epilogue(inputs[0], inputs[2:6], self.training, inputs[1], self.activation)

    def sample(self, *inputs: Any) -> Samples:
        channels = slices.channels(self.shape[1], inputs[0].device)
        wide = [x if x is None else slices.widened(x, int(x.dim() > 1), channels) for x in inputs]
        ours, peers = self.ours(*inputs), self.peer(*inputs)
        with cudnn.as_reference():
            return Samples(ours[:, channels], peers[:, channels], self.peer(*wide))


class _Backward(_Forward):
    """After those come the gradient, and what eager PyTorch keeps: its result and 1 / std.

    All the gradients are made, and that of x is checked.
    """

    def tensors_moved(self) -> int:
        """In training x and the gradient are read twice: for their sums, and to apply them."""
        return 3 + 2 * self.training + 2 * (self.residual and self.activation is not None)

    def make_inputs(self, device: str) -> Inputs:
        x, residual, mean, var, weight, bias = super().make_inputs(device)
        if self.training:
            var, mean = torch.var_mean(x.float(), (0, *range(2, x.dim())), correction=0)
        y = eager.epilogue(x, (mean, var, weight, bias), False, residual, None)
        grad = torch.randn_like(x).masked_fill_(y.abs() < _RELU_MARGIN, 0)
        kept = y.relu_() if self.activation else None
        return x, residual, mean, var, weight, bias, grad, kept, (var + _EPS).rsqrt()

    def ours(self, *inputs: Any) -> Tensor:
        x, residual, *vectors, grad = inputs[:7]
        tensors = x, residual if self.activation else None, *vectors
        options = _EPS, self.activation, self.training
        of_x = gradients(grad, (True, self.residual, True, True), tensors, options)[0]
        assert of_x is not None
        return of_x

    def peer(self, *inputs: Any) -> Tensor:
        x, _, mean, var, weight, _, grad, y, inverse_std = inputs
        if self.activation:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        of_x: Tensor = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, var, mean, inverse_std, self.training, _EPS, (True,) * 3
        )[0]
        return of_x
