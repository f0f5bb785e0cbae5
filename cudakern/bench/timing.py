"""Device time and loop time, with the contenders taking turns."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cudakern.bench.case import Case

Contender = Callable[..., object]
Inputs = Sequence[Tensor]

_MOST_SETS = 512
_REPLAY_MICROSECONDS = 1500


def rotating_inputs(case: Case) -> list[Inputs]:
    """Sets of random inputs that total three times the L2, so that none is still there."""
    first = case.make_inputs("cuda")
    size = sum(each.numel() * each.element_size() for each in first)
    l2_bytes = torch.cuda.get_device_properties(first[0].device).L2_cache_size
    count = min(math.ceil(3 * l2_bytes / max(size, 1)), _MOST_SETS)
    return [first, *(case.make_inputs("cuda") for _ in range(count - 1))]


def device_times(
    contenders: Sequence[Contender], sets: Sequence[Inputs], rounds: int = 21
) -> list[float]:
    """Each contender's median microseconds a call, over replays of a CUDA graph."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for contender in contenders:  # tuning and the peer's set-up happen outside the graph
            contender(*sets[0])
        trial = _capture(contenders[0], sets)
        trial.replay()
        start, stop = _replay(trial)
        stop.synchronize()
        repeats = math.ceil(_REPLAY_MICROSECONDS / (1e3 * start.elapsed_time(stop)))
        calls = [*sets] * min(repeats, max(1, 256 // len(sets)))
        graphs = [_capture(contender, calls) for contender in contenders]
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


def loop_times(contenders: Sequence[Contender], inputs: Inputs, rounds: int = 21) -> list[float]:
    """Each contender's median microseconds a call in an eager loop, so host time counts."""
    calls = 200
    laps: list[list[float]] = [[] for _ in contenders]
    for contender in contenders:
        contender(*inputs)
    for index in _turns(len(contenders), rounds):
        contender = contenders[index]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            contender(*inputs)
        torch.cuda.synchronize()
        laps[index].append((time.perf_counter() - start) * 1e6 / calls)
    return [statistics.median(lap) for lap in laps]


def _turns(count: int, rounds: int) -> list[int]:
    """Each round starts with another contender, since the one before leaves the card hot."""
    return [(start + index) % count for start in range(rounds) for index in range(count)]


def _capture(contender: Contender, calls: Sequence[Inputs]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for inputs in calls:
        contender(*inputs)
    graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    stop.record()
    return start, stop
