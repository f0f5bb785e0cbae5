"""Random calls of the four ops, with NaN around each tensor."""

import pytest
import torch

from tests.fixtures.calls import SETTINGS
from tests.fixtures.guards import guarded_copy
from tests.pairwise.oracle import CORE, LAYER, OPS, PAIR_BIAS, TRANSITION

every_op = pytest.mark.parametrize("op", OPS)
_MAIN = ("x", "q", "k", "v")


def random_call(op, device, setting="bf16", n=21, batch=(2,), **keywords):
    """`keywords` are the op's sizes, as below, or else override any of the call.

    The core's bias has the dtype of the setting's parameters.
    """
    dtype, weight_dtype, options = SETTINGS[setting]
    shapes, keywords = _SHAPES[op](n, batch, **keywords)
    call = {"op": op}
    for name, shape in shapes.items():
        if name == "mask":
            call[name] = guarded_copy((torch.rand(shape, device=device) < 0.8).to(dtype))
            continue
        mean, std = (1, 0.3) if name == "norm_weight" else (0, 0.5 if len(shape) == 1 else 1)
        std *= shape[1] ** -0.5 if name.endswith("weight") and len(shape) == 2 else 1
        each = torch.empty(shape, dtype=dtype if name in _MAIN else weight_dtype, device=device)
        call[name] = guarded_copy(each.normal_(mean, std))
    return call | options | keywords


def without_extras(call):
    """With no mask, no bias of a layer, and no gain of the norm."""
    kept = ["bias"] * (call["op"] == CORE)
    return {
        name: each
        for name, each in call.items()
        if name in kept or not name.endswith(("bias", "mask", "norm_weight"))
    }


def with_dropout(call):
    """The call of a triangle layer with each model's kind of dropout mask, and a residual."""
    x = call["x"]
    *batch, rows, n, c = x.shape
    shapes = {
        "by rows": (*batch, 1, n, c),
        "by columns": (rows, 1, c),
        "whole rows": (*batch, rows, 1, 1),
    }
    kept = {name: torch.rand(shape, device=x.device) < 0.75 for name, shape in shapes.items()}
    masks = {name: guarded_copy(each.to(x.dtype) * 1.25) for name, each in kept.items()}
    return {name: call | {"dropout_mask": each, "residual": True} for name, each in masks.items()}


def _core(n, batch, /, width=32, heads=2, rows=3, keys=None, **rest):
    (b,), keys = batch or (1,), n if keys is None else keys
    shapes = {"q": (b, rows, heads, n, width)} | dict.fromkeys("kv", (b, rows, heads, keys, width))
    return shapes | {"bias": (b, 1, heads, n, keys), "mask": (b, rows, 1, 1, keys)}, rest


def _layer(n, batch, /, width=128, heads=4, head_width=32, **rest):
    h = heads * head_width
    shapes = {"x": (*batch, n, n, width), "mask": (*batch, n, n), "bias_weight": (heads, width)}
    shapes |= {f"{name}_weight": (h, width) for name in "qkv"}
    return shapes | _with_biases(norm_=(width,), gate_=(h, width), out_=(width, h)), rest


def _transition(n, batch, /, width=128, hidden=None, height=None, gated=True, masked=False, **rest):
    h = hidden or 4 * width
    shapes = _with_biases(norm_=(width,), up_=(h, width), down_=(height or width, h))
    shapes |= _with_biases(gate_=(h, width)) if gated else {}
    shapes |= {"mask": (*batch, n, n)} if masked else {}
    return {"x": (*batch, n, n, width)} | shapes, rest


def _pair_bias(n, batch, /, width=128, heads=16, columns=None, **rest):
    shapes = {"x": (*batch, n, n if columns is None else columns, width)}
    return shapes | _with_biases(norm_=(width,), **{"": (heads, width)}), rest


def _with_biases(**weights):
    shapes = {f"{prefix}weight": shape for prefix, shape in weights.items()}
    return shapes | {f"{prefix}bias": shape[:1] for prefix, shape in weights.items()}


_SHAPES = {CORE: _core, LAYER: _layer, TRANSITION: _transition, PAIR_BIAS: _pair_bias}
