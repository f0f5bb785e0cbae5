"""Compares a memory-bound op with the rate at which the GPU copies the same tensors."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cudakern.bench import speed, timing
from cudakern.bench.case import Case, Inputs
from cudakern.bench.figures import SPEED, lowest, mean, summary
from cudakern.bench.speed import Row
from cudakern.bench.suite import Suite

# A clone is the driver's memcpy. A kernel that reads and writes as much is faster at some sizes.
_COPIES = (torch.clone, torch.neg)


suite = partial(
    Suite,
    summarise=summary(
        geometric_mean_share_of_copy=mean("share_of_copy"),
        lowest_share_of_copy=lowest("share_of_copy"),
        **SPEED,
    ),
    plotted="share_of_copy",
)


def share_row(case: Case) -> Row:
    """The copy is of the activations and their gradients, but not of vectors or indices."""

    def activations(inputs: Inputs) -> list[Tensor]:
        return [x for x in inputs if x is not None and x.dim() > 1 and x.is_floating_point()]

    return _row(case, timing.rotating_inputs(case), activations)


def traffic_share_row(case: Case) -> Row:
    """For any dtypes and broadcasts: the copy is of a buffer that makes the op's own traffic."""
    sets = timing.rotating_inputs(case)
    buffers = {id(inputs[0]): torch.randn(case.moved_bytes // 8, device="cuda") for inputs in sets}
    return _row(case, sets, lambda inputs: [buffers[id(inputs[0])]])


def _row(case: Case, sets: Sequence[Inputs], copied: Callable[[Inputs], list[Tensor]]) -> Row:
    def copy_each(copy: Callable[[Tensor], Tensor], *inputs: Tensor | None) -> None:
        for each in copied(inputs):
            copy(each)

    copies = [partial(copy_each, copy) for copy in _COPIES]
    times = timing.device_times([case.ours, case.peer, case.peer, *copies], sets, timing.FEW_ROUNDS)
    bytes_per_us = 2 * sum(each.nbytes for each in copied(sets[0])) / min(times[3:])
    return speed.timed_row(case, sets[0], times[:3]) | {
        "copy_gb_per_s": bytes_per_us / 1e3,
        "share_of_copy": case.moved_bytes / times[0] / bytes_per_us,
    }
