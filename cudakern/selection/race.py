"""Measures candidates against each other, within a budget of time."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from cudakern import native
from cudakern.selection.choice import Choice
from cudakern.selection.query import Candidate, Query

Planner = Callable[[Choice], "native.core.Plan"]
Lap = Callable[[list[Choice], int], list[float]]
"""Times each choice over a number of launches, and gives microseconds a launch."""


class Effort(NamedTuple):
    entrants: int
    per_variant: int
    margin: float
    """A candidate that the model puts this many times over its favourite is not measured."""
    rounds: int
    seconds: float
    calls: int
    """The budget is `seconds`, or the time of this many calls if that is longer."""


EFFORTS = {
    "auto": Effort(entrants=24, per_variant=5, margin=1.6, rounds=7, seconds=0.045, calls=22),
    "full": Effort(entrants=200, per_variant=40, margin=2.5, rounds=11, seconds=0.6, calls=300),
}
_LAP_MICROSECONDS = 200  # long enough to drown the events' own cost
_MOST_LAUNCHES = 12


def entrants(ranking: Sequence[Candidate], effort: Effort) -> list[Choice]:
    """The best-ranked candidates, spread over several variants, that the budget can time twice."""
    best = ranking[0].estimate
    affordable = int(max(effort.seconds * 1e6 / best, effort.calls) / 2.5)
    taken: Counter[str] = Counter()
    field = []
    for estimate, choice in ranking:
        taken[choice.variant] += 1
        if taken[choice.variant] <= effort.per_variant and estimate <= best * effort.margin:
            field.append(choice)
    return field[: min(effort.entrants, affordable)]


def race(query: Query, addresses: Sequence[int], effort: Effort, plan: Planner) -> Choice:
    """The fastest entrant on these inputs. May raise `torch.OutOfMemoryError`."""
    field = entrants(query.ranking, effort)
    if len(field) == 1:
        return field[0]
    return knockout(field, stopwatch(query, addresses, {c: plan(c) for c in field}), effort)


def stopwatch(
    query: Query, addresses: Sequence[int], plans: Mapping[Choice, native.core.Plan]
) -> Lap:
    """Set up scratch memory in which any of `plans` can be timed.

    With no `addresses`, the inputs are made up.
    """
    ordinal, handle = query.device.ordinal, query.device.handle
    watch = native.core.Stopwatch(query.problem, handle, list(plans.values()), not addresses)
    scratch = torch.empty(watch.scratch_bytes, dtype=torch.uint8, device=f"cuda:{ordinal}")
    watch.load(addresses, scratch.data_ptr(), torch.cuda.current_stream(ordinal).cuda_stream)

    def lap(choices: list[Choice], launches: int, _kept_alive: object = scratch) -> list[float]:
        return watch.time([plans[choice] for choice in choices], launches)

    return lap


def launches_per_lap(call_microseconds: float) -> int:
    return max(1, min(round(_LAP_MICROSECONDS / call_microseconds), _MOST_LAUNCHES))


def knockout(field: list[Choice], lap: Lap, effort: Effort) -> Choice:
    """Time the field in rounds, taking turns, and drop the laggards after each."""
    start = time.perf_counter()
    call = min(lap(field, 1))  # also loads each kernel, so these times decide nothing
    deadline = start + max(effort.seconds, effort.calls * call * 1e-6)
    launches = launches_per_lap(call)

    laps: dict[Choice, list[float]] = {choice: [] for choice in field}
    for done in range(1, effort.rounds + 1):
        # Clocks drift as the card warms, so every other round runs backwards.
        order = field if done % 2 else field[::-1]
        for choice, microseconds in zip(order, lap(order, launches), strict=True):
            laps[choice].append(microseconds)
        typical = {choice: statistics.median(laps[choice]) for choice in field}
        cut = min(typical.values()) * (1.03 + 0.12 / done)
        field = sorted((each for each in field if typical[each] <= cut), key=typical.__getitem__)
        next_round = sum(typical[choice] for choice in field) * launches * 1e-6
        if len(field) == 1 or time.perf_counter() + next_round > deadline:
            break
    return field[0]
