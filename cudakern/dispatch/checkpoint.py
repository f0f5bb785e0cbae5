"""Keeps a layer's choice of ops the same in both passes of an activation checkpoint.

The second pass must save the tensors that the first did. A fused op saves other ones than its
parts, and what decides between them, such as a hook, may be gone by then.
"""

import weakref
from collections import deque
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from cudakern import compat

_Value = TypeVar("_Value")

_changes: dict[int, deque[tuple[int, Any]]] = {}
"""By an owner's id: each new value, with the number of the first autograd node made under it."""


def as_in_first_pass(owner: object, value: _Value, usual: _Value) -> _Value:
    """`value`; but in a checkpoint's second pass, what it was for this owner in the first."""
    if is_dynamo_compiling() or (value == usual and id(owner) not in _changes):
        return value
    changes = _changes.get(id(owner))
    if (node := compat.running_node_number()) is not None and has_saved_tensor_hooks():
        return next((each for first, each in reversed(changes or ()) if first <= node), usual)
    if changes is None:
        changes = _changes[id(owner)] = deque(maxlen=256)
        weakref.finalize(owner, _changes.pop, id(owner), None)
    if not changes or changes[-1][1] != value:
        # A reentrant checkpoint makes its node, and then runs without gradients.
        changes.append((compat.next_node_number() - (not torch.is_grad_enabled()), value))
    return value


def has_saved_tensor_hooks() -> bool:
    """As in either pass of a checkpoint that is not reentrant."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
