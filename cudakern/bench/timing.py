"""Measures device time and eager-loop time, alternating between the contenders."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudakern.bench.case import Case, Inputs

Contender = Callable[..., object]
"""One of the implementations that are timed against each other."""

FEW_ROUNDS = 9
"""The number of rounds for families with many rows, to keep their suites short."""

_MAX_SETS = 512
_REPLAY_MICROSECONDS = 1500
_MAX_LOOP_CALLS = 200
_TRIAL_MICROSECONDS = 20_000
_TOTAL_MICROSECONDS = 500_000
_MIN_ROUNDS = 6
_PROGRAM_MICROSECONDS = 7_000_000  # the most time for all the rounds of a whole program
_PROGRAM_STANDARD_ERROR = 0.01
_HOST_CALLS = 20  # few enough that the queue of launches never fills


def rotating_inputs(case: Case) -> list[Inputs]:
    """Sets of random inputs that total three times the L2, so that no call finds its set cached."""
    first = case.make_inputs("cuda")
    size = sum(each.nbytes for each in first if isinstance(each, torch.Tensor))
    size = min(size, case.moved_bytes)  # some inputs may be the peer's alone
    l2_bytes = torch.cuda.get_device_properties(first[0].device).L2_cache_size
    count = min(math.ceil(3 * l2_bytes / max(size, 1)), _MAX_SETS)
    return [first, *(case.make_inputs("cuda") for _ in range(count - 1))]


def device_times(
    contenders: Sequence[Contender], sets: Sequence[Inputs], rounds: int = 21
) -> list[float]:
    """Each contender's median microseconds a call, over replays of a CUDA graph."""
    stream = _timing_stream(torch.cuda.current_device())
    pool = torch.cuda.graph_pool_handle()  # the graphs run one at a time, and keep no result
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for contender in contenders:  # tuning and the peer's set-up happen outside the graph
            contender(*sets[0])
        probe = _capture(contenders[0], sets, pool)
        probe.replay()
        start, stop = _replay(probe)
        stop.synchronize()
        repeats = math.ceil(_REPLAY_MICROSECONDS / (1e3 * start.elapsed_time(stop)))
        calls = [*sets] * min(repeats, max(1, 256 // len(sets)))
        graphs = [_capture(contender, calls, pool) for contender in contenders]
        for graph in graphs * 3:
            graph.replay()
        trials = [(index, _replay(graphs[index])) for index in rotating_order(len(graphs), rounds)]
        stream.synchronize()
    return [
        statistics.median(a.elapsed_time(b) for who, (a, b) in trials if who == index)
        * 1e3
        / len(calls)
        for index in range(len(graphs))
    ]


def loop_times(
    contenders: Sequence[Contender], inputs: Inputs, rounds: int = 21, min_calls: int = 8
) -> list[float]:
    """Each contender's median microseconds a call in an eager loop, so host time counts.

    Slow contenders make fewer calls in each trial, and fewer rounds.
    """
    for contender in contenders:
        contender(*inputs)
    estimates = [loop(contender, inputs, 2)[1] for contender in contenders]
    calls = [
        min(max(round(_TRIAL_MICROSECONDS / each), min_calls), _MAX_LOOP_CALLS)
        for each in estimates
    ]
    one_round = sum(count * each for count, each in zip(calls, estimates, strict=True))
    rounds = min(rounds, max(int(_TOTAL_MICROSECONDS / one_round), _MIN_ROUNDS))
    trials: list[list[float]] = [[] for _ in contenders]
    for index in rotating_order(len(contenders), rounds):
        trials[index].append(loop(contenders[index], inputs, calls[index])[1])
    return [statistics.median(each) for each in trials]


def step_times(ours: Contender, peer: Contender) -> list[float]:
    """Microseconds for a step of a whole program: ours, and the peer's twice.

    The host's speed drifts, so each gets its median share of a round. The rounds go on until the
    ratio is known to about 1%, or the time is up.
    """
    contenders = ours, peer, peer
    calls = max(2, round(_TRIAL_MICROSECONDS / loop(peer, (), 1)[1]))
    rounds: list[tuple[float, ...]] = []

    def is_enough() -> bool:
        ratios = [math.log((first + second) / own) for own, first, second in rounds]
        is_known = statistics.stdev(ratios) / math.sqrt(len(ratios)) < _PROGRAM_STANDARD_ERROR
        return is_known or calls * sum(map(sum, rounds)) > _PROGRAM_MICROSECONDS

    while len(rounds) < _MIN_ROUNDS or not is_enough():
        trials: list[list[float]] = [[], [], []]
        for index in rotating_order(3, 3):  # three rounds, so that each contender starts one
            trials[index].append(loop(contenders[index], (), calls)[1])
        rounds += zip(*trials, strict=True)
    total = statistics.median(map(sum, rounds))
    return [total * statistics.median(each[i] / sum(each) for each in rounds) for i in range(3)]


def host_time(contender: Contender, inputs: Inputs, rounds: int = 7) -> float:
    """The median microseconds of host time for a call, without waiting for the GPU."""
    contender(*inputs)
    return statistics.median(loop(contender, inputs, _HOST_CALLS)[0] for _ in range(rounds))


def loop(contender: Contender, inputs: Inputs, calls: int) -> tuple[float, float]:
    """Microseconds a call until the last one returns, and until the GPU has finished it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        contender(*inputs)
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return (returned - start) * 1e6 / calls, (time.perf_counter() - start) * 1e6 / calls


def rotating_order(count: int, rounds: int) -> list[int]:
    """Each round starts with another contender, since the one before leaves the card hot."""
    return [(start + index) % count for start in range(rounds) for index in range(count)]


@functools.cache
def _timing_stream(ordinal: int) -> torch.cuda.Stream:
    """One stream for all timings, since libraries keep a workspace for each stream they use."""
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
