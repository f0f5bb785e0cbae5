"""Draws, runs and checks one fuzz case. Its name, such as "conv:1234", is its random seed."""

import contextlib
import functools
import random
import warnings
from typing import NamedTuple

import torch
from torch._subclasses import FakeTensorMode

import cudakern as ck
from tests.fixtures.selections import reporting_launches
from tests.fuzz import (
    images,
    instrumentation,
    msa,
    non_finite,
    pairwise,
    products,
    small_ops,
    trimul,
)
from tests.fuzz.draw import Draw

_SHARES = {
    products.matmul: 13,
    products.linear: 11,
    products.gated_linear: 6,
    products.scaled_mm: 7,
    products.grouped_mm: 4,
    products.quantize_rows: 2,
    images.conv: 16,
    images.depthwise: 10,
    images.batch_norm: 6,
    images.max_pool2d: 3,
    trimul.trimul: 12,
    pairwise.triangle_attention: 8,
    pairwise.triangle_self_attention: 6,
    pairwise.transition: 6,
    pairwise.pair_bias: 3,
    msa.outer_product_mean: 3,
    msa.pair_weighted_averaging: 3,
    small_ops.add: 3,
    small_ops.arange: 1,
    small_ops.polynomial_activation: 2,
    small_ops.mixup: 2,
    small_ops.pointwise: 2,
}
OPS = {each.__name__: each for each in _SHARES}
_OP_ORDER = [op.__name__ for turn in range(100) for op, share in _SHARES.items() if turn < share]

_READ_FLOAT32_WEIGHTS = {
    products.matmul,
    products.linear,
    products.gated_linear,
    products.grouped_mm,
}
_READ_FLOAT32_WEIGHTS |= {images.conv, images.depthwise}


class Passed(NamedTuple):
    structure: str
    ran: dict
    """Each choice that ran, with its first launch's estimated time, or None if it was tuned.

    On the CPU the choices are for a described card, and are only planned.
    """


class FailedError(AssertionError):
    def __init__(self, report):
        super().__init__("\n  ".join(f"{name}: {each}" for name, each in report.items()))
        self.report = report


def name_of(number):
    return f"{_OP_ORDER[number % len(_OP_ORDER)]}:{number}"


def command_for(name, device):
    return f"python -m tests.fuzz --device {device} --case {name}"


