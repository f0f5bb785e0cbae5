"""Implements `inplace_safe`: the result is written to `z`, with less memory if memory runs out.

The op's in-place mode reads one operand again for each band, which on all but long proteins costs
more than a copy. So while memory lasts, the ordinary mode runs and its result is copied.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from cudakern.acceleration.folding.layouts import Parts
from cudakern.compat import can_bypass_dispatcher
from cudakern.dispatch.autograd import is_needed
from cudakern.ops.trimul.op import update
from cudakern.ops.trimul.operators import UPDATE

RETRY_INTERVAL = 500
"""Calls between attempts at an allocation that failed, which costs a flush of PyTorch's cache."""


@dataclass
class _FailedAllocation:
    nbytes: int
    """The size of the `z` for which memory ran out."""
    calls_left: int


failed_allocations: dict[torch.device, _FailedAllocation] = {}

_saves_memory = ContextVar("saves_memory", default=False)
is_saving_memory = _saves_memory.get


@contextlib.contextmanager
def saving_memory() -> Iterator[None]:
    """Within it, calls take the in-place mode as if memory had run out."""
    token = _saves_memory.set(True)
    try:
        yield
    finally:
        _saves_memory.reset(token)


def update_in_place(
    z: Tensor, mask: Tensor | None, parts: Parts, direction: str, add: bool, must_write: bool = True
) -> Tensor:
    """The update, plus `z` if `add`. It is written over `z` if `must_write`, or memory is short."""
    arguments = mask, parts.weights, direction, parts.eps, None, "output", bool(add)
    result: Tensor | None
    if is_needed(z, mask, *parts.weights):
        result = update(z.clone() if must_write else z, *arguments)  # backward reads the old z
    elif not can_bypass_dispatcher((z,)):
        result = update(z, *arguments)
    elif (result := _try_out_of_place(z, lambda: update(z, *arguments))) is None:
        return update(z, *arguments, inplace=True)
    return z.copy_(result) if must_write else result


def add_update(
    z: Tensor, mask: Tensor | None, parts: Parts, direction: str, keeps_z: bool, out: Tensor | None
) -> Tensor:
    """`z` plus the update, in an eager call that needs no gradient.

    It is written to `out` if that is given. If memory is short it is written over `z`, or with
    `keeps_z` over a copy.
    """
    options = direction, parts.eps, None, "output", True

    def ordinary() -> Tensor:
        if out is None:
            return update(z, mask, parts.weights, *options)
        return UPDATE.call_into(out, *UPDATE.autocast((z, mask, *parts.weights, *options, False)))

    if (result := _try_out_of_place(z, ordinary)) is not None:
        return result
    return update(z.clone() if keeps_z else z, mask, parts.weights, *options, inplace=True)


def _try_out_of_place(z: Tensor, ordinary: Callable[[], Tensor]) -> Tensor | None:
    """The ordinary mode's result; None if memory runs out, or lately did for a `z` no larger."""
    if is_saving_memory():
        return None
    failed = failed_allocations.get(z.device) if failed_allocations else None
    if failed and z.nbytes >= failed.nbytes:
        failed.calls_left -= 1
        if failed.calls_left <= 0:
            failed_allocations.pop(z.device, None)
        return None
    try:
        return ordinary()
    except torch.OutOfMemoryError:
        failed_allocations[z.device] = _FailedAllocation(z.nbytes, RETRY_INTERVAL)
        return None  # the traceback holds the failed call's memory until the handler is left
