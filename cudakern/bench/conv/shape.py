"""Parses a convolution's description, and gives its inputs and minimum work."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from cudakern.bench.case import Inputs, Stage
from cudakern.bench.conv.batch_norm import random_vectors
from cudakern.bench.conv.storage import STORAGE_GRAMMAR, Storage
from cudakern.bench.words import Words
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.conv.geometry import Geometry

GRAMMAR = (
    f"conv:Nx[[Dx]Hx]W,C[/K],TAPS[,sSTRIDE][,pPADDING][,dDILATION][,gGROUPS|dw]{STORAGE_GRAMMAR}"
    "[,nlc][,transposed][,dgrad|wgrad][,bias][,bn|evalbn][,residual][,relu|silu|...]"
)


@dataclass(frozen=True)
class Shape:
    label: str
    x: tuple[int, ...]
    weight: tuple[int, ...]
    y: tuple[int, ...]
    geometry: Geometry
    transposed: bool
    storage: Storage
    is_view: bool
    """Whether a 1-D x is the transpose of a contiguous [N, L, C], as in a sequence model."""
    gradient: str | None
    """"dgrad" is the data's and "wgrad" the weight's. None is the forward pass."""
    bias: bool
    norm: str | None
    """"bn" is a batch norm in training, and "evalbn" one in evaluation."""
    residual: bool
    activation: str | None

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Read text such as "conv:128x56x56,64/128,3,s2,fp16,wgrad".

        The sizes are those of the layer's input, with C channels in and K out. Filter, stride,
        padding and dilation are one number, or one a dimension, as in 1x7. The defaults are K = C,
        and a padding of half an odd filter, or none for an even one. "dw" is depthwise.
        """
        words = Words(text, GRAMMAR)
        batch, *size = words.sizes("batch and size", {2, 3, 4})
        c, k = (words.sizes("channels", {1, 2}, "/") * 2)[:2]
        taps, ones = words.along("taps", len(size)), [1] * len(size)
        stride, dilation = words.option("stride", ones), words.option("dilation", ones)
        halves = [r % 2 * (r // 2) * gap for r, gap in zip(taps, dilation, strict=True)]
        padding = words.option("padding", halves, least=0)
        groups = c if words.flag("dw") else words.option("groups", [1])[0]
        transposed, storage = words.flag("transposed"), Storage.read(words, len(size))
        is_view = len(size) == 1 and words.flag("nlc")
        gradient, norm = words.one_of(["dgrad", "wgrad"]), words.one_of(["bn", "evalbn"])
        epilogue = words.flag("bias"), norm, words.flag("residual"), words.one_of(ACTIVATIONS)
        words.finish()

        if c % groups or k % groups:
            raise words.error(f"{groups} groups do not divide {c} and {k} channels")
        if gradient and any(epilogue):
            raise words.error(f"{gradient} takes no bias, norm, residual or activation")
        if is_view and gradient == "dgrad":
            raise words.error("nlc is a layout of x, which dgrad does not read")
        x = (batch, c, *size)
        weight = (c, k // groups, *taps) if transposed else (k, c // groups, *taps)
        geometry = Geometry(stride, padding * 2, dilation, groups)
        y = geometry.result_shape(repr(text), x, weight, transposed)
        options = transposed, storage, is_view, gradient, *epilogue
        return cls(words.label, x, weight, y, geometry, *options)

    @property
    def aten_options(self) -> tuple[Any, ...]:
        """The arguments of `torch.convolution` that follow its tensors."""
        (stride, padding, dilation, groups), dims = self.geometry, len(self.x) - 2
        return stride, padding[:dims], dilation, self.transposed, (0,) * dims, groups

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The product, and for a norm in training the pass that applies its statistics."""
        coarse, itemsize = self.x if self.transposed else self.y, self.storage.dtype.itemsize
        flops = 2 * coarse[0] * math.prod(coarse[2:]) * math.prod(self.weight)
        x, weight, y = (math.prod(each) * itemsize for each in (self.x, self.weight, self.y))
        product = Stage(flops, x + weight + y + y * (self.residual and self.norm != "bn"))
        return (product, Stage(0, (2 + self.residual) * y)) if self.norm == "bn" else (product,)

    def make_inputs(self, device: str) -> Inputs:
        """Forward: x, weight, bias, residual and a norm's vectors. Else grad, and weight or x."""
        normal, channels = self.storage.normal, self.y[1]
        if self.gradient == "wgrad":
            return normal(self.y, device), self._random_x(device)
        weight = normal(self.weight, device, std=(math.prod(self.weight) / channels) ** -0.5)
        if self.gradient == "dgrad":
            return normal(self.y, device), weight
        return (
            self._random_x(device),
            weight,
            torch.randn(channels, dtype=weight.dtype, device=device) if self.bias else None,
            normal(self.y, device) if self.residual else None,
            *(random_vectors(channels, device) if self.norm else ()),
        )

    def _random_x(self, device: str) -> torch.Tensor:
        x = self.storage.normal(self.x, device)
        return x.mT.contiguous().mT if self.is_view else x
