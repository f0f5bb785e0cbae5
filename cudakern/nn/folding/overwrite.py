"""What `inplace_safe` asks for, at the speed of an ordinary call while memory allows.

The op's in-place mode is slower, and so is a copy back. So the result goes to new memory, and `z`
moves there, unless another tensor could tell.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cudakern.ops.plain import are_plain
from cudakern.ops.trimul.op import update

PATIENCE = 500
"""Calls between attempts at an allocation that failed, which costs a flush of PyTorch's cache."""

_default_stream = functools.cache(torch.cuda.default_stream)
_use_count = getattr(torch._C, "_storage_Use_Count", None)  # PyTorch 2.7's CPU builds lack it


@dataclass
class _Shortage:
    nbytes: int
    """The size of the `z` for which memory ran out."""
    calls_left: int


shortages: dict[torch.device, _Shortage] = {}


def update_over(
    z: Tensor,
    mask: Tensor | None,
    weights: Sequence[Tensor | None],
    direction: str,
    eps: float,
    residual: bool,
    must_write: bool,
) -> Tensor:
    """The update, or `z` plus it, in z's dtype; also in `z` if that is free or `must_write`."""
    arguments = mask, weights, direction, eps, None, "output", residual
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (z, *weights)):
        result = update(z.clone() if must_write else z, *arguments)  # backward reads the old z
    elif not are_plain((z,)):
        result = update(z, *arguments)
    elif shortages and _is_short(z):
        return update(z, *arguments, inplace=True)
    else:
        try:
            result = update(z, *arguments)
        except torch.OutOfMemoryError:
            shortages[z.device] = _Shortage(z.nbytes, PATIENCE)
        else:
            if result.dtype == z.dtype and _move(z, result):
                return z
            return _deliver(z, result, must_write)
        # Only outside the handler does the traceback let go of the failed call's memory.
        return update(z, *arguments, inplace=True)
    return _deliver(z, result, must_write)


def _deliver(z: Tensor, result: Tensor, must_write: bool) -> Tensor:
    if must_write:
        return z.copy_(result)
    return result if result.dtype == z.dtype else result.to(z.dtype)


def _is_short(z: Tensor) -> bool:
    shortage = shortages.get(z.device)
    if shortage is None or z.nbytes < shortage.nbytes:
        return False
    shortage.calls_left -= 1
    if shortage.calls_left <= 0:
        shortages.pop(z.device, None)
    return True


def _move(z: Tensor, result: Tensor) -> bool:
    """Give `z` the memory of `result` and free its own, if only `z` refers to that."""
    storage = z.untyped_storage()
    if _use_count is None:  # a copy leaves the same values, whoever else refers to them
        if is_whole := storage.nbytes() == z.nbytes:
            z.copy_(result)
        return is_whole
    is_sole = _use_count(storage._cdata) == 2  # z and `storage`
    # Memory that PyTorch cannot resize belongs to another library.
    if not (is_sole and storage.resizable() and z.is_contiguous()):
        return False
    if z.is_cuda:
        ordinal = z.get_device()
        if torch._C._cuda_getCurrentRawStream(
            ordinal
        ):  # it may be recording z's address in a graph
            return False
        z.record_stream(_default_stream(ordinal))  # z may have been allocated on another
    elif storage.is_shared():  # with other processes
        return False
    z.set_(result)  # type: ignore[call-overload]
    return True
