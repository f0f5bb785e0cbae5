"""Records work, such as a backward pass, as one call plan: its launches, and PyTorch's ops between.

The Python that arrives at those launches takes longer than most of them run. So it runs once. What
it does may depend on its tensors' layouts and on global settings, but not on their values.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from cudakern import native
from cudakern.compat import ORDINARY_TYPES, can_bypass_dispatcher
from cudakern.dispatch import launch
from cudakern.selection.plan_cache import PLANS

Results = tuple[Tensor | None, ...]

_READERS = "item", "__bool__", "__float__", "__int__", "__index__"


def record(
    name: Hashable,
    arguments: tuple[Any, ...],
    count: int,
    extra: list[Any] | None,
    run: Callable[[], Results],
    callers: Mapping[Any, Callable[..., Any]] | None = None,
) -> Results:
    """`run()`. If it can, this caches a plan for the call, whose parts are as in `run_cached`.

    Given a function for each registered op, the plan calls those and makes no launch itself. Then
    autograd and autocast act on each of its steps.
    """
    if not can_bypass_dispatcher(
        [x for x in (*arguments[:count], *(extra or ())) if x is not None]
    ):
        return run()
    native.build()
    signature = native.core.signature(ORDINARY_TYPES, name, arguments, count, extra)
    with _Recorder((*arguments[:count], *(extra or ())), callers) as recorder:
        results = run()
    if plan := recorder.plan(results):
        PLANS.add(signature, plan)
    return results


class _Place(NamedTuple):
    slot: int
    base_slot: int
    """That of the tensor of which it is a view, or its own. A launch needs no view made."""
    base_address: int


class _Step(NamedTuple):
    work: native.core.Launch | native.core.Invocation
    reads: set[int]
    makes: set[int]
    is_view: bool


class _Recorder(TorchFunctionMode):
    """It keeps no tensor alive, so a recorded run takes no more memory than another."""

    def __init__(
        self, tensors: Sequence[Tensor | None], callers: Mapping[Any, Callable[..., Any]] | None
    ) -> None:
        self._callers = callers
        self._inputs, self._places = launch.Inputs.of(tensors), WeakTensorKeyDictionary()
        self._slot_count, self._is_complete = native.core.FIRST_SLOT, True
        self._ordinal = _tensors(tensors)[0].device.index
        self._steps: list[_Step] = []
        self._launched: list[launch.Prepared] = []
        for each in tensors:
            self._add(each)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}
    ) -> Any:
        launches: list[Any] = []
        if self._callers is None:
            with launch.noting(lambda *each: launches.append(each)):
                found = func(*args, **kwargs)
        else:
            func = self._callers[func] if getattr(func, "namespace", None) == "cudakern" else func
            found = func(*args, **kwargs)
        if self._is_complete and launches:
            self._is_complete = len(launches) == 1 and self._note_launch(args, *launches[0])
        elif self._is_complete:
            self._is_complete = self._note_invocation(func, args, kwargs, found)
        return found

    def plan(self, results: Results) -> native.core.CallPlan | None:
        if not (self._is_complete and self._knows(results)):
            return None
        slots = [0 if each is None else self._places[each].slot for each in results]
        steps, needed = [], {0, *slots}
        for work, reads, makes, is_view in reversed(self._steps):
            if not is_view or makes & needed:
                steps.append(native.core.Step(work, [*(reads | makes) - needed]))
                needed |= reads
        return launch.call_plan(self._inputs, self._ordinal, self._launched, steps[::-1], slots)

    def _note_launch(
        self, args: Sequence[Any], prepared: launch.Prepared, addresses: list[int], outputs: Results
    ) -> bool:
        """False if two of its tensors have one address by chance, or one came from elsewhere."""
        results, tensors = [*map(self._add, outputs)], _tensors((*args, *outputs))
        if not (prepared.final and self._knows(tensors)):
            return False
        known = {0: (0, 0)}
        for tensor in filter(Tensor.numel, tensors):
            _, slot, base = self._places[tensor]
            source = slot, tensor.data_ptr() - base
            if known.setdefault(tensor.data_ptr(), source) != source:
                return False
        if not known.keys() >= set(addresses):
            return False
        sources = [known[each] for each in addresses]
        work = launch.native_launch(prepared, sources, results)
        self._steps.append(_Step(work, {slot for slot, _ in sources}, {*results}, False))
        self._launched.append(prepared)
        return True

    def _note_invocation(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], found: Any
    ) -> bool:
        """False if it reads values or takes tensors in a list, or if autograd would miss it."""
        values = *args, *kwargs.values()
        given, outputs = _tensors(values), _tensors(found if isinstance(found, tuple) else [found])
        if not (outputs or (given and found is None)):  # as a rule, it gives a shape or a flag
            return func.__name__ not in _READERS and not isinstance(found, list)
        if (
            (torch.is_grad_enabled() and self._callers is None)
            or _tensors([x for each in values if isinstance(each, (list, tuple)) for x in each])
            or not (self._knows(given) and can_bypass_dispatcher(given + outputs))
        ):
            return False
        new = [each for each in outputs if each not in self._places]
        if new and len(new) < len(outputs):
            return False
        results = [
            self._add(x, given) for x in (found if isinstance(found, tuple) and new else new)
        ]
        is_view = bool(new) and all(self._places[x].base_slot not in results for x in new)
        slots: Any = [
            [(key, self._places[x].slot) for key, x in pairs if isinstance(x, Tensor)]
            for pairs in (enumerate(args), kwargs.items())
        ]
        constants = [None if isinstance(each, Tensor) else each for each in values]
        keywords = dict(zip(kwargs, constants[len(args) :], strict=True))
        work = native.core.Invocation(
            func, tuple(constants[: len(args)]), keywords, slots[0], slots[1], results
        )
        self._steps.append(_Step(work, {self._places[x].slot for x in given}, {*results}, is_view))
        return True

    def _add(self, tensor: Tensor | None, bases: Sequence[Tensor] = ()) -> int:
        """Gives it the next slot. It may be a view of one of `bases`."""
        slot, self._slot_count = self._slot_count, self._slot_count + 1
        if tensor is None:
            return 0
        memory = tensor.untyped_storage().data_ptr()
        viewed = (self._places[x] for x in bases if x.untyped_storage().data_ptr() == memory)
        base = next(viewed, _Place(slot, slot, tensor.data_ptr()))
        self._places.setdefault(tensor, base._replace(slot=slot))
        return slot

    def _knows(self, tensors: Sequence[Tensor | None]) -> bool:
        return all(x is None or (isinstance(x, Tensor) and x in self._places) for x in tensors)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]
