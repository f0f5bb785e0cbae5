"""Autocast's casts. As in PyTorch, a trained weight is cast once in an autocast region.

It is cast again after a change that can be seen, and after a backward pass: a fused optimiser's
step leaves no trace on a tensor.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from cudakern import compat


class _Copies(dict[tuple[object, ...], tuple[object, Tensor, Tensor]]):
    """Each weight's state, its copy, and itself. A plain dictionary cannot be held weakly."""


_thread = threading.local()
_last_backward = [object()]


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


def cast(arguments: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Those that are float tensors, in `dtype`."""
    found, copies = [*arguments], None
    for index, each in enumerate(arguments):
        if each is None or not is_castable(each) or each.dtype == dtype:
            continue
        if each.requires_grad and type(each) in compat.ORDINARY_TYPES and each.is_leaf:
            copies = _copies_of_region(each, dtype) if copies is None else copies
            found[index] = _cast_once(each, dtype, copies)
        else:
            found[index] = each.to(dtype)
    return found


def note_backward() -> None:
    _last_backward[0] = object()


def _cast_once(weight: Tensor, dtype: torch.dtype, copies: _Copies | None) -> Tensor:
    if copies is None or weight.layout != torch.strided or weight.is_nested:
        return weight.to(dtype)
    stream = weight.is_cuda and compat.raw_stream(weight.get_device())
    key = id(weight), dtype, stream, torch.is_grad_enabled()
    state = compat.version(weight), weight.data_ptr(), _last_backward[0]
    known = copies.get(key)
    if known is None or known[0] != state:
        known = copies[key] = state, weight.type(dtype), weight  # which keeps its id its own
    return known[1]


def _copies_of_region(like: Tensor, dtype: torch.dtype) -> _Copies | None:
    """None where no copy may be kept, as in a CUDA graph, whose replays would outlive it.

    PyTorch does not say when a region ends, but it then clears its own cache of casts. So it is
    made to cast an empty leaf, which that cache keeps alive, and that owns the copies.
    """
    if (
        not (compat.can_bypass_dispatcher([like]) and torch.is_autocast_cache_enabled())
        or torch.is_inference_mode_enabled()
        or (like.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return None
    copies: _Copies | None = _thread.copies() if hasattr(_thread, "copies") else None
    if copies is None:
        leaf: Any = _empty(like.device, torch.float32, 1).detach().requires_grad_()
        leaf.copies = copies = _Copies()
        _thread.copies, empty = weakref.ref(copies), _empty(like.device, dtype, 3)
        with torch.enable_grad():
            torch.addbmm(leaf, empty, empty)  # it launches nothing and saves no tensor
    return copies


@functools.cache
def _empty(device: torch.device, dtype: torch.dtype, dims: int) -> Tensor:
    return torch.empty([0] * dims, dtype=dtype, device=device)