def run(name, device, on_launch=None):
    """Raises if the case fails. `on_launch` also gets the inputs that the case writes."""
    draw, ran = Draw(name, device), {}
    trial = (op := OPS[name.partition(":")[0]])(draw)
    if op in _READ_FLOAT32_WEIGHTS and random.Random(f"{name} autocast").random() < 0.3:
        trial = _with_float32_weights(draw, trial)

    def note(query, selection, *launch):
        is_repeatable = selection.source != "measured"
        estimate = instrumentation.estimate(query, selection) if is_repeatable else None
        for choice in instrumentation.choices_in(selection):
            ran.setdefault(choice, estimate)
        if on_launch:
            on_launch(selection, *launch, [trial.tensors[each] for each in trial.written])

    try:
        with trial.tf32_flags(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using padding='same'")
            _judge(draw, trial, note)
    except Exception as error:
        tensors = trial.tensors | ({"upstream": trial.upstream} if trial.wanted else {})
        report = {
            "error": str(error) if type(error) is AssertionError and error.args else repr(error),
            "structure": draw.structure,
            "values": "; ".join(draw.notes),
            "options": str(trial.options),
            "ran": [*map(str, ran)],
            "gradients": [*trial.wanted],
            "tensors": {name: _layout(each) for name, each in tensors.items()},
        }
        raise FailedError(report) from error
    return Passed(draw.structure, ran)


def _with_float32_weights(draw, trial):
    """A 16-bit trial as autocast makes it. The weights keep their values, so its bounds hold."""
    dtype = next(iter(trial.tensors.values())).dtype
    if dtype not in (torch.bfloat16, torch.float16) or "out" in trial.tensors:
        return trial

    def call(**tensors):
        wide = {name: tensors[name].float() for name in ("weight", "bias", "b") if name in tensors}
        with torch.autocast(draw.device, dtype):
            return trial.call(**tensors | wide)

    draw.notes.append("float32 weights under autocast")
    return trial._replace(call=call)


def _judge(draw, trial, note):
    buffers = [each.clone() for each in draw.buffers]
    overwritten = {name: trial.tensors[name].clone() for name in trial.written}
    is_autotuned = draw.chance(0.03)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            ck.tuning("auto") if is_autotuned else instrumentation.random_choices(draw.random())
        )
        if draw.device == "cuda":
            stack.enter_context(reporting_launches(note))
        elif instrumentation.built_cards():
            stack.enter_context(
                instrumentation.planning_for(draw.choice(instrumentation.built_cards()), note)
            )
        stack.enter_context(instrumentation.guarded_allocations(draw.device))
        stack.enter_context(instrumentation.keeping_subnormals())
        result, gradients = outcome(trial, trial.tensors, trial.upstream)
        judged = result, gradients
        is_empty = not all(each.numel() for each in [*trial.tensors.values(), *flat(*judged)])
        if trial.formula and not is_empty and draw.chance(non_finite.SHARE):
            judged = non_finite.outcome(draw, trial, judged, overwritten, outcome)
        elif not trial.written and draw.chance(0.35):  # a call like the last takes a shorter route
            for _ in range(2):  # one records its backward pass, and the next replays that
                again = outcome(trial, trial.tensors, trial.upstream)
                pairs = zip(flat(result, gradients), flat(*again), strict=True)
                assert all(same_bits(*each) for each in pairs), "a later call gave other bits"

    trial.check(*judged)
    for name, values in overwritten.items():
        trial.tensors[name].copy_(values)
    if buffers:
        assert torch.equal(torch.cat(buffers), torch.cat(draw.buffers)), "an input has changed"
    if draw.device == "cpu":
        _compare_with_fakes(trial, flat(result, gradients))


def outcome(trial, tensors, upstream):
    leaves = {name: tensors[name].detach().requires_grad_() for name in trial.wanted}
    result = trial.call(**tensors | leaves)
    if not leaves:
        return result, {}
    first, *rest = result if isinstance(result, tuple) else (result,)
    gradients = torch.autograd.grad(first, [*leaves.values()], upstream)
    result = (first.detach(), *rest) if rest else first.detach()
    return result, dict(zip(leaves, gradients, strict=True))


def _compare_with_fakes(trial, found):
    """What `torch.compile` is told of the results must be true."""
    with FakeTensorMode() as mode:
        tensors = {name: mode.from_tensor(each) for name, each in trial.tensors.items()}
        upstream = None if trial.upstream is None else mode.from_tensor(trial.upstream)
        fakes = flat(*outcome(trial, tensors, upstream))
    for index, pair in enumerate(zip(found, fakes, strict=True)):
        real, fake = map(functools.partial(_layout, exactly=False), pair)
        assert real == fake, f"result {index} is {real}, and with fake tensors {fake}"


def flat(result, gradients):
    return [*(result if isinstance(result, tuple) else (result,)), *gradients.values()]


def same_bits(a, b):
    return torch.equal(bits_of(a), bits_of(b))


def bits_of(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _layout(tensor, exactly=True):
    """Unless `exactly`, without what makes no difference to a new tensor."""
    shape, strides = list(tensor.shape), tensor.stride()
    if exactly:
        offset = tensor.data_ptr() % 16
        return f"{tensor.dtype} {shape}, strides {strides}, {offset} bytes past a multiple of 16"
    strides = [
        step for size, step in zip(shape, strides, strict=True) if size > 1 and 0 not in shape
    ]
    return f"{tensor.dtype} {shape}, strides {strides}"
