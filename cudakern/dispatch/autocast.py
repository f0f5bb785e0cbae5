"""What autocast does to an op's arguments.

An op's weights are not cast: its plan reads them in float32 and rounds them, so no copy outlives a
call, and every call sees their present values.
"""

import threading
from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from cudakern.compat import ORDINARY_TYPES, is_any_autocast_enabled, no_autocast

NARROW = torch.bfloat16, torch.float16


class _Thread(threading.local):
    suspensions = 0


_thread = _Thread()


class Suspended:
    """Autocast is off within it, but the weights that it has left in float32 are still taken."""

    def __enter__(self) -> None:
        self._off = no_autocast()
        self._off.__enter__()
        _thread.suspensions += 1

    def __exit__(self, *error: Any) -> None:
        _thread.suspensions -= 1
        self._off.__exit__(*error)


def is_suspended() -> bool:
    return _thread.suspensions > 0


def may_mix() -> bool:
    """Whether an op takes float32 weights beside a 16-bit input now."""
    return is_any_autocast_enabled() or is_suspended()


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
    """Each in `dtype`, but for the float32 `weights`. A compiler's are cast too, once a graph."""
    found = list(tensors)
    for index, each in enumerate(tensors):
        if each is None or (type(each) in ORDINARY_TYPES and each.dtype is dtype):
            continue
        is_weight = index in weights and type(each) in ORDINARY_TYPES and dtype in NARROW
        if not (is_weight and each.dtype is torch.float32) and is_castable(each):
            found[index] = each.to(dtype)
    return found
