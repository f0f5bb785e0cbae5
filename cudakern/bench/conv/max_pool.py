"""`max_pool2d`'s cases, forward and backward. The peer is eager PyTorch."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import bandwidth, slices
from cudakern.bench.case import Case, Inputs, Samples, Stage
from cudakern.bench.conv.storage import STORAGE_GRAMMAR, Storage
from cudakern.bench.words import Words
from cudakern.ops.pool.max_pool import max_pool2d

GRAMMAR = f"pool:NxHxW,C,WINDOW[,sSTRIDE][,pPADDING]{STORAGE_GRAMMAR}[,train|backward]"


def case(text: str) -> Case:
    """The case for text such as "pool:128x112x112,64,3,s2,p1", with `F.max_pool2d`'s defaults.

    With "train", the forward pass also keeps the maxima's positions.
    """
    words = Words(text, GRAMMAR)
    batch, *size = words.sizes("batch and size", {3})
    shape, taps = (batch, *words.sizes("channels", {1}), *size), words.along("window", 2)
    window = taps, words.option("stride", taps), words.option("padding", (0, 0), least=0), (1, 1)
    storage, mode = Storage.read(words, 2), words.one_of(["train", "backward"])
    words.finish()
    sizes = [(n + 2 * p - r) // s + 1 for n, r, s, p in zip(size, *window[:3], strict=True)]
    if min(sizes) < 1:
        raise words.error("the window is larger than the padded input")

    pooled = math.prod((*shape[:2], *sizes))
    position_bytes = pooled if mode else 0
    moved_bytes = (math.prod(shape) + pooled) * storage.dtype.itemsize + position_bytes
    kind = {None: _Forward, "train": _Training, "backward": _Backward}[mode]
    calls = kind(shape, storage, window)
    return Case(
        words.label,
        calls.ours,
        calls.peer,
        calls.make_inputs,
        (Stage(0, moved_bytes),),
        bind=calls.bind,
        sample=calls.sample,
        measure=bandwidth.share_row,
    )


@dataclass(frozen=True)
class _Forward:
    shape: tuple[int, ...]
    storage: Storage
    window: tuple[Any, ...]
    """The size, stride, padding and dilation."""

    def make_inputs(self, device: str) -> Inputs:
        return (self.storage.normal(self.shape, device),)

    def bind(self, *inputs: Any) -> partial[Tensor]:
        return partial(max_pool2d, inputs[0], *self.window)

    def ours(self, *inputs: Any) -> Tensor:
        return self.bind(*inputs)()

    def peer(self, *inputs: Any) -> Tensor:
        return torch.max_pool2d(inputs[0], *self.window)

    def sample(self, *inputs: Any) -> Samples:
        items = slices.items(inputs[0])
        wide = [slices.widened(x, 0, items) if x.is_floating_point() else x[items] for x in inputs]
        return Samples(self.ours(*inputs)[items], self.peer(*inputs)[items], self.peer(*wide))

    def _with_positions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, positions = torch.ops.cudakern.max_pool2d(x, *self.window, False, True)
        return y, positions


class _Training(_Forward):
    def ours(self, *inputs: Any) -> Tensor:
        return self._with_positions(inputs[0])[0]


class _Backward(_Forward):
    """The inputs are x, the gradient, our positions and PyTorch's indices."""

    def make_inputs(self, device: str) -> Inputs:
        (x,) = super().make_inputs(device)
        y, indices = torch.ops.aten.max_pool2d_with_indices(x, *self.window)
        return x, y.normal_(), self._with_positions(x)[1], indices

    def ours(self, *inputs: Any) -> Tensor:
        backward = torch.ops.cudakern.max_pool2d_backward
        of_x: Tensor = backward(
            *inputs[1:3], *self.window, self.shape[2:], self.storage.channels_last
        )
        return of_x

    def peer(self, *inputs: Any) -> Tensor:
        x, grad, _, indices = inputs
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        of_x: Tensor = backward(grad, x, *self.window, False, indices)
        return of_x
