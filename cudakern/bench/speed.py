"""Our time beside the peer's, the floor and the error."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from cudakern.bench import timing
from cudakern.bench.accuracy import check_case
from cudakern.bench.case import Case, Inputs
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


def loop_and_host_row(case: Case) -> Row:
    return loop_row(case) | {"host_us": timing.host_time(case.ours, case.make_inputs("cuda"))}


def summary(rows: Sequence[Row]) -> Row:
    ratios = [row["ratio"] for row in rows]
    return {
        "geometric_mean": statistics.geometric_mean(ratios),
        "lowest_ratio": min(ratios),
        "largest_noise": max(row["noise"] for row in rows),
    }


def verdict(case: Case, inputs: Inputs) -> Row:
    """How accurate our call is, and what it ran."""
    return check_case(case, inputs) | choice(case, inputs)


def choice(case: Case, inputs: Inputs) -> Row:
    explanation = case.ask(explain, inputs)
    own, *parts = (str(Choice.of(e.chosen, e.arguments)) for e in (explanation, *explanation.parts))
    return {"source": explanation.source, "variant": own} | ({"parts": parts} if parts else {})


def floor(case: Case, device: devices.Device) -> float | None:
    """The roofline's microseconds, where the card's ceiling for this dtype is known."""
    if device.capability not in _FLOPS_PER_SM or not case.has_floor:
        return None
    bandwidth = _BANDWIDTH_SHARE * device.bytes_per_second
    ceiling = _FLOPS_PER_SM[device.capability] * device.sm_count
    return 1e6 * sum(max(moved / bandwidth, flops / ceiling) for flops, moved in case.stages)


def _row(case: Case, inputs: Inputs, times: Sequence[float]) -> Row:
    ours, *peer_twice = times
    peer = statistics.mean(peer_twice)
    return {
        "case": case.label,
        "us": ours,
        "peer_us": peer,
        "ratio": peer / ours,
        "noise": abs(math.log(peer_twice[0] / peer_twice[1])),
        "floor_us": floor(case, devices.present(inputs[0].device.index)),
        **verdict(case, inputs),
    }
