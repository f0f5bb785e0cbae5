"""A known block is one call plan, so the Python that finds its fusions runs only at first.

In inference the plan makes the launches. With gradients each run of our ops is one autograd node.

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
from cudakern.dispatch.chain import BlockRecorder
from cudakern.dispatch.checkpoint import has_saved_tensor_hooks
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
    """`run()`, which reads `inputs` and `module`; or NotImplemented if no plan can stand for it.

    `names` are the children that it may use, or None for all. The module's class has `_pins`.
    """
    x = inputs[0]
    if (
        not may_run_plans()
        or not _is_on_gpu(x)
        or compat.has_global_hooks()
        or native.LOAD_ERROR
        or (is_grad_enabled() and has_saved_tensor_hooks())  # both passes must choose alike
        or (state := _reader().read(module, module._pins, names, inputs)) is None
    ):
        return NotImplemented
    modes = is_grad_enabled(), is_any_autocast_enabled() and torch.get_autocast_dtype("cuda")
    flags = x.dtype is torch.float32 and (compat.allows_tf32(), compat.allows_tf32_conv())
    name = state, modes, flags
    found = native.core.run_cached(PLANS, ORDINARY_TYPES, name, (), 0, inputs, None, None, False)
    if found is not NotImplemented:
        return found[0]
    # A call is recorded when it comes again, and if that fails, ever more rarely.
    key = hash(signature := native.core.signature(ORDINARY_TYPES, name, (), 0, inputs))
    _misses.put(key, misses := _misses.get(key, 0) + 1)
    if misses == 1 or misses.bit_count() > 1:
        return run()
    known = PLANS.get(signature)
    (found,) = BlockRecorder.record(name, inputs, lambda: (run(),))
    if PLANS.get(signature) is not known:  # a tuning result may void it, and it is then made anew
        _misses.put(key, 1)
    return found


def _is_on_gpu(x: Any) -> bool:
    return type(x) is Tensor and x.is_cuda


@functools.cache
def _reader() -> native.core.ModuleReader:
    native.build()
    functions = F.relu, F.gelu, F.silu
    return native.core.ModuleReader(
        _classes, functions, compat.MODULE_ATTRIBUTES, functools.partial
    )
