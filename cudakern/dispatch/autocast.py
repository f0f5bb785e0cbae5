"""Autocast's casts. A graph holds one copy of a weight, however many calls used it.

Each call fills that copy anew: nothing tells of a change through `.data` or by a fused optimiser.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from cudakern import compat
from cudakern.selection.cache import Bounded

_copies: Bounded[TensorWeakRef] = Bounded()  # a live copy's graph holds its weight, and so its id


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
    if not _is_shared(argument):
        return argument.to(dtype)
    stream = argument.is_cuda and compat.raw_stream(argument.get_device())
    key = id(argument), compat.version(argument), argument.shape, argument.device, dtype, stream
    copy = known() if (known := _copies.get(key)) else None
    if copy is None:
        _copies.put(key, TensorWeakRef(copy := argument.to(dtype)))
    else:
        copy.data.copy_(argument.data)  # unseen by autograd, whose earlier calls have saved it
    return copy


def _is_shared(tensor: Tensor) -> bool:
    """Never with a CUDA graph, whose replays outlive the copy."""
    return (
        tensor.requires_grad
        and torch.is_grad_enabled()
        and compat.can_bypass_dispatcher([tensor])
        and tensor.is_leaf
        and torch.is_autocast_cache_enabled()
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )
