"""Records work, such as a backward pass, as one call plan: its launches, and PyTorch's ops between.

The Python that arrives at those launches takes longer than most of them run. So it runs once. What
it does may depend on its tensors' layouts and on global settings, but not on their values.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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


class Replay:
    """Calls a function by a plan. One that cannot be recorded is tried ever more rarely."""

    def __init__(self) -> None:
        self._misses = 0

    def __call__(
        self, option: Any, tensors: list[Any], run: Callable[[Any, list[Any]], Results]
    ) -> Results:
        """`run(option, tensors)`. A plan empties `tensors`, so each is freed after its last use."""
        name = self, option
        found = native.core.run_cached(
            PLANS, ORDINARY_TYPES, name, (), 0, tensors, None, None, False
        )
        if found is not NotImplemented:
            self._misses = 0
            return found  # type: ignore[no-any-return]
        self._misses += 1
        if self._misses.bit_count() > 1:
            return run(option, tensors)
        return Recorder.record(name, tensors, lambda: run(option, tensors))


class _Place(NamedTuple):
    slot: int
    base_address: int
    """That of the tensor of which it is a view, or its own."""


class Step(NamedTuple):
    work: Any
    """A `Launch` or an `Invocation`; or what a subclass's `native_steps` turns into those."""
    reads: set[int]
    makes: set[int]
    is_view: bool


class Recorder(TorchFunctionMode):
    """It keeps no tensor alive, so a recorded run takes no more memory than another."""

    follows_autograd = False
    """Whether its plans run in the grad mode in which they were recorded."""

    @classmethod
    def record(
        cls, name: Hashable, tensors: list[Any], run: Callable[[], Results], *options: Any
    ) -> Results:
        """`run()`. If it can, this caches a plan, which `run_cached` finds by the others."""
        if not can_bypass_dispatcher([each for each in tensors if each is not None]):
            return run()
        native.build()
        signature = native.core.signature(ORDINARY_TYPES, name, options, 0, tensors)
        with cls(tensors) as recorder:
            results = run()
        if recorder.require(recorder.knows(results)):
            PLANS.add(signature, recorder._plan(results))
        return results

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._inputs, self._places = launch.Inputs.of(tensors), WeakTensorKeyDictionary()
        self._base_slots, self._is_complete = [*range(native.core.FIRST_SLOT)], True
        self._ordinal = _tensors(tensors)[0].device.index
        self.steps: list[Step] = []
        self._launched: list[launch.Prepared] = []
        for each in tensors:
            self.add(each)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}
    ) -> Any:
        launches: list[Any] = []
        with launch.noting(lambda *each: launches.append(each)):
            found = func(*args, **kwargs)
        if not launches:
            self.note_invocation(func, args, kwargs, found)
        elif self.require(len(launches) == 1):
            self.require(self._note_launch(args, *launches[0]))
        return found

    def require(self, condition: bool) -> bool:
        """Unless it holds, there will be no plan. Gives whether there may still be one."""
        self._is_complete &= condition
        return self._is_complete

    def native_steps(self) -> Iterable[Step]:
        return self.steps

    def _plan(self, results: Results) -> native.core.CallPlan:
        slots = [*map(self.slot_of, results)]
        steps, needed = [], {0, *slots}
        for work, reads, makes, is_view in reversed([*self.native_steps()]):
            if not is_view or makes & needed:
                steps.append(native.core.Step(work, [*(reads | makes) - needed]))
                needed |= reads
        return launch.call_plan(self._inputs, self._ordinal, self._launched, steps[::-1], slots)

    def _note_launch(
        self, args: Sequence[Any], prepared: launch.Prepared, addresses: list[int], outputs: Results
    ) -> bool:
        """False if two of its tensors have one address by chance, or one came from elsewhere."""
        results, tensors = [*map(self.add, outputs)], _tensors((*args, *outputs))
        if not (prepared.final and self.knows(tensors)):
            return False
        known = {0: (0, 0)}
        for tensor in filter(Tensor.numel, tensors):
            slot, base = self._places[tensor]
            source = self._base_slots[slot], tensor.data_ptr() - base
            if known.setdefault(tensor.data_ptr(), source) != source:
                return False
        if not known.keys() >= set(addresses):
            return False
        sources = [known[each] for each in addresses]
        work = launch.native_launch(prepared, sources, results)
        self.steps.append(Step(work, {slot for slot, _ in sources}, {*results}, False))
        self._launched.append(prepared)
        return True

    def note_invocation(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], found: Any
    ) -> None:
        """No plan reads values, takes tensors in a list, or has a step that autograd would miss."""
        values = *args, *kwargs.values()
        given, outputs = _tensors(values), _tensors(found if isinstance(found, tuple) else [found])
        if not (outputs or (given and found is None)):  # as a rule, it gives a shape or a flag
            self.require(func.__name__ not in _READERS and not isinstance(found, list))
            return
        new = [each for each in outputs if each not in self._places]
        if not self.require(
            (self.follows_autograd or not torch.is_grad_enabled())
            and not _tensors(
                [x for each in values if isinstance(each, (list, tuple)) for x in each]
            )
            and self.knows(given)
            and can_bypass_dispatcher(given + outputs)
            and len(new) in (0, len(outputs))
        ):
            return
        results = [self.add(x, given) for x in (found if isinstance(found, tuple) and new else new)]
        is_view = bool(new) and self.bases_of(results).isdisjoint(results)
        slots: Any = [
            [(key, self.slot_of(x)) for key, x in pairs if isinstance(x, Tensor)]
            for pairs in (enumerate(args), kwargs.items())
        ]
        constants = [None if isinstance(each, Tensor) else each for each in values]
        keywords = dict(zip(kwargs, constants[len(args) :], strict=True))
        work = native.core.Invocation(
            func, tuple(constants[: len(args)]), keywords, slots[0], slots[1], results
        )
        self.steps.append(Step(work, {*map(self.slot_of, given)}, {*results}, is_view))

    def add(self, tensor: Tensor | None, bases: Sequence[Tensor] = ()) -> int:
        """Gives it the next slot. It may be a view of one of `bases`."""
        self._base_slots.append(slot := len(self._base_slots))
        if tensor is None:
            return 0
        memory = tensor.untyped_storage().data_ptr()
        viewed = (self._places[x] for x in bases if x.untyped_storage().data_ptr() == memory)
        base = next(viewed, _Place(slot, tensor.data_ptr()))
        self._base_slots[slot] = self._base_slots[base.slot]
        self._places.setdefault(tensor, base._replace(slot=slot))
        return slot

    def slot_of(self, tensor: Tensor | None) -> int:
        return 0 if tensor is None else int(self._places[tensor].slot)

    def bases_of(self, slots: Iterable[int]) -> set[int]:
        """The slots that own their memory. A launch reads those, and so needs no view made."""
        return {self._base_slots[each] for each in slots if each}

    def knows(self, tensors: Sequence[Tensor | None]) -> bool:
        return all(x is None or (isinstance(x, Tensor) and x in self._places) for x in tensors)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]
