"""Our time beside the peer's, the floor and the error."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from cudakern.bench import timing
from cudakern.bench.accuracy import check_case
from cudakern.bench.case import Case
from cudakern.ops.explain import explain
from cudakern.selection.choice import Choice

Row = dict[str, Any]

# Bytes and 16-bit tensor-core operations a second that a card sustains.
_CEILINGS = {"H100 80GB HBM3": (3.0e12, 750e12), "H200": (4.3e12, 750e12), "A100": (1.7e12, 280e12)}


def device_row(case: Case) -> Row:
    sets = timing.rotating_inputs(case)
    times = timing.device_times([case.ours, case.peer, case.peer], sets)
    return _row(case, sets[0], times)


def loop_row(case: Case) -> Row:
    inputs = case.make_inputs("cuda")
    return _row(case, inputs, timing.loop_times([case.ours, case.peer, case.peer], inputs))


def summary(rows: Sequence[Row]) -> Row:
    ratios = [row["ratio"] for row in rows]
    return {
        "geometric_mean": statistics.geometric_mean(ratios),
        "lowest_ratio": min(ratios),
        "largest_noise": max(row["noise"] for row in rows),
    }


def _row(case: Case, inputs: timing.Inputs, times: Sequence[float]) -> Row:
    ours, *peer_twice = times
    peer = statistics.mean(peer_twice)
    accuracy = check_case(case, inputs)
    explanation = explain(case.ours, *inputs)
    return {
        "case": case.label,
        "us": ours,
        "peer_us": peer,
        "ratio": peer / ours,
        "noise": abs(math.log(peer_twice[0] / peer_twice[1])),
        "floor_us": _floor(case, inputs[0].dtype),
        **accuracy._asdict(),
        "source": explanation.source,
        "variant": str(Choice.of(explanation.chosen, explanation.arguments)),
    }


def _floor(case: Case, dtype: torch.dtype) -> float | None:
    """The roofline's microseconds, where the card's ceilings for this dtype are known."""
    for name, (bandwidth, flops) in _CEILINGS.items():
        if name in torch.cuda.get_device_name() and dtype.itemsize == 2:
            return 1e6 * max(case.moved_bytes / bandwidth, case.flops / flops)
    return None
