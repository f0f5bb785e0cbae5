"""Max pooling. A position is a maximum's place in its window, counted row by row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.reference.precision import widened


class Window(NamedTuple):
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


def max_pool(x: Tensor, window: Window, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The maxima and their positions. The first of equals wins, but the last NaN."""
    best = x.new_full(shape, -torch.inf)
    positions = torch.full_like(best, -1, dtype=torch.int64)
    for position in range(window.size[0] * window.size[1]):
        places = _places(torch.full_like(positions, position), window, x.shape)
        values = _pick(x, places)
        is_new = (places >= 0) & ((values > best) | values.isnan() | (positions < 0))
        best, positions = values.where(is_new, best), positions.masked_fill(is_new, position)
    return best, positions.clamp_min(0)


def gather(x: Tensor, positions: Tensor, window: Window) -> Tensor:
    """The values of `x` at each window's position."""
    return _pick(x, _places(positions, window, x.shape))


def scatter(grad: Tensor, positions: Tensor, window: Window, shape: Sequence[int]) -> Tensor:
    """The transpose of `gather`."""
    wide = widened(grad)
    places = _places(positions, window, shape).flatten(2) + 1
    sums = wide.new_zeros(*shape[:2], 1 + shape[2] * shape[3])
    return sums.scatter_add(2, places, wide.flatten(2))[..., 1:].reshape(shape).to(grad.dtype)


def _pick(x: Tensor, places: Tensor) -> Tensor:
    return F.pad(x.flatten(2), (1, 0)).gather(2, places.flatten(2) + 1).reshape(places.shape)


def _places(positions: Tensor, window: Window, shape: Sequence[int]) -> Tensor:
    """Indices into a flat plane of the input, or -1 in the padding."""

    def along(axis: int, tap: Tensor) -> Tensor:
        outputs = torch.arange(positions.shape[2 + axis], device=positions.device)
        first = outputs * window.stride[axis] - window.padding[axis]
        return (first if axis else first[:, None]) + tap * window.dilation[axis]

    row = along(0, positions.long() // window.size[1])
    column = along(1, positions.long() % window.size[1])
    is_inside = (row >= 0) & (row < shape[2]) & (column >= 0) & (column < shape[3])
    return (row * shape[3] + column).where(is_inside, -1)
