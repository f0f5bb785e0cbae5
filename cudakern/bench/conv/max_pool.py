"""`max_pool2d`'s cases, forward and backward. The peer is eager PyTorch."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import bandwidth, slices
from cudakern.bench.case import Case, Inputs, Part, Stage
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
    stride, padding = words.option("stride", taps), words.option("padding", (0, 0), least=0)
    window: tuple[Any, ...] = taps, stride, padding, (1, 1)
    storage, mode = Storage.read(words, 2), words.one_of(["train", "backward"])
    words.finish()
    sizes = [(n + 2 * p - r) // s + 1 for n, r, s, p in zip(size, *window[:3], strict=True)]
    if min(sizes) < 1:
        raise words.error("the window is larger than the padded input")

    def make_inputs(device: str) -> Inputs:
        """x, and for the backward pass the gradient, our positions and PyTorch's indices."""
        x = storage.normal(shape, device)
        if mode != "backward":
            return (x,)
        y, indices = torch.ops.aten.max_pool2d_with_indices(x, *window)
        return x, y.normal_(), with_positions(x)[1], indices

    def with_positions(x: Tensor) -> Any:
        return torch.ops.cudakern.max_pool2d(x, *window, False, True)

    def bind(x: Tensor, *_: Tensor) -> partial[Tensor]:
        return partial(max_pool2d, x, *window)

    def ours(x: Tensor, *rest: Tensor) -> Any:
        if mode != "backward":
            return with_positions(x)[0] if mode == "train" else bind(x)()
        grad, positions, _ = rest
        backward = torch.ops.cudakern.max_pool2d_backward
        return backward(grad, positions, *window, shape[2:], storage.channels_last)

    def peer(x: Tensor, *rest: Tensor) -> Any:
        if mode != "backward":
            return torch.max_pool2d(x, *window)
        grad, _, indices = rest
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *window, False, indices)

    def exact(*inputs: Tensor) -> Part:
        items = slices.items(inputs[0])
        return items, peer(*(slices.widened(each, 0, items) for each in inputs))

    pooled = math.prod((*shape[:2], *sizes))
    position_bytes = pooled if mode else 0
    moved_bytes = (math.prod(shape) + pooled) * storage.dtype.itemsize + position_bytes
    return Case(
        words.label,
        ours,
        peer,
        make_inputs,
        (Stage(0, moved_bytes),),
        bind=bind,
        exact=exact,
        measure=bandwidth.share_row,
    )
