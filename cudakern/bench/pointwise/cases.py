"""The cases of the small ops, and of a `pointwise` expression. Each peer is eager PyTorch."""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cudakern as ck
from cudakern.bench import bandwidth, slices
from cudakern.bench.case import Case, Inputs, Samples, Stage
from cudakern.bench.pointwise.operands import BROADCASTS, DTYPES, LAYOUTS, Operand
from cudakern.bench.words import Words

_OPERAND = f"SIZES[,{'|'.join(DTYPES)}][,{'|'.join(LAYOUTS)}]"
_ADD = f"add:{_OPERAND}[,{'|'.join(BROADCASTS)}][,+DTYPE]"
_ARANGE = f"arange:N[,{'|'.join(DTYPES)}]"
_POLYNOMIAL = f"polynomial:{_OPERAND}[,backward]"
_MIXUP = f"mixup:{_OPERAND}[,backward]"
_EXPRESSION = f"expression:{_OPERAND}"

_CLASSES = 1000
_LAM = 0.3
_STEP = 1009  # between the elements that are checked


def add_case(text: str) -> Case:
    """For text such as "add:8192x8192,fp32,row,+bf16". The last two words describe `b`."""
    words = Words(text, _ADD)
    a = Operand.read(words)
    dtype = DTYPES.get((words.one_of([f"+{name}" for name in DTYPES]) or "")[1:], a.dtype)
    b = replace(a.broadcast(words.one_of(BROADCASTS)), dtype=dtype)
    out = replace(a, dtype=torch.result_type(a.make("meta"), b.make("meta")))
    return _case(words, ck.add, torch.add, [a, b], a.nbytes + b.nbytes + out.nbytes)


def arange_case(text: str) -> Case:
    words = Words(text, _ARANGE)
    out = Operand(words.sizes("length", {1}), DTYPES[words.one_of(DTYPES) or "int64"])

    def bind(like: Tensor, arange: Callable[..., Tensor] = ck.arange) -> partial[Tensor]:
        return partial(arange, *out.shape, dtype=like.dtype, device=like.device)

    # The input is not read. It has the output's size so that the timing rotates few of them.
    case = _case(words, lambda x: bind(x)(), lambda x: bind(x, torch.arange)(), [out], out.nbytes)
    return replace(case, bind=bind)


def polynomial_case(text: str) -> Case:
    """x² + x + 1, or its gradient."""
    words = Words(text, _POLYNOMIAL)
    x = Operand.read(words)
    if not words.flag("backward"):
        return _case(words, ck.polynomial_activation, lambda x: x * x + x + 1, [x], 2 * x.nbytes)
    ours = partial(torch.ops.cudakern.polynomial_activation, coefficients=(2.0, 1.0))
    case = _case(words, ours, lambda x, grad: grad * (2 * x + 1), [x, x], 3 * x.nbytes)
    return replace(case, bind=lambda x, _: partial(ck.polynomial_activation, x))


def mixup_case(text: str) -> Case:
    """With the soft labels of 1000 classes, or else the gradient. `x` counts as read once."""
    words = Words(text, _MIXUP)
    x, is_backward = Operand.read(words), words.flag("backward")
    out = replace(x, dtype=torch.float32) if x.dtype == torch.uint8 else x

    def make_inputs(device: str) -> Inputs:
        labels = torch.randint(_CLASSES, x.shape[:1], device=device)
        return x.make(device), labels, torch.randperm(x.shape[0], device=device)

    def bind(x: Tensor, labels: Tensor, permutation: Tensor) -> partial[Any]:
        return partial(ck.mixup, x, labels, _LAM, permutation, num_classes=_CLASSES)

    def ours(x: Tensor, labels: Tensor, permutation: Tensor) -> Any:
        if is_backward:
            return torch.ops.cudakern.mixup_grad(x, None, permutation, _LAM, 1.0, 0.0)
        return bind(x, labels, permutation)()[0]

    def peer(x: Tensor, labels: Tensor, permutation: Tensor) -> Tensor:
        if is_backward:
            return (_LAM * x).index_add_(0, permutation, x, alpha=1 - _LAM)
        rows = F.one_hot(labels, _CLASSES).float()
        torch.lerp(rows[permutation], rows, _LAM)
        return _LAM * x + (1 - _LAM) * x[permutation]

    moved = x.nbytes + out.nbytes + (0 if is_backward else x.shape[0] * _CLASSES * 4)
    return replace(_case(words, ours, peer, [x], moved), make_inputs=make_inputs, bind=bind)


def expression_case(text: str) -> Case:
    """a * b + sin(c), compiled at run time."""
    words = Words(text, _EXPRESSION)
    x = Operand.read(words)
    fused = functools.cache(lambda: ck.pointwise("a * b + sin(c)", "a", "b", "c"))

    def ours(*inputs: Tensor) -> Tensor:
        return fused()(*inputs)

    case = _case(words, ours, lambda a, b, c: a * b + c.sin(), [x] * 3, 4 * x.nbytes)
    return replace(case, packages=("cuda.bindings",), is_one_call=False)


def _case(
    words: Words,
    ours: Callable[..., Tensor],
    peer: Callable[..., Tensor],
    operands: list[Operand],
    moved_bytes: int,
) -> Case:
    words.finish()

    def sample(*inputs: Tensor) -> Samples:
        exact = peer(inputs[0].double(), *map(slices.widened, inputs[1:]))
        results = ours(*inputs), peer(*inputs), exact
        return Samples(*(each.flatten()[::_STEP] for each in results))

    return Case(
        words.label,
        ours,
        peer,
        lambda device: [each.make(device) for each in operands],
        (Stage(0, moved_bytes),),
        sample=sample,
        measure=bandwidth.traffic_share_row,
    )


PARSERS = {
    _ADD: add_case,
    _ARANGE: arange_case,
    _POLYNOMIAL: polynomial_case,
    _MIXUP: mixup_case,
    _EXPRESSION: expression_case,
}
