"""A shorter route for a backward pass that is only launches: note them once, and then repeat them.

A layer's backward pass has three launches, and the Python that arrives at them takes longer than
most of them run. It depends only on what the key and the guards hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from cudakern.ops import launch
from cudakern.ops.launch import ALIGNMENT, Prepared, enqueue
from cudakern.ops.plain import are_plain
from cudakern.ops.repeat import guards_for, remember
from cudakern.selection.selector import prepared_calls

Results = tuple[Tensor | None, ...]


class _Tape(NamedTuple):
    """Tensors are numbered: None, those that were given, and then each launch's results."""

    guards: Any
    steps: tuple[tuple[Prepared, Callable[[list[int]], tuple[int, ...]]], ...]
    results: tuple[int, ...]


def replay(key: Hashable, given: Sequence[Tensor | None], run: Callable[[], Results]) -> Results:
    """`run()`, which reads no tensors but `given`."""
    tensors = [each for each in given if each is not None]
    key = key, *map(type, given)
    for guards, steps, results in prepared_calls.get(key, ()):
        if guards.check(*tensors):
            addresses = [0, *map(Tensor.data_ptr, tensors)]
            if math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
                return run()
            known = [None, *tensors]
            for prepared, arrange in steps:
                made = enqueue(prepared, list(arrange(addresses)))
                for each in made if prepared.by_products else (made,):
                    known.append(each)
                    addresses.append(0 if each is None else each.data_ptr())
            return tuple([known[number] for number in results])

    with launch.noting() as launches:
        found = run()
    if tape := _tape(tensors, launches, found):
        remember(key, tape)
    return found


def _tape(tensors: Sequence[Tensor], launches: Sequence[launch.Noted], found: Results) -> Any:
    """None if a tensor came from elsewhere, or cannot be told from another by its address."""
    if not launches or not are_plain(tensors):
        return None
    known: list[Tensor | None] = [None, *tensors]
    steps = []
    for prepared, addresses, made in launches:
        numbers = {0: 0} | {
            x.data_ptr(): i for i, x in enumerate(known) if x is not None and x.numel()
        }
        read = addresses[: -1 - len(prepared.by_products)]
        is_distinct = len(numbers) == 1 + sum(x is not None and x.numel() > 0 for x in known)
        if not (prepared.final and is_distinct and math.gcd(ALIGNMENT, *numbers) == ALIGNMENT):
            return None
        if not numbers.keys() >= set(read):
            return None
        places = [numbers[each] for each in read] + [0] * (len(addresses) - len(read))
        steps.append((prepared, itemgetter(*places)))
        known += made if prepared.by_products else (made,)
    numbers = {id(each): number for number, each in enumerate(known)} | {id(None): 0}
    if not all(id(each) in numbers for each in found) or not (guards := guards_for(tensors)):
        return None
    return _Tape(guards, tuple(steps), tuple(numbers[id(each)] for each in found))
