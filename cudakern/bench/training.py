"""A forward and backward pass, made from the case of the forward pass alone."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import accuracy
from cudakern.bench.case import Case, Inputs, Samples

_MIN_CHECKED_VALUES = 1024  # on fewer values the accuracy rule is noise


def case(
    forward: Case,
    in_pytorch: Callable[..., Tensor],
    upstream: Callable[[Tensor], Tensor],
    is_frozen: bool,
    mask: int | None,
    checked_inputs: Callable[[str], Inputs] | None = None,
) -> Case:
    """The inputs are those of `forward`, and then the gradient of its result.

    `upstream` makes that from the first input, and `mask` is the index of the one that needs no
    gradient. If float64 would not fit, the check is on `checked_inputs`.
    """

    def with_upstream(inputs: Inputs) -> Inputs:
        for index, each in enumerate(inputs[: 1 if is_frozen else None]):
            if each is not None and index != mask:
                each.requires_grad_()
        return *inputs, upstream(inputs[0])

    def sample(*inputs: Any) -> Samples:
        if checked_inputs:
            inputs = (*with_upstream(checked_inputs(inputs[0].device.type)),)
        wide = [x if x is None else widened(x) for x in inputs]
        exact = _step(in_pytorch, *wide)
        del wide
        ways = [_step(forward.ours, *inputs), _step(in_pytorch, *inputs), exact]
        ways += [_step(forward.peer, *inputs)] if forward.packages else []
        return _worst([Samples(*each) for each in zip(*ways, strict=True)])

    bind: Any = forward.bind
    return dataclasses.replace(
        forward,
        ours=partial(_step, forward.ours),
        peer=partial(_step, forward.peer),
        make_inputs=lambda device: with_upstream(forward.make_inputs(device)),
        bind=lambda *inputs: bind(*inputs[:-1]),
        sample=sample,
        is_one_call=False,
    )


def widened(x: Tensor) -> Tensor:
    return x.double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


@torch.enable_grad()
def _step(update: Callable[..., Tensor], *inputs: Any) -> Any:
    """The gradient of each input that requires one. As in a model, autocast ends before them."""
    *arguments, upstream = inputs
    leaves = [each for each in arguments if each is not None and each.requires_grad]
    result = update(*arguments)
    with torch.autocast(upstream.device.type, enabled=False):
        return torch.autograd.grad(result, leaves, upstream)


def _worst(gradients: Sequence[Samples]) -> Samples:
    """One that breaks the accuracy rule, or else the one with the least margin."""

    def severity(samples: Samples) -> tuple[bool, float]:
        verdict = accuracy.judge(*samples[:3])
        return not verdict.accurate, verdict.error / (verdict.peer_error or 1)

    large = [each for each in gradients if each.exact.numel() >= _MIN_CHECKED_VALUES]
    small = [each for each in gradients if each.exact.numel() < _MIN_CHECKED_VALUES]
    return max([*large, _joined(small)] if small else large, key=severity)


def _joined(gradients: Sequence[Samples]) -> Samples:
    """Concatenated, after each is scaled to near 1 by a power of two, which is exact."""
    scaled = []
    for samples in gradients:
        _, exponent = math.frexp(samples.exact.abs().max().item())
        scaled.append([way.flatten() * 2.0**-exponent for way in samples if way is not None])
    return Samples(*map(torch.cat, zip(*scaled, strict=True)))
