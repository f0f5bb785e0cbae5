"""The formulas for `FlopCounterMode`. A model counts the same on our ops as on PyTorch's.

So only products count, at 2 for each multiply and add, and what a backward pass recomputes does
not. A formula takes the result's shape as `out`, and the schema's arguments by name, with shapes
for tensors.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from cudakern.dispatch.after_import import after_import
from cudakern.dispatch.operator import OPERATORS

Shape = Sequence[int]
Formula = Callable[..., int]


def register() -> None:
    """The counter's module imports Triton, which would take much of our import's time."""
    after_import("torch.utils.flop_counter", _register)


def _product(out: Shape, a: Shape, **_: Any) -> int:
    """A grouped product counts all its rows, since only kernels read the offsets."""
    return 2 * math.prod(out) * a[-1]


def _grouped_weight_grad(a: Shape, grad: Shape, **_: Any) -> int:
    return 2 * math.prod(a) * grad[-1]


def _convolution(out: Shape, x: Shape, weight: Shape, transposed: bool, **_: Any) -> int:
    return 2 * x[0] * math.prod((x if transposed else out)[2:]) * math.prod(weight)


def _conv_weight_grad(
    aten_formula: Formula, out: Shape, grad: Shape, x: Shape, **named: Any
) -> int:
    """By PyTorch's formula, which counts every pair of channels, even of different groups."""
    options = named["stride"], named["padding"], named["dilation"], False, None, named["groups"]
    return aten_formula(
        grad, x, out, None, *options, (False, True, False), out_val=(None, out, None)
    )


def _layers(weights: Sequence[str], x: Shape, **named: Any) -> int:
    """Each row of `x` is multiplied by each of these weights that is given."""
    size = sum(math.prod(named[name]) for name in weights if named[name] is not None)
    return 2 * math.prod(x[:-1]) * size


_linear = partial(_layers, ["weight"])
_gated_pair = partial(_layers, ["gate_weight", "up_weight"])
_project = partial(_layers, ["p_in_weight", "g_in_weight", "p_b_weight", "g_b_weight"])
_output_stage = partial(_layers, ["p_out_weight", "g_out_weight"])


def _contraction(x: Shape, p_out_weight: Shape, **_: Any) -> int:
    return 2 * math.prod(x[:-1]) * x[-2] * p_out_weight[1]


def _trimul(**named: Any) -> int:
    return _project(**named) + _contraction(**named) + _output_stage(**named)


def _output_stage_grad(trains: bool, **named: Any) -> int:
    return (1 + trains) * _output_stage(**named)


def _project_grad(trains: bool, **named: Any) -> int:
    return 2 * _contraction(**named) + (1 + trains) * _project(**named)


def _attention(out: Shape, k: Shape, **_: Any) -> int:
    return 4 * math.prod(out) * k[-2]


def _attention_grad(out: Shape, k: Shape, wants_k_and_v: bool, **_: Any) -> int:
    return (1 + wants_k_and_v) * _attention(out, k)


def _layered_grad(forward: Formula, trains: bool, **named: Any) -> int:
    """Only the layers have a second product for their weights, but attention always has two."""
    core = 0 if named.get("q_weight") is None else _core_of_layer(**named)
    return (1 + trains) * (forward(**named) - core) + 2 * core


def _core_of_layer(x: Shape, q_weight: Shape, **_: Any) -> int:
    return 4 * math.prod(x[:-1]) * x[-2] * q_weight[0]


def _pair_bias(z: Shape, **named: Any) -> int:
    return _linear(z, **named)


def _self_attention(**named: Any) -> int:
    weights = [f"{each}_weight" for each in ("q", "k", "v", "bias", "gate", "out")]
    return _core_of_layer(**named) + _layers(weights, **named)


def _rows_attention(**named: Any) -> int:
    return _self_attention(**named | {"bias_weight": None})


def _outer_product_mean(out: Shape, m: Shape, out_weight: Shape, **named: Any) -> int:
    outer = 2 * math.prod(out[:-1]) * out_weight[1] * (m[-3] + out[-1])
    return outer + _layers(["a_weight", "b_weight"], m, **named)


def _pair_weighted_averaging(m: Shape, z: Shape, **named: Any) -> int:
    average: int = 2 * math.prod(m[:-1]) * m[-2] * named["value_weight"][0]
    of_m = _layers(["value_weight", "gate_weight", "out_weight"], m, **named)
    return average + of_m + _layers(["bias_weight"], z, **named)


_transition = partial(_layers, ["up_weight", "gate_weight", "down_weight"])


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("matmul", "scaled_mm", "grouped_mm"), _product),
    "grouped_weight_grad": _grouped_weight_grad,
    **dict.fromkeys(("linear", "fused_linear", "fused_linear_training"), _linear),
    **dict.fromkeys(("gated_linear", "gated_linear_training"), _linear),
    **dict.fromkeys(("gated_pair", "gated_pair_training"), _gated_pair),
    **{
        f"conv{kind}{dims}d": partial(_convolution, transposed=bool(kind))
        for kind in ("", "_transpose")
        for dims in (1, 2, 3)
    },
    "conv_batch_norm": _convolution,
    # Each pass counts at its last stage. `trimul_project` and `trimul_product` count nothing
    # themselves: a backward pass may repeat them, and the product sees only padded planes.
    **dict.fromkeys(("trimul", "trimul_training", "trimul_emit"), _trimul),
    **dict.fromkeys(("trimul_dropout", "trimul_emit_dropout"), _trimul),
    **dict.fromkeys(("trimul_emit_grad", "trimul_emit_dropout_grad"), _output_stage_grad),
    "trimul_project_grad": _project_grad,
    "triangle_attention": _attention,
    "triangle_attention_grad": _attention_grad,
    **dict.fromkeys(
        ("triangle_self_attention", "triangle_self_attention_training"), _self_attention
    ),
    "triangle_self_attention_rows": _rows_attention,
    "triangle_self_attention_rows_training": _rows_attention,
    "triangle_self_attention_rows_grad": partial(_layered_grad, _rows_attention),
    "triangle_self_attention_grad": partial(_layered_grad, _self_attention),
    "transition": _transition,
    "transition_grad": partial(_layered_grad, _transition),
    "pair_bias": _pair_bias,
    "pair_bias_grad": partial(_layered_grad, _pair_bias),
    "outer_product_mean": _outer_product_mean,
    "pair_weighted_averaging": _pair_weighted_averaging,
}


def _register(counter: Any) -> None:
    aten_formula = counter.flop_registry[torch.ops.aten.convolution_backward]
    formulas = FORMULAS | {"conv_weight_grad": partial(_conv_weight_grad, aten_formula)}
    for name, formula in formulas.items():
        count = partial(_count, OPERATORS[name], formula)
        counter.register_flop_formula(getattr(torch.ops.cudakern, name))(count)


def _count(operator: Any, formula: Formula, *arguments: Any, out_shape: Any, **named: Any) -> int:
    out = out_shape if operator.result_count == 1 else out_shape[0]
    positional = dict(zip(operator.Arguments._fields, arguments, strict=False))
    return formula(out=out, **positional, **named)
