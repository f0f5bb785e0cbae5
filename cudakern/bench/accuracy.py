"""The accuracy rule: at most twice PyTorch's own error, plus one rounding of the output."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.bench.case import Case, Inputs, Samples


class Accuracy(NamedTuple):
    error: float
    """Ours, as a relative L2 norm against float64."""
    peer_error: float
    accurate: bool
    """Whether the rule holds, in that norm and in the largest absolute difference."""


def judge(ours: Tensor, peers: Tensor, exact: Tensor) -> Accuracy:
    rounding = torch.finfo(ours.dtype).eps / 2 if ours.is_floating_point() else 0
    parts = exact, ours.double() - exact, peers.double() - exact
    figures = torch.stack([x for each in parts for x in (each.norm(), each.abs().max())])
    norm, peak, our_l2, our_peak, peer_l2, peer_peak = figures.tolist()  # one wait for the GPU
    accurate = (
        our_l2 <= 2 * peer_l2 + rounding * norm and our_peak <= 2 * peer_peak + rounding * peak
    )
    return Accuracy(our_l2 / (norm or 1), peer_l2 / (norm or 1), accurate)


def columns(samples: Samples) -> dict[str, Any]:
    """The rule is always against eager PyTorch. Another library's error is only reported."""
    verdict = judge(samples.ours, samples.eager, samples.exact)
    if samples.library is None:
        return verdict._asdict()
    library = judge(samples.library, samples.eager, samples.exact)
    return verdict._asdict() | {"peer_error": library.error, "eager_error": verdict.peer_error}


@torch.no_grad()
def check_case(case: Case, inputs: Inputs) -> dict[str, Any]:
    return columns(case.samples(inputs))
