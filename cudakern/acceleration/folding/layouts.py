"""Where each model keeps the op's weights, and how a call reads them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.compat import ORDINARY_TYPES, children_of, parameters_of
from cudakern.dispatch.checks import FLOATS, is_dtensor
from cudakern.nn.bypass import may_bypass
from cudakern.ops.trimul.call import PARAMETER_NAMES

Layout = tuple[str, ...]
"""The names of a layer's sublayers, in the order of the op's parameters."""

_SHARED = ("layer_norm_out", "linear_z", "linear_g")
SEPARATE = ("layer_norm_in", "linear_a_p", "linear_a_g", *_SHARED, "linear_b_p", "linear_b_g")
FUSED = ("layer_norm_in", "linear_ab_p", "linear_ab_g", *_SHARED)
BOLTZ = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
BUNDLED = ("norm_start", "proj_bundle", "norm_mix", "proj_emit", "proj_gate")
"""`proj_bundle` holds p_in over g_in."""

# The models' own classes, which differ from PyTorch's in their initialisers and casts alone.
_KNOWN_CLASSES = frozenset(
    {
        *("Linear", "EsmFoldLinear", "OpenfoldLinear"),
        *("LayerNorm", "EsmFold2LayerNorm", "OpenFoldLayerNorm", "FusedLayerNorm"),
    }
)


class Parts(NamedTuple):
    weights: list[Tensor | None]
    eps: float

    @property
    def p_out_weight(self) -> Any:
        return self.weights[PARAMETER_NAMES.index("p_out_weight")]


def read(layer: torch.nn.Module, layout: Layout) -> Parts | str:
    """The layer's current weights, or the reason why the op would differ from its forward.

    Adapters and hooks may be added at any time, so each call checks again. It reads each module's
    tables, as `Module.__getattr__` would take longer than the kernels on a short protein.
    """
    sublayers = children_of(layer)
    weights: list[Any] = []
    for name in layout:
        sublayer = sublayers.get(name)
        if sublayer is None or type(sublayer).__name__ not in _KNOWN_CLASSES:
            return f"its {name} is a {type(sublayer).__name__}"
        if not may_bypass(sublayer):
            return (
                f"its {name} has {'a replaced forward' if 'forward' in vars(sublayer) else 'hooks'}"
            )
        parameters = parameters_of(sublayer)
        if len(parameters) != 2 or "weight" not in parameters or children_of(sublayer):
            return f"its {name} is not just a weight and a bias"
        weight = parameters["weight"]
        if weight is not None:
            if type(weight) not in ORDINARY_TYPES and not _is_unsharded(weight):
                return f"the weight of its {name} is a {type(weight).__name__}"
            if weight.dtype not in FLOATS:
                return f"the weight of its {name} is {weight.dtype}"
        weights += weight, parameters.get("bias")

    is_bundled = len(layout) == len(BUNDLED)
    eps, eps_out = sublayers[layout[0]].eps, sublayers[layout[2 if is_bundled else 3]].eps
    if eps != eps_out:
        return "its two norms differ in eps"
    if is_bundled:
        p_in, g_in = weights[2].chunk(2)
        p_bias, g_bias = (None, None) if weights[3] is None else weights[3].chunk(2)
        weights[2:4] = p_in, p_bias, g_in, g_bias
    if len(layout) != len(SEPARATE):
        weights += None, None, None, None
    return Parts(weights, eps)


def _is_unsharded(weight: Any) -> bool:
    """Whether a weight of another type is a tracer's, or a replicated DTensor."""
    if torch.compiler.is_compiling():
        return True
    return is_dtensor(weight) and all(each.is_replicate() for each in weight.placements)
