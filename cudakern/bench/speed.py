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
from cudakern.selection import devices
from cudakern.selection.choice import Choice

Row = dict[str, Any]

# What a card sustains: this share of its memory's peak, and 16-bit operations an SM a second.
_BANDWIDTH_SHARE = 0.9
_FLOPS_PER_SM = {90: 6.0e12, 80: 2.6e12}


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
        "floor_us": _floor(case, inputs[0]),
        **accuracy._asdict(),
        "source": explanation.source,
        "variant": str(Choice.of(explanation.chosen, explanation.arguments)),
    }


def _floor(case: Case, tensor: torch.Tensor) -> float | None:
    """The roofline's microseconds, where the card's ceiling for this dtype is known."""
    device = devices.present(tensor.device.index)
    if device.capability not in _FLOPS_PER_SM or tensor.element_size() != 2:
        return None
    moving = case.moved_bytes / (_BANDWIDTH_SHARE * device.bytes_per_second)
    return 1e6 * max(moving, case.flops / (_FLOPS_PER_SM[device.capability] * device.sm_count))
