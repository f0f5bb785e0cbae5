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
    rounding = torch.finfo(ours.dtype).eps / 2
    norm, peak = exact.norm().item(), exact.abs().max().item()

    def errors(result: Tensor) -> tuple[float, float]:
        difference = result.double() - exact
        return difference.norm().item(), difference.abs().max().item()

    (our_l2, our_peak), (peer_l2, peer_peak) = errors(ours), errors(peers)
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
