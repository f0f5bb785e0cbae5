"""Context managers around a fuzz case: random variants, planning without a GPU, guard bands."""

import contextlib
import functools
import random
from unittest import mock

import torch

import cudakern as ck
from cudakern import compat, native
from cudakern.dispatch.operator import Operator
from cudakern.dispatch.problem import query_for
from cudakern.selection import devices, selector, settings
from cudakern.selection.choice import Choice
from tests.fuzz.draw import GUARD

_GUARD_BYTES = 1024  # bytes
# The first only calls other ops, and the second's plan holds a kernel that a GPU has loaded.
_NOT_PLANNED = ("trimul_training", "trimul_dropout", "pointwise_expression")


def choices_in(selection):
    """Its own, and those of its parts."""
    return [selection.choice, *(x for _, part in selection.parts for x in choices_in(part))]


def estimate(query, selection):
    """In microseconds. A variant's own assumes the best parts, and random ones take far longer."""
    of_parts = sum(estimate(*part) for part in selection.parts)
    return max(query.estimate(selection.choice), of_parts)


@contextlib.contextmanager
def random_choices(seed):
    """Each problem gets any variant that accepts it, with any of its arguments.

    They come in the place of the tuning cache's, so that they reach gradients and parts too. Some
    have an argument changed, as an entry for another shape might: it must be refused, or be right.
    """

    def stored(query):
        draw, offered = random.Random(f"{seed} {query.key}"), {}
        for _, choice in query.ranking:
            offered.setdefault(choice.variant, []).append(choice)
        if not offered:
            return
        names = sorted(offered)  # Hopper's are offered in fewer cases, so they weigh more
        (name,) = draw.choices(names, [1 + 2 * ("sm90" in name) for name in names])
        if draw.random() < 0.25:  # or a kernel with one variant would be lost among the others
            name = query.ranking[0].choice.variant
        choice = draw.choice(offered[name])
        if choice.arguments and draw.random() < 0.2:
            key, value = draw.choice(choice.arguments)
            other = draw.choice([0, 1, 2, 3, 4, 7, value + 1, value * 2])
            yield Choice.of(name, dict(choice.arguments) | {key: other}), "cache"
        yield choice, "cache"

    with ck.tuning("off"), mock.patch.object(selector, "_stored", stored):
        yield


@contextlib.contextmanager
def planning_for(gpu, on_plan):
    """Each op on CPU tensors is also planned for a described card: `on_plan(query, selection)`."""
    run_reference, device = Operator._run_reference, devices.described(gpu)

    def planned_too(operator, arguments):
        results = operator.check(arguments), *operator.aux_outputs(operator.named(arguments))
        is_empty = all(not each or 0 in each.shape for each in results)
        is_empty |= "trimul" in operator.name and not arguments[0].numel()
        if not is_empty and operator.name not in _NOT_PLANNED:
            query = query_for(operator, arguments, device)
            selection = selector.select(query, settings.current())
            assert selection.source != "model" or settings.current().mode != "off", (
                f"{selection.choice} took the place of a choice that was offered, and then refused"
            )
            on_plan(query, selection)
        return run_reference(operator, arguments)

    with mock.patch.object(Operator, "_run_reference", planned_too):
        yield


@functools.cache
def built_cards():
    build = native.build()
    return [name for name, card in devices.DESCRIBED.items() if build.runs_on(card.capability)]


@contextlib.contextmanager
def keeping_subnormals():
    """On the CPU, NNPACK flushes them to zero, and so does oneDNN with bf16 instructions."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = before


@contextlib.contextmanager
def guarded_allocations(device):
    """Outputs and workspace start as NaN, between bands of it that must stay."""
    bands = []

    def allocate(shape, strides, dtype):
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = 0 if 0 in shape else (last + 1) * dtype.itemsize
        whole = torch.full((size + 2 * _GUARD_BYTES,), GUARD, dtype=torch.uint8, device=device)
        bands.extend([whole[:_GUARD_BYTES], whole[-_GUARD_BYTES:]])
        inside = whole.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + size]
        return torch.empty(0, dtype=dtype, device=device).set_(inside, 0, shape, strides)

    with mock.patch.object(compat, "empty_strided", allocate):
        yield
    assert not bands or (torch.cat(bands) == GUARD).all(), "it wrote outside an allocation"
