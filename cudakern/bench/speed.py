"""Builds a benchmark's row: our time, the peer's, the roofline bound and the error."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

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
    return timed_row(case, sets[0], times, alternatives)


def model_row(case: Case, compiles: bool, rounds: int = 21, loop_calls: int = 0) -> Row:
    """For a case whose last input is the peer's model. With `loop_calls`, it adds loop time.

    One set of inputs is enough, since a model's own tensors clear the L2.
    """
    inputs = case.make_inputs("cuda")
    contenders, names = [case.ours, case.peer, case.peer], ["compiled"] if compiles else []
    if compiles:
        compiled = torch.compile(inputs[-1])
        contenders.append(lambda *inputs: case.peer(*inputs[:-1], compiled))
    times, in_loop = timing.device_times(contenders, [inputs], rounds), {}
    if loop_calls:
        in_loop = _time_columns(timing.loop_times(contenders, inputs, rounds, loop_calls), names)
    return timed_row(case, inputs, times, names) | {f"loop_{k}": x for k, x in in_loop.items()}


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


def timed_row(
    case: Case, inputs: Inputs, times: Sequence[float], alternatives: Iterable[str] = ()
) -> Row:
    row = {"case": case.label, **_time_columns(times, alternatives)}
    if not (case.is_one_call or case.bind):
        return row | check_case(case, inputs)
    row["floor_us"] = floor(case, devices.present(inputs[0].device.index))
    return row | verdict(case, inputs)


def _time_columns(times: Sequence[float], alternatives: Iterable[str]) -> Row:
    """The times are ours, the peer's twice, which shows the noise, and each alternative's."""
    ours, first, second, *others = times
    peer, noise = (first + second) / 2, abs(math.log(first / second))
    columns = {"us": ours, "peer_us": peer, "ratio": peer / ours, "noise": noise}
    for name, time in zip(alternatives, others, strict=True):
        columns |= {f"{name}_us": time, f"{name}_ratio": time / ours}
    return columns
