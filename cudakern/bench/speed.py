"""Builds a benchmark's row: our time, the peer's, the roofline bound and the error."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cudakern.bench import timing
from cudakern.bench.accuracy import check_case
from cudakern.bench.case import Case, Inputs
from cudakern.dispatch.explain import explain
from cudakern.selection import devices
from cudakern.selection.choice import Choice

Row = dict[str, Any]

# What a card sustains: this share of its memory's peak, and 16-bit FLOPS per SM.
_BANDWIDTH_SHARE = 0.9
_FLOPS_PER_SM = {90: 6.0e12, 80: 2.6e12}


def device_row(
    case: Case, rounds: int = 21, alternatives: Mapping[str, timing.Contender] | None = None
) -> Row:
    """`alternatives` are timed together with us and the peer, and are only reported."""
    sets, alternatives = timing.rotating_inputs(case), alternatives or {}
    times = timing.device_times(
        [case.ours, case.peer, case.peer, *alternatives.values()], sets, rounds
    )
    return timed_row(case, sets[0], times) | alternative_columns(alternatives, times)


def loop_row(case: Case) -> Row:
    inputs = case.make_inputs("cuda")
    return timed_row(case, inputs, timing.loop_times([case.ours, case.peer, case.peer], inputs))


def loop_and_host_row(case: Case) -> Row:
    return loop_row(case) | {"host_us": timing.host_time(case.ours, case.make_inputs("cuda"))}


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
    ceiling = _FLOPS_PER_SM[device.capability] * device.sm_count * case.rate
    return 1e6 * sum(max(moved / bandwidth, flops / ceiling) for flops, moved in case.stages)


def peer_columns(times: Sequence[float]) -> Row:
    """From the first three times: ours, and the peer's twice, which shows the noise."""
    ours, *peer_twice = times[:3]
    peer = statistics.mean(peer_twice)
    noise = abs(math.log(peer_twice[0] / peer_twice[1]))
    return {"us": ours, "peer_us": peer, "ratio": peer / ours, "noise": noise}


def alternative_columns(names: Iterable[str], times: Sequence[float]) -> Row:
    """From the times after the first three."""
    columns: Row = {}
    for name, time in zip(names, times[3:], strict=True):
        columns |= {f"{name}_us": time, f"{name}_ratio": time / times[0]}
    return columns


def timed_row(case: Case, inputs: Inputs, times: Sequence[float]) -> Row:
    row = {"case": case.label, **peer_columns(times)}
    if not (case.is_one_call or case.bind):
        return row | check_case(case, inputs)
    row["floor_us"] = floor(case, devices.present(inputs[0].device.index))
    return row | verdict(case, inputs)
