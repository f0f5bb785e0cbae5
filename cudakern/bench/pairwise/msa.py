"""A call of one of the MSA module's ops against eager PyTorch."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from cudakern.bench import precisions, training
from cudakern.bench.case import Case, Inputs, Samples, Stage, calling
from cudakern.bench.words import Words
from cudakern.ops.msa.outer_product_mean import outer_product_mean
from cudakern.ops.msa.pair_weighted_averaging import pair_weighted_averaging

_C, _PAIR_C, _HEADS = 64, 128, 8
_CHECKED_LENGTH = 128  # float64 has the whole outer product

Shapes = dict[str, tuple[int, ...]]


def _mean(m: Tensor, mask: Tensor, *weights: Tensor) -> Tensor:
    normal = layer_norm(m.to(weights[0].dtype), m.shape[-1:])
    a, b = (linear(normal, each) * mask.unsqueeze(-1) for each in weights[:2])
    outer = torch.einsum("sic,sjd->ijcd", a, b).flatten(-2)
    present = mask.to(outer.dtype)
    return linear(outer, weights[2]) / (present.T @ present).clamp(min=1).unsqueeze(-1)


def _average(m: Tensor, mask: Tensor, z: Tensor, *weights: Tensor) -> Tensor:
    m, z = (layer_norm(x.to(weights[0].dtype), x.shape[-1:]) for x in (m, z))
    logits = linear(z, weights[0]).permute(2, 0, 1)
    w = logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(-1)
    o = torch.einsum("hij,sjhd->sihd", w, linear(m, weights[1]).unflatten(-1, (_HEADS, -1)))
    return linear(linear(m, weights[2]).sigmoid() * o.flatten(-2), weights[3])


def _shapes_of_mean(s: int, n: int, d: int) -> Shapes:
    weights: Shapes = {"a_weight": (d, _C), "b_weight": (d, _C), "out_weight": (_PAIR_C, d * d)}
    return {"m": (s, n, _C), "mask": (s, n), **weights}


def _shapes_of_average(s: int, n: int, d: int) -> Shapes:
    shapes: Shapes = {"m": (s, n, _C), "mask": (n, n), "z": (n, n, _PAIR_C)}
    shapes["bias_weight"] = _HEADS, _PAIR_C
    shapes |= dict.fromkeys(("value_weight", "gate_weight"), (_HEADS * d, _C))
    return shapes | {"out_weight": (_C, _HEADS * d)}


class _Kind(NamedTuple):
    ours: Callable[..., Tensor]
    eager: Callable[..., Tensor]
    shapes: Callable[[int, int, int], Shapes]
    products: Callable[[int, int, int], int]


_KINDS = {
    "outer-product": _Kind(
        *(outer_product_mean, _mean, _shapes_of_mean),
        lambda s, n, d: n * n * d * d * (s + _PAIR_C) + 2 * s * n * d * _C,
    ),
    "pair-averaging": _Kind(
        *(pair_weighted_averaging, _average, _shapes_of_average),
        lambda s, n, d: _HEADS * n * (s * d * (n + 3 * _C) + n * _PAIR_C),
    ),
}
_GRAMMARS = {
    name: f"{name}:N[,m1024][,d32][,{'|'.join(precisions.SETTINGS)}][,train]" for name in _KINDS
}


def case(text: str) -> Case:
    """`m` is the MSA's depth, and `d` the width of a and b, or of each of 8 heads."""
    name = text.lower().partition(":")[0]
    kind, words = _KINDS[name], Words(text, _GRAMMARS[name])
    (n,), (s,) = words.sizes("length", {1}), words.option("msa depth", [1024])
    (d,), setting = words.option("dimension", [32]), words.one_of(precisions.SETTINGS) or "bf16"
    trains, (dtype, weight_dtype) = words.flag("train"), precisions.SETTINGS[setting]
    words.finish()
    names = [*kind.shapes(s, n, d)]

    def make_inputs(length: int, device: str) -> Inputs:
        def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
            if name == "mask":
                return torch.rand(shape, device=device) < 0.9
            if name.endswith("weight"):
                return torch.randn(shape, dtype=weight_dtype, device=device).mul(shape[1] ** -0.5)
            return torch.randn(shape, dtype=dtype, device=device)

        return [tensor(*each) for each in kind.shapes(s, length, d).items()]

    def bind(m: Tensor, *rest: Tensor) -> partial[Tensor]:
        return partial(kind.ours, m, **dict(zip(names[1:], rest, strict=True)))

    def sample(m: Tensor, *_: Any) -> Samples:
        inputs = checked(m.device.type)
        exact = kind.eager(*map(training.widened, inputs))
        return Samples(bind(*inputs)(), kind.eager(*inputs), exact)

    def upstream(m: Tensor) -> Tensor:
        shape = (m.shape[1], m.shape[1], _PAIR_C) if name == "outer-product" else m.shape
        return torch.randn(shape, device=m.device).to(narrow)

    checked = partial(make_inputs, min(n, _CHECKED_LENGTH))
    narrow = torch.bfloat16 if setting == "autocast" else dtype
    flops = 2 * (3 if setting == "fp32" else 1) * kind.products(s, n, d)
    forward = Case(
        words.label,
        calling(bind),
        kind.eager,
        partial(make_inputs, n),
        (Stage(flops, (s * n * _C + n * n * _PAIR_C) * narrow.itemsize),),
        global_state=partial(precisions.global_state, setting),
        bind=bind,
        sample=sample,
    )
    if not trains:
        return forward
    forward = dataclasses.replace(forward, has_floor=False)
    return training.case(forward, kind.eager, upstream, False, names.index("mask"), checked)


PARSERS = dict.fromkeys(_GRAMMARS.values(), case)
