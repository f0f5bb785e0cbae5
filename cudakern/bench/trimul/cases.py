"""TriMul's cases: our call against a peer's, or against another call of ours."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import packages, training
from cudakern.bench.case import Case, Inputs, Samples
from cudakern.bench.trimul import eager
from cudakern.bench.trimul.shape import Shape
from cudakern.ops.trimul.op import trimul

_SAMPLED_ROWS = 48


def case(text: str, ours: Callable[..., Tensor] | None = None) -> Case:
    """The case for a `Shape`'s text. `ours` is another way than `trimul` to make that call."""
    shape = Shape.parse(text)
    direction, options = shape.direction, shape.options
    has_library = "cueq" in shape.flags

    def plain(x: Tensor, *rest: Any) -> Tensor:
        return trimul(x, direction, *rest, **options)

    def library(x: Tensor, *rest: Any) -> Tensor:
        return _cuequivariance()(x, direction, *rest)

    def sample(*inputs: Any) -> Samples:
        # The leaderboard's tolerance is for every element.
        count = shape.n if shape.setting == "gpumode" else min(shape.n, _SAMPLED_ROWS)
        rows = torch.linspace(0, shape.n - 1, count, device=inputs[0].device).round().long()
        exact = eager.rows_of_update(shape, rows, inputs, exact=True)
        pytorchs = eager.rows_of_update(shape, rows, inputs)
        peers = library(*inputs)[:, rows] if has_library else None
        result = (ours or plain)(*inputs)  # last, since it may overwrite x
        return Samples(result[:, rows], pytorchs, exact, peers)

    forward = Case(
        shape.label,
        ours or plain,
        library if has_library else partial(eager.update, shape),
        shape.make_inputs,
        shape.stages,
        global_state=shape.global_state,
        packages=packages.CUEQUIVARIANCE if has_library else (),
        bind=lambda x, *rest: partial(trimul, x, direction, *rest, **options),
        sample=sample,
    )
    if "train" not in shape.flags:
        return forward
    upstream, in_pytorch = (
        partial(torch.randn_like, dtype=shape.result_dtype),
        partial(eager.update, shape),
    )
    return training.case(forward, in_pytorch, upstream, "frozen" in shape.flags, mask=1)


def against_ours_without(flag: str, text: str) -> Case:
    """The peer is our own call, on the same inputs, without this flag."""
    return dataclasses.replace(case(f"{text},{flag}"), peer=case(text).ours)


def against_neighbour(text: str, neighbours_text: str) -> Case:
    """The peer is our own call on another shape, whose inputs follow ours."""
    first, second = case(text), case(neighbours_text)

    def make_inputs(device: str) -> Inputs:
        return (*first.make_inputs(device), *second.make_inputs(device))

    def on_half(index: int, function: Any) -> Callable[..., Any]:
        return lambda *both: function(*both[index * len(both) // 2 :][: len(both) // 2])

    return dataclasses.replace(
        first,
        label=f"{first.label} beside {Shape.parse(neighbours_text).n}",
        ours=on_half(0, first.ours),
        peer=on_half(1, second.ours),
        make_inputs=make_inputs,
        bind=on_half(0, first.bind),
        sample=on_half(0, first.sample),
    )


@functools.cache
def _cuequivariance() -> Callable[..., Tensor]:
    """It has our signature, and like us it follows autocast and PyTorch's TF32 flag."""
    module = importlib.import_module(packages.CUEQUIVARIANCE[0])
    function: Callable[..., Tensor] = module.triangle_multiplicative_update
    return function
