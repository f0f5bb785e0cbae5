"""Computes a result in bands, so that the values in between take little memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cudakern import compat
from cudakern.dispatch.autograd import is_needed

BAND_BYTES = 1 << 27
"""Of a band's largest tensor. Smaller bands would be bound by their launches."""
ALIGNMENT = 8
"""In elements. With rows of a multiple of this, no product copies its operands."""


def by_bands(
    function: Callable[..., Tensor], x: Tensor, dim: int, row_bytes: int, *shared: Any
) -> Tensor:
    """`function(band, *shared)` for the bands of `x` along `dim`, joined along dimension -3.

    `row_bytes` is what one index of `dim` adds to a band. The backward pass computes each again.
    """
    length = x.shape[dim]
    count = max(1, -(-length * row_bytes // BAND_BYTES))
    bands = x.split(max(1, -(-length // count)), dim)
    if is_needed(x, *shared) and not (compat.in_torch_func() or compat.in_forward_mode()):
        shared = tuple(map(_widened, shared))  # so that the bands' gradients add up in fp32
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat([checkpoint(function, each, *shared, **options) for each in bands], -3)
    return torch.cat([function(each, *shared) for each in bands], -3)


def _widened(x: Tensor | None) -> Tensor | None:
    return x if x is None or not x.requires_grad else x.to(wide(x.dtype))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def stacked(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of one layer that gives the results of both."""
    weight = torch.cat([first[0], second[0]])
    if first[1] is None and second[1] is None:
        return weight, None
    return weight, torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in (first, second)])
