"""A shorter route for a call like the last of its shape, where an op has many tensors.

Reading a tensor's type, shape and strides from Python takes a microsecond or two. PyTorch's guards,
on which `torch.compile` relies, compare all of that in one native call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cudakern.ops.launch import ALIGNMENT, enqueue, prepare
from cudakern.selection import settings
from cudakern.selection.selector import prepared_calls

if TYPE_CHECKING:
    from cudakern.ops.operator import Operator

_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def repeat(
    operator: Operator, arguments: Sequence[Any], are_plain: Callable[[Sequence[Any]], bool]
) -> Tensor | None:
    """Launch a call whose first argument is a CUDA tensor; None if another is not plain."""
    given = arguments[: operator.tensor_count]
    tensors = [each for each in given if each is not None]
    key = (
        *(operator, settings.current(), torch._C._get_deterministic_algorithms()),
        *(operator.switches(), given[0].shape, *map(type, given), *arguments[len(given) :]),
    )
    if (known := prepared_calls.get(key)) and known[0].check(*tensors):
        addresses = [0 if each is None else each.data_ptr() for each in given]
        if _are_aligned(addresses):
            return enqueue(known[1], addresses + [0] * (operator.address_count - len(given)))

    if not are_plain(given):
        return None
    prepared, addresses = prepare(operator, arguments)
    if _Guards and prepared.final and _are_aligned(addresses):
        guards = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        prepared_calls.put(key, (guards, prepared))
    return enqueue(prepared, addresses)


def _are_aligned(addresses: Sequence[int]) -> bool:
    return math.gcd(ALIGNMENT, *addresses) == ALIGNMENT
