"""Device time and loop time, with the contenders taking turns."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudakern.bench.case import Case, Inputs

Contender = Callable[..., object]

FEW_ROUNDS = 9
"""For families with many rows."""

_MOST_SETS = 512
_REPLAY_MICROSECONDS = 1500
_MOST_LOOP_CALLS = 200
_LAP_MICROSECONDS = 20_000
_RACE_MICROSECONDS = 500_000
_FEWEST_ROUNDS = 6
_HOST_CALLS = 20  # few enough that the queue of launches never fills


def rotating_inputs(case: Case) -> list[Inputs]:
    """Sets of random inputs that total three times the L2, so that none is still there."""
    first = case.make_inputs("cuda")
    size = sum(each.nbytes for each in first if isinstance(each, torch.Tensor))
    size = min(size, case.moved_bytes)  # some inputs may be the peer's alone
    l2_bytes = torch.cuda.get_device_properties(first[0].device).L2_cache_size
    count = min(math.ceil(3 * l2_bytes / max(size, 1)), _MOST_SETS)
    return [first, *(case.make_inputs("cuda") for _ in range(count - 1))]


def device_times(
    contenders: Sequence[Contender], sets: Sequence[Inputs], rounds: int = 21
) -> list[float]:
    """Each contender's median microseconds a call, over replays of a CUDA graph."""
    stream = _race_stream(torch.cuda.current_device())
    pool = torch.cuda.graph_pool_handle()  # the graphs run one at a time, and keep no result
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for contender in contenders:  # tuning and the peer's set-up happen outside the graph
            contender(*sets[0])
        trial = _capture(contenders[0], sets, pool)
        trial.replay()
        start, stop = _replay(trial)
        stop.synchronize()
        repeats = math.ceil(_REPLAY_MICROSECONDS / (1e3 * start.elapsed_time(stop)))
        calls = [*sets] * min(repeats, max(1, 256 // len(sets)))
        graphs = [_capture(contender, calls, pool) for contender in contenders]
        for graph in graphs * 3:
            graph.replay()
        laps = [(index, _replay(graphs[index])) for index in _turns(len(graphs), rounds)]
        stream.synchronize()
    return [
        statistics.median(a.elapsed_time(b) for who, (a, b) in laps if who == index)
        * 1e3
        / len(calls)
        for index in range(len(graphs))
    ]


def loop_times(
    contenders: Sequence[Contender], inputs: Inputs, rounds: int = 21, fewest_calls: int = 8
) -> list[float]:
    """Each contender's median microseconds a call in an eager loop, so host time counts.

    Slow contenders make fewer calls a lap, and fewer rounds.
    """
    for contender in contenders:
        contender(*inputs)
    trials = [_loop(contender, inputs, 2)[1] for contender in contenders]
    calls = [
        min(max(round(_LAP_MICROSECONDS / trial), fewest_calls), _MOST_LOOP_CALLS)
        for trial in trials
    ]
    one_round = sum(count * trial for count, trial in zip(calls, trials, strict=True))
    rounds = min(rounds, max(int(_RACE_MICROSECONDS / one_round), _FEWEST_ROUNDS))
    laps: list[list[float]] = [[] for _ in contenders]
    for index in _turns(len(contenders), rounds):
        laps[index].append(_loop(contenders[index], inputs, calls[index])[1])
    return [statistics.median(lap) for lap in laps]


def host_time(contender: Contender, inputs: Inputs, rounds: int = 7) -> float:
    """The median microseconds for which a call keeps the host, whatever the GPU then takes."""
    contender(*inputs)
    return statistics.median(_loop(contender, inputs, _HOST_CALLS)[0] for _ in range(rounds))


def _loop(contender: Contender, inputs: Inputs, calls: int) -> tuple[float, float]:
    """Microseconds a call until the last one returns, and until the GPU has finished it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        contender(*inputs)
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return (returned - start) * 1e6 / calls, (time.perf_counter() - start) * 1e6 / calls


def _turns(count: int, rounds: int) -> list[int]:
    """Each round starts with another contender, since the one before leaves the card hot."""
    return [(start + index) % count for start in range(rounds) for index in range(count)]


@functools.cache
def _race_stream(ordinal: int) -> torch.cuda.Stream:
    """One for all races, since libraries keep a workspace for each stream that they meet."""
    return torch.cuda.Stream(ordinal)


def _capture(contender: Contender, calls: Sequence[Inputs], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        for inputs in calls:
            contender(*inputs)
    finally:
        graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    stop.record()
    return start, stop
