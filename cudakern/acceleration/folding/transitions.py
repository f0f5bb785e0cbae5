"""The models' transitions, which differ in their masks, their residuals and their dtypes."""

from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration.folding.accelerated import trial_pairs
from cudakern.acceleration.folding.flagged import Flagged, Given, drops_out
from cudakern.acceleration.folding.layouts import Parts
from cudakern.ops.transition.op import TRANSITION


class AnyTransition(Flagged):
    """A layout gives the norm, the projection up, the gate if there is one, and the one down."""

    NAMED = "Transition"

    def _read(self) -> Parts | str:
        parts = super()._read()
        if not isinstance(parts, str) and len(parts.weights) == 6:
            parts.weights[4:4] = None, None
        return parts

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return trial_pairs(parts.weights[2].shape[1])


def transform(
    x: Tensor,
    parts: Parts,
    residual: bool = False,
    inplace: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    activation = "relu" if parts.weights[4] is None else "silu"  # in each of the models
    options = activation, parts.eps, None, residual, inplace
    return TRANSITION.call_or_overwrite(x, *parts.weights, mask, *options)


class BoltzTransition(AnyTransition):
    LAYOUTS = (("norm", "fc2", "fc1", "silu", "fc3"),)
    INPUTS = ("x",)

    def _run(self, parts: Parts, given: Given, x: Tensor) -> Any:
        return transform(x, parts)


class ProtenixTransition(AnyTransition):
    LAYOUTS = (("layernorm1", "linear_no_bias_b", "linear_no_bias_a", "linear_no_bias"),)
    INPUTS = ("x",)

    def _run(self, parts: Parts, given: Given, x: Tensor) -> Any:
        y = transform(x, parts)
        return y if self.training else y.to(x.dtype)


_RELU_LAYER = (".layers", ".layers.0", ".layers.0.0", ".layers.0.1", ".linear_out")


class MaskedTransition(AnyTransition):
    """OpenFold's and OpenFold3's."""

    LAYOUTS = (
        ("layer_norm", "linear_1", "relu", "linear_2"),
        (
            "layer_norm",
            "swiglu",
            "swiglu.linear_b",
            "swiglu.linear_a",
            "swiglu.swish",
            "linear_out",
        ),
        ("layer_norm", *(f"transition_mlp{each}" for each in ("", *_RELU_LAYER))),
    )
    INPUTS = ("x mask", "z mask", "m mask")
    OPTIONS = ("ckpt_chunk_size",)

    def _run(self, parts: Parts, given: Given, x: Tensor, mask: Tensor | None) -> Any:
        y = transform(x, parts)
        if mask is not None:
            y = y * mask.unsqueeze(-1)
        if given.get("ckpt_chunk_size") is not None:
            return y.to(x.dtype)
        return y.to(torch.promote_types(x.dtype, y.dtype)) if mask is None else y


class EsmFoldTransition(AnyTransition):
    NAMED = "ResidueMLP"
    LAYOUTS = (("mlp", *(f"mlp.{index}" for index in range(5))),)
    INPUTS = ("x",)

    def _run(self, parts: Parts, given: Given, x: Tensor) -> Any:
        return None if drops_out(parts) else transform(x, parts, True)


class EsmFold2Transition(AnyTransition):
    LAYOUTS = (("norm", "mlp", "mlp.gate_up_proj", "mlp.activation_fn", "mlp.down_proj"),)
    INPUTS = ("hidden_states",)

    def _read(self) -> Parts | str:
        if isinstance(parts := super()._read(), str):
            return parts
        gate, up = parts.weights[2].chunk(2)
        gate_bias, up_bias = (None, None) if parts.weights[3] is None else parts.weights[3].chunk(2)
        parts.weights[2:6] = up, up_bias, gate, gate_bias
        return parts

    def _run(self, parts: Parts, given: Given, x: Tensor) -> Any:
        return transform(x, parts, True)


UPDATES = BoltzTransition, ProtenixTransition, MaskedTransition
"""Those that leave the residual add to their block."""
TRANSITIONS = *UPDATES, EsmFoldTransition, EsmFold2Transition
