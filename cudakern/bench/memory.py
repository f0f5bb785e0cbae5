"""Measures a call's peak memory, less its inputs, as a multiple of its first input's size."""

import torch

from cudakern.bench import speed
from cudakern.bench.case import Case, Inputs
from cudakern.bench.speed import Row
from cudakern.bench.timing import Contender


def peak(contender: Contender, inputs: Inputs) -> float:
    contender(*inputs)  # tuning and the peer's set-up are not counted
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    contender(*inputs)
    return float((torch.cuda.max_memory_allocated() - before) / inputs[0].nbytes)


def memory_row(case: Case) -> Row:
    inputs = case.make_inputs("cuda")
    return {"case": case.label, **_peaks(case, inputs), **speed.verdict(case, inputs)}


def time_and_memory_row(case: Case) -> Row:
    return speed.device_row(case) | _peaks(case, case.make_inputs("cuda"))


def _peaks(case: Case, inputs: Inputs) -> Row:
    return {"memory": peak(case.ours, inputs), "peer_memory": peak(case.peer, inputs)}
