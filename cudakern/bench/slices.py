"""The parts of a result that are checked, where float64 on the whole of it would be slow."""

from typing import Any

import torch
from torch import Tensor

_CHANNELS = 16
_ROWS = 1024


def items(x: Tensor) -> Tensor:
    """Batch indices: the first, middle and last item, or only the last of a few large ones."""
    return _spread(x.shape[0], 3 if x.shape[0] > 8 else 1, x.device)


def channels(count: int, device: torch.device) -> Tensor:
    """Indices of channels, for a result that depends on the whole batch."""
    return _spread(count, _CHANNELS, device)


def rows(x: Tensor) -> Tensor:
    """Indices of a matrix's rows: enough to touch most of a product's tiles."""
    return _spread(x.shape[0], _ROWS, x.device)


def widened(tensor: Tensor | None, dim: int = 0, indices: Tensor | None = None) -> Any:
    """These slices of a tensor, or all of it, as a contiguous copy in float64.

    None stays None, and integers, which may be indices, keep their dtype.
    """
    if tensor is None:
        return None
    part = tensor if indices is None else tensor.index_select(dim, indices)
    dtype = torch.float64 if part.is_floating_point() else part.dtype
    return part.to(dtype, memory_format=torch.contiguous_format)


def _spread(size: int, count: int, device: torch.device) -> Tensor:
    places = torch.linspace(size - 1, 0, min(count, size), dtype=torch.float64, device=device)
    return places.round().long()
