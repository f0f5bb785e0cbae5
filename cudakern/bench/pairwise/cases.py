"""A call of one of the four ops against eager PyTorch, or against the same with cuEquivariance."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import packages, precisions, training
from cudakern.bench.case import Case, Inputs, Samples, calling
from cudakern.bench.pairwise import eager
from cudakern.bench.pairwise.shape import GRAMMARS, Shape, Tensors
from cudakern.ops.attention.core import triangle_attention
from cudakern.ops.attention.layer import triangle_self_attention
from cudakern.ops.attention.pair_bias import pair_bias
from cudakern.ops.transition.op import transition

_OPS: dict[str, Callable[..., Tensor]] = {
    "attention": triangle_attention,
    "attention-layer": triangle_self_attention,
    "transition": transition,
    "pair-bias": pair_bias,
}
_SAMPLED_LOGITS = 1 << 24
_LEAST_ROWS = 3
_CHECKED_LENGTH = 256  # of a backward pass, which keeps every logit in float64


def case(text: str) -> Case:
    """The case for a `Shape`'s text."""
    shape = Shape.parse(text)
    has_library, options = "cueq" in shape.flags, shape.options
    names = functools.cache(lambda: [*shape.make_tensors("meta")])

    def named(inputs: Inputs) -> Tensors:
        return dict(zip(names(), inputs, strict=True))

    def bind(first: Tensor, *rest: Any) -> partial[Tensor]:
        keywords = dict(zip(names()[1:], rest, strict=True))
        return partial(_OPS[shape.kind], first, **keywords, **options)

    def peer(*inputs: Any) -> Tensor:
        return eager.result(shape, named(inputs), _cuequivariance() if has_library else eager.core)

    def sample(*inputs: Any) -> Samples:
        count = min(shape.n, max(_SAMPLED_LOGITS // (4 * shape.n**2), _LEAST_ROWS))
        rows = torch.linspace(0, shape.n - 1, count, device=inputs[0].device).round().long()
        exact = eager.some_rows(shape, named(inputs), rows, exact=True)
        pytorchs = eager.some_rows(shape, named(inputs), rows)
        peers = eager.rows_of(shape, peer(*inputs), rows) if has_library else None
        result = bind(*inputs)()  # last, since it may overwrite x
        return Samples(eager.rows_of(shape, result, rows), pytorchs, exact, peers)

    forward = Case(
        shape.label,
        calling(bind),
        peer,
        lambda device: (*shape.make_tensors(device).values(),),
        shape.stages,
        global_state=partial(precisions.global_state, shape.setting),
        packages=packages.CUEQUIVARIANCE if has_library else (),
        bind=bind,
        sample=sample,
    )
    if "train" not in shape.flags:
        return forward
    checked = dataclasses.replace(shape, n=min(shape.n, _CHECKED_LENGTH))
    return training.case(
        dataclasses.replace(forward, has_floor=False),
        lambda *inputs: eager.result(shape, named(inputs)),
        shape.make_upstream,
        "frozen" in shape.flags,
        names().index("mask") if "attention" in shape.kind else None,
        lambda device: (*checked.make_tensors(device).values(),),
    )


PARSERS = dict.fromkeys(GRAMMARS.values(), case)


@functools.cache
def _cuequivariance() -> eager.Core:
    """Like us, it follows autocast and PyTorch's TF32 flag."""
    function: eager.Core = importlib.import_module(packages.CUEQUIVARIANCE[0]).triangle_attention
    return function
