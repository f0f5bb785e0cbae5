"""In inference, a converted layer or a known block is one call plan, however many launches it has.

The plan's key holds the class and the settings of each module in it, which one native call reads.
So any change makes another plan, and a hook or a module of an unknown class makes none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from cudakern import compat, native
from cudakern.compat import ORDINARY_TYPES, is_any_autocast_enabled, may_run_plans
from cudakern.dispatch import replay
from cudakern.selection.cache import Bounded
from cudakern.selection.plan_cache import PLANS

Pin = tuple[object, str, object]
"""An attribute that must keep its value: its owner, its name and that value."""

_CALL = torch.nn.Module.__call__
_classes: dict[type, tuple[Pin, ...]] = {}
_misses: Bounded[int] = Bounded()


def allow(kind: type[torch.nn.Module], pins: Iterable[Pin] = ()) -> None:
    """For a class whose `forward` reads its attributes, and calls only children and PyTorch."""
    _classes[kind] = (kind, "forward", kind.forward), (kind, "__call__", _CALL), *pins


def planned(
    module: Any, names: frozenset[str] | None, inputs: list[Any], run: Callable[[], Any]
) -> Any:
    """`run()`, which reads `inputs` and `module`; or NotImplemented if no plan could stand for it.

    `names` are the children that it may use, or None for all. The module's class has `_pins`.
    """
    x = inputs[0]
    if (
        not may_run_plans()
        or is_grad_enabled()
        or type(x) is not Tensor
        or not x.is_cuda
        or is_any_autocast_enabled()  # a plan would cast each weight on each call
        or compat.has_global_hooks()
        or native.LOAD_ERROR
        or (state := _reader().read(module, module._pins, names, inputs)) is None
    ):
        return NotImplemented
    name = state, x.dtype is torch.float32 and (compat.allows_tf32(), compat.allows_tf32_conv())
    found = native.core.run_cached(PLANS, ORDINARY_TYPES, name, (), 0, inputs, None, None, False)
    if found is not NotImplemented:
        return found[0]
    # A call is recorded when it comes again, and if that fails, ever more rarely.
    key = hash(signature := native.core.signature(ORDINARY_TYPES, name, (), 0, inputs))
    _misses.put(key, misses := _misses.get(key, 0) + 1)
    if misses == 1 or misses.bit_count() > 1:
        return run()
    known = PLANS.get(signature)
    (found,) = replay.record(name, (), 0, inputs, lambda: (run(),))
    if PLANS.get(signature) is not known:  # a tuning result may void it, and it is then made anew
        _misses.put(key, 1)
    return found


@functools.cache
def _reader() -> native.core.ModuleReader:
    native.build()
    functions = F.relu, F.gelu, F.silu
    return native.core.ModuleReader(
        _classes, functions, compat.MODULE_ATTRIBUTES, functools.partial
    )
