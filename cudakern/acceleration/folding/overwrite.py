"""Implements `inplace_safe`: the result is written to `z`, with less memory if memory runs out.

The op's in-place mode reads one operand again for each band, which on all but long proteins costs
more than a copy. So while memory lasts, the ordinary mode runs and its result is copied.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration.folding.layouts import Parts
from cudakern.compat import can_bypass_dispatcher
from cudakern.dispatch.autograd import is_needed
from cudakern.ops.trimul.op import update

RETRY_INTERVAL = 500
"""Calls between attempts at an allocation that failed, which costs a flush of PyTorch's cache."""


@dataclass
class _FailedAllocation:
    nbytes: int
    """The size of the `z` for which memory ran out."""
    calls_left: int


failed_allocations: dict[torch.device, _FailedAllocation] = {}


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
    elif (result := _try_out_of_place(z, arguments)) is None:
        return update(z, *arguments, inplace=True)
    return z.copy_(result) if must_write else result


def _try_out_of_place(z: Tensor, arguments: Sequence[Any]) -> Tensor | None:
    """The ordinary mode's result; None if memory runs out, or lately did for a `z` no larger."""
    failed = failed_allocations.get(z.device) if failed_allocations else None
    if failed and z.nbytes >= failed.nbytes:
        failed.calls_left -= 1
        if failed.calls_left <= 0:
            failed_allocations.pop(z.device, None)
        return None
    try:
        return update(z, *arguments)
    except torch.OutOfMemoryError:
        failed_allocations[z.device] = _FailedAllocation(z.nbytes, RETRY_INTERVAL)
        return None  # the traceback holds the failed call's memory until the handler is left
