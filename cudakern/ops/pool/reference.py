"""Max pooling's reference. A position is a maximum's index in its window, in row-major order."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.ops.precision import widened


class Window(NamedTuple):
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


def max_pool(x: Tensor, window: Window, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The maxima and their positions. Of equal values the first is taken, and of NaNs the last."""
    best = x.new_full(shape, -torch.inf)
    positions = torch.full_like(best, -1, dtype=torch.int64)
    rows, columns = (_taps_inside(positions, window, x.shape, axis) for axis in (0, 1))
    for row, column in itertools.product(rows, columns):
        position = row * window.size[1] + column
        found = flat_indices(position.expand(shape), window, x.shape)
        values = gather(x, found)
        is_new = (found >= 0) & ((values > best) | values.isnan() | (positions < 0))
        best, positions = values.where(is_new, best), position.where(is_new, positions)
    return best, positions.clamp_min(0)


def gather(x: Tensor, indices: Tensor) -> Tensor:
    """The values of `x` at these `flat_indices`, and zeros in the padding."""
    return F.pad(x.flatten(2), (1, 0)).gather(2, indices.flatten(2) + 1).reshape(indices.shape)


def scatter(grad: Tensor, positions: Tensor, window: Window, shape: Sequence[int]) -> Tensor:
    """The transpose of a `gather` at these positions."""
    wide = widened(grad)
    indices = flat_indices(positions, window, shape).flatten(2) + 1
    sums = wide.new_zeros(*shape[:2], 1 + shape[2] * shape[3])
    return sums.scatter_add(2, indices, wide.flatten(2))[..., 1:].reshape(shape).to(grad.dtype)


def flat_indices(positions: Tensor, window: Window, shape: Sequence[int]) -> Tensor:
    """Indices into a flat plane of the input, or -1 in the padding."""
    taps = positions.long()
    row = _starts(positions, window, 0) + taps // window.size[1] * window.dilation[0]
    column = _starts(positions, window, 1) + taps % window.size[1] * window.dilation[1]
    is_inside = (row >= 0) & (row < shape[2]) & (column >= 0) & (column < shape[3])
    return (row * shape[3] + column).where(is_inside, -1)


def _starts(result: Tensor, window: Window, axis: int) -> Tensor:
    """Each window's first row, as a column vector, or its first column."""
    outputs = torch.arange(result.shape[2 + axis], device=result.device)
    starts = outputs * window.stride[axis] - window.padding[axis]
    return starts if axis else starts[:, None]


def _taps_inside(result: Tensor, window: Window, shape: Sequence[int], axis: int) -> list[Tensor]:
    """Each window's taps from its first in the image on, which may be far fewer than all.

    A window that has run out of taps repeats its last.
    """
    size, dilation = window.size[axis], window.dilation[axis]
    first = (-(_starts(result, window, axis) // dilation)).clamp_min(0)
    return [(first + step).clamp_max(size - 1) for step in range(min(size, shape[2 + axis]))]
