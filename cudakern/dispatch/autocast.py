"""What autocast does to an op's arguments.

An op's weights are not cast: its plan reads them in float32 and rounds them, so no copy outlives a
call, and every call sees their present values.
"""

from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from cudakern.compat import ORDINARY_TYPES

NARROW = torch.bfloat16, torch.float16


def dtype_for(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives products on the device of `x`, if it is on there."""
    backend = "cuda" if x.is_cuda else x.device.type
    is_on = backend != "meta" and torch.is_autocast_enabled(backend)
    return torch.get_autocast_dtype(backend) if is_on else None


def is_castable(argument: object) -> TypeGuard[Tensor]:
    return (
        isinstance(argument, Tensor)
        and argument.is_floating_point()
        and argument.dtype != torch.float64
    )


def cast(tensors: Sequence[Any], dtype: torch.dtype, weights: Collection[int]) -> list[Any]:
    """A tracer's weights are cast too: a compiler casts each once, and may fuse that."""
    found = list(tensors)
    for index, each in enumerate(tensors):
        if each is None or (type(each) in ORDINARY_TYPES and each.dtype is dtype):
            continue
        is_weight = index in weights and type(each) in ORDINARY_TYPES and dtype in NARROW
        if not (is_weight and each.dtype is torch.float32) and is_castable(each):
            found[index] = each.to(dtype)
    return found
