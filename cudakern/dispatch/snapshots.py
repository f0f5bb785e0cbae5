"""Lets an optimiser step between the two passes of an op that read float32 weights under autocast.

PyTorch's ops allow that, since they save a cast. Ours save the weight itself. So a step that finds
such a node still waiting for its backward pass first gives it a copy. Other steps copy nothing.
"""

import contextlib
import functools
import weakref
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from cudakern import compat

_waiting: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()


def watch(node: Any, weights: dict[int, Tensor]) -> None:
    """`weights` are by their positions among the node's saved tensors."""
    _register_hook()
    _waiting[node] = weights


def note_backward(node: Any) -> None:
    if not compat.retains_graph():
        _waiting.pop(node, None)


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimiser: Optimizer, *_: object) -> None:
    if not _waiting:
        return
    stepped = {id(each) for group in optimiser.param_groups for each in group["params"]}
    copies: dict[object, Tensor] = {}

    def copy_of(weight: Tensor) -> Tensor:
        key = weight.data_ptr(), weight.shape, weight.stride(), weight.device
        if key not in copies:
            copies[key] = weight.detach().clone()
        return copies[key]

    for reference in _waiting.keyrefs():  # a list, which other threads do not change
        weights = {} if (node := reference()) is None else _waiting.get(node, {})
        for position in [i for i, x in weights.items() if id(compat.base_of(x)) in stepped]:
            del weights[position]
            with contextlib.suppress(RuntimeError):  # a checkpoint's hooks have it already
                compat.replace_saved_tensor(node, position, copy_of)
    copies.clear()  # the nodes keep `copy_of`
