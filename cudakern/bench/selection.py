"""How near the selector comes to the best variant, and what a first call costs."""

import contextlib
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

from cudakern import native
from cudakern.bench import timing
from cudakern.bench.case import Case, Inputs
from cudakern.bench.speed import Row
from cudakern.dispatch.explain import explain, query_of_call
from cudakern.dispatch.launch import noting
from cudakern.selection import autotune, selector
from cudakern.selection.choice import Choice
from cudakern.selection.settings import current, force, tuning

_FINALISTS = 6


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """Select as if this user had never measured anything, and keep nothing."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUDAKERN_CACHE_DIR=folder),
    ):
        selector.forget()
        try:
            yield
        finally:
            selector.forget()


def sweep(case: Case, inputs: Inputs, margin: float) -> dict[Choice, float]:
    """Microseconds for every candidate whose estimate is within `margin` times the lowest."""
    query = case.ask(query_of_call, inputs)
    best = query.ranking[0].estimate
    choices = [choice for estimate, choice in query.ranking if estimate <= margin * best]
    plans = [selector.planned(query, current(), False, each, "").plan for each in choices]
    timer, order = autotune.make_timer(query, _addresses(case, inputs), plans), range(len(plans))
    launches = native.core.launches_per_trial(min(timer(order, 1)))
    rounds = [timer(order, launches), timer(order[::-1], launches)[::-1], timer(order, launches)]
    return dict(zip(choices, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def fastest(case: Case) -> Choice:
    """The fastest, timed as benchmarks are, of a sweep's best for each variant and cluster size.

    Autotuning's trials are too short to show what a tile's traffic costs at the card's power limit.
    """
    sets = timing.rotating_inputs(case)
    swept = sweep(case, sets[0], margin=2.5)
    kinds: dict[tuple[str, int], Choice] = {}
    for choice in sorted(swept, key=swept.__getitem__):
        sides = [value for name, value in choice.arguments if name.startswith("cluster")]
        kinds.setdefault((choice.variant, math.prod(sides)), choice)
    choices = list(kinds.values())[: 2 * _FINALISTS]
    times = timing.device_times([_forced(case, choice) for choice in choices], sets, len(choices))
    return choices[times.index(min(times))]


def selection_row(case: Case) -> Row:
    sets = timing.rotating_inputs(case)
    with empty_cache(), tuning("auto"):
        modelled, source = _chosen(case, sets[0])
        torch.cuda.synchronize()
        start = time.perf_counter()
        case.ours(*sets[0])
        torch.cuda.synchronize()
        first_call = time.perf_counter() - start
        measured, _ = _chosen(case, sets[0])

    # Both picks are timed against a fresh sweep's best in CUDA graphs, independently of autotuning.
    swept = sweep(case, sets[0], margin=4)
    finalists = sorted(swept, key=swept.__getitem__)[:_FINALISTS]
    choices = list(dict.fromkeys([measured, modelled, *finalists]))
    times = timing.device_times([_forced(case, choice) for choice in choices], sets, rounds=15)
    best = min(times)
    return {
        "case": case.label,
        "best_us": best,
        "auto_over_best": times[0] / best,
        "model_over_best": times[choices.index(modelled)] / best,
        "first_call_ms": 1e3 * first_call,
        "allowed_ms": max(100, 30 * times[0] / 1e3),
        "unseen": source == "model",
        "auto": str(measured),
        "model": str(modelled),
        "best": str(choices[times.index(best)]),
    }


def _addresses(case: Case, inputs: Inputs) -> Sequence[int]:
    """Empty, so that the stopwatch uses random inputs, unless offsets in them decide the work."""
    if not any(isinstance(x, torch.Tensor) and x.dtype == torch.int32 for x in inputs):
        return ()
    launches: list[list[int]] = []
    with tuning("off"), noting(lambda _, addresses, __: launches.append(addresses)):
        case.ask(lambda function, *args, **keywords: function(*args, **keywords), inputs)
    return launches[-1]


def _chosen(case: Case, inputs: Inputs) -> tuple[Choice, str]:
    explanation = case.ask(explain, inputs)
    return Choice.of(explanation.chosen, explanation.arguments), explanation.source


def _forced(case: Case, choice: Choice) -> timing.Contender:
    def run(*inputs: torch.Tensor) -> object:
        with force(str(choice)):
            return case.ours(*inputs)

    return run
