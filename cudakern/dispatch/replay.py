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


def record(
    name: Hashable,
    arguments: tuple[Any, ...],
    count: int,
    extra: list[Any] | None,
    run: Callable[[], Results],
) -> Results:
    """`run()`. If it can, this caches a plan for the call, whose parts are as in `run_cached`."""
    if not can_bypass_dispatcher(
        [x for x in (*arguments[:count], *(extra or ())) if x is not None]
    ):
        return run()
    native.build()
    signature = native.core.signature(ORDINARY_TYPES, name, arguments, count, extra)
    with _Recorder((*arguments[:count], *(extra or ()))) as recorder:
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
    is_pure: bool


class _Recorder(TorchFunctionMode):
    """It keeps no tensor alive, so a recorded run takes no more memory than another."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._inputs, self._places = launch.Inputs.of(tensors), WeakTensorKeyDictionary()
        self._slot_count, self._is_complete = native.core.FIRST_SLOT, True
        self._steps: list[_Step] = []
        self._launched: list[launch.Prepared] = []
        for each in tensors:
            self._add(each)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}
    ) -> Any:
        launches: list[Any] = []
        with launch.noting(lambda *each: launches.append(each)):
            found = func(*args, **kwargs)
        if self._is_complete and launches:
            self._is_complete = len(launches) == 1 and self._note_launch(args, *launches[0])
        elif self._is_complete:
            self._is_complete = self._note_invocation(func, args, kwargs, found)
        return found

    def plan(self, results: Results) -> native.core.CallPlan | None:
        if not (self._is_complete and self._launched and self._knows(results)):
            return None
        slots = [0 if each is None else self._places[each].slot for each in results]
        steps, needed = [], {0, *slots}
        for work, reads, makes, is_pure in reversed(self._steps):
            if not is_pure or makes & needed:
                steps.append(native.core.Step(work, [*(reads | makes) - needed]))
                needed |= reads
        return launch.call_plan(self._inputs, self._launched, steps[::-1], slots)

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
        """False if it takes tensors in a list or by name, or autograd or `torch.func` sees it."""
        given, outputs = _tensors(args), _tensors(found if isinstance(found, tuple) else [found])
        is_in_place = bool(given) and (
            found is None or (found is args[0] and func.__name__[-1] == "_")
        )
        if not (outputs or is_in_place):
            return not (isinstance(found, list) and _tensors(found))  # as a rule, a shape or a flag
        listed = [x for each in args if isinstance(each, (list, tuple)) for x in each]
        if (
            torch.is_grad_enabled()
            or _tensors([*listed, *kwargs.values()])
            or not (self._knows(given) and can_bypass_dispatcher(given + outputs))
        ):
            return False
        slots = [(i, self._places[x].slot) for i, x in enumerate(args) if isinstance(x, Tensor)]
        results = [self._add(each, given) for each in outputs if each not in self._places]
        constants = tuple(None if isinstance(each, Tensor) else each for each in args)
        work = native.core.Invocation(func, constants, dict(kwargs), slots, results)
        self._steps.append(_Step(work, {slot for _, slot in slots}, {*results}, not is_in_place))
        return not results or len(results) == (len(found) if isinstance(found, tuple) else 1)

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
        return all(each is None or each in self._places for each in tensors)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]
