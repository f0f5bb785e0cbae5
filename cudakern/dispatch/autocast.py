"""Autocast's casts. As in PyTorch, a trained weight is cast once in an autocast region.

It is cast again after a change that can be seen, and after a backward pass: a fused optimiser's
step leaves no trace on a tensor.
"""

import threading
import weakref
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from cudakern import compat


class _Copy(NamedTuple):
    weight: Tensor
    """Held so that its id stays its own."""
    state: tuple[object, ...]
    tensor: Tensor


class _Copies(dict[tuple[object, ...], _Copy]):
    """Unlike a plain dictionary, it can be held weakly."""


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


def cast(argument: Any, dtype: torch.dtype) -> Any:
    if not is_castable(argument) or argument.dtype == dtype:
        return argument
    if not _is_cached(argument):
        return argument.to(dtype)
    copies = _copies_of_region(argument, dtype)
    stream = argument.is_cuda and compat.raw_stream(argument.get_device())
    key = id(argument), dtype, stream, torch.is_grad_enabled()
    state = compat.version(argument), argument.data_ptr(), _last_backward[0]
    copy = copies.get(key)
    if copy is None or copy.state != state:
        copy = copies[key] = _Copy(argument, state, argument.to(dtype))
    return copy.tensor


def note_backward() -> None:
    _last_backward[0] = object()


def _is_cached(tensor: Tensor) -> bool:
    """Never in a CUDA graph, whose replays outlive the copy."""
    return (
        tensor.requires_grad
        and compat.can_bypass_dispatcher([tensor])
        and tensor.is_leaf
        and torch.is_autocast_cache_enabled()
        and not torch.is_inference_mode_enabled()
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _copies_of_region(like: Tensor, dtype: torch.dtype) -> _Copies:
    """PyTorch does not say when a region ends, but it then clears its own cache of casts.

    So it is made to cast an empty leaf, which that cache keeps alive, and the leaf owns the copies.
    """
    copies: _Copies | None = _thread.copies() if hasattr(_thread, "copies") else None
    if copies is None:
        leaf: Any = like.new_empty(0, dtype=torch.float32, requires_grad=True)
        leaf.copies = copies = _Copies()
        _thread.copies = weakref.ref(copies)
        empty = like.new_empty(0, 0, 0, dtype=dtype)
        with torch.enable_grad():
            torch.addbmm(leaf, empty, empty)  # it launches nothing and saves no tensor
    return copies
