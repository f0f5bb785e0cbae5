"""Where a model's layer keeps its weights, and how a call reads them."""

from typing import Any, NamedTuple

import torch

from cudakern.compat import ORDINARY_TYPES, children_of, parameters_of
from cudakern.dispatch.checks import FLOATS, is_dtensor
from cudakern.nn.bypass import may_bypass

Layout = tuple[str, ...]
"""The paths of the sublayers that our ops stand for, in the order of the ops' parameters.

A container comes before its members.
"""

# The models' own classes, which differ from PyTorch's in their initialisers and casts alone.
_WITH_WEIGHTS = (
    *("Linear", "EsmFoldLinear", "OpenfoldLinear", "BiasInitLinear"),
    *("LayerNorm", "EsmFoldLayerNorm", "EsmFold2LayerNorm", "OpenFoldLayerNorm", "FusedLayerNorm"),
)
_PATHS_BY_CLASSES = {
    "Attention EsmFoldAttention": "mha attention",
    "EsmFoldSelfAttention": "seq_attention",
    "EsmFoldPairToSequence": "pair_to_sequence",
    "Sequential EsmFold2SwiGLU": "mlp",
    "Sequential": "proj_z transition_mlp.layers.0 output_projection swish_gate",
    "ModuleList": "transition_mlp.layers",
    "ReLUTransitionLayer": "transition_mlp",
    "SwiGLU": "swiglu swish_gate.1",
    "Rearrange": "proj_z.2",
    "Sigmoid": "sigmoid mha.sigmoid attention.sigmoid output_projection.1",
    "Softmax": "softmax_w",
    "SiLU SiLUActivation": "silu swiglu.swish mlp.activation_fn",
    "ReLU": "relu mlp.2 transition_mlp.layers.0.1",
    "DropoutRowwise": "dropout_row ps_dropout_row_layer",
    "DropoutColumnwise": "dropout_col",
    "EsmFoldDropout": "row_drop col_drop",
    "Dropout": "drop mlp.4 row_drop.dropout col_drop.dropout dropout_row.dropout "
    "dropout_col.dropout ps_dropout_row_layer.dropout",
}
_WITHOUT_WEIGHTS = {
    path: tuple(classes.split())
    for classes, paths in _PATHS_BY_CLASSES.items()
    for path in paths.split()
}

Steps = tuple[tuple[str, str, str, tuple[str, ...], bool], ...]
"""For each path: itself, its parent, its last name, its classes, and whether it has weights."""


class Parts(NamedTuple):
    weights: list[Any]
    """A weight and a bias for each norm and projection."""
    sublayers: dict[str, Any]
    """By path. The layer itself is at the empty one."""
    eps: float
    """That of the first sublayer with weights, if that is a norm."""


def steps_for(layout: Layout) -> Steps:
    steps = []
    for path in layout:
        parent, _, name = path.rpartition(".")
        classes = _WITHOUT_WEIGHTS.get(path)
        if classes == ("Sequential",) and f"{path}.0" not in layout:  # Boltz has two `proj_z`s
            classes = None
        steps.append((path, parent, name, classes or _WITH_WEIGHTS, classes is None))
    return tuple(steps)


def has_path(module: torch.nn.Module, path: str) -> bool:
    name, _, rest = path.partition(".")
    child = children_of(module).get(name)
    return child is not None and (not rest or has_path(child, rest))


def read(layer: torch.nn.Module, steps: Steps) -> Parts | str:
    """The layer's current weights, or the reason why our ops would differ from its forward.

    Adapters and hooks may be added at any time, so each call checks again. It reads each module's
    tables, as `Module.__getattr__` would take longer than the kernels on a short protein.
    """
    sublayers: dict[str, Any] = {"": layer}
    weights: list[Any] = []
    eps = 0.0
    for path, parent, name, classes, has_weights in steps:
        sublayer = sublayers[path] = children_of(sublayers[parent]).get(name)
        if sublayer is None or type(sublayer).__name__ not in classes:
            return f"its {path} is a {type(sublayer).__name__}"
        if not may_bypass(sublayer):
            return customised(path, sublayer)
        if not has_weights:
            continue
        parameters = parameters_of(sublayer)
        if len(parameters) < 2:  # some norms hold what they lack as a plain attribute
            state = sublayer.__dict__  # Dynamo 2.7 cannot trace vars(), or `|` on dicts
            absent = {x: None for x in ("weight", "bias") if state.get(x, 0) is None}
            parameters = {**absent, **parameters}
        if len(parameters) != 2 or "weight" not in parameters or children_of(sublayer):
            return f"its {path} is not just a weight and a bias"
        weight = parameters["weight"]
        if weight is not None:
            if type(weight) not in ORDINARY_TYPES and not _is_unsharded(weight):
                return f"the weight of its {path} is a {type(weight).__name__}"
            if weight.dtype not in FLOATS:
                return f"the weight of its {path} is {weight.dtype}"
        if not weights:
            eps = float(getattr(sublayer, "eps", 0))
        weights += weight, parameters.get("bias")
    return Parts(weights, sublayers, eps)


def customised(path: str, sublayer: torch.nn.Module) -> str:
    return f"its {path} has {'a replaced forward' if 'forward' in sublayer.__dict__ else 'hooks'}"


def _is_unsharded(weight: Any) -> bool:
    """Whether a weight of another type is a tracer's, or a replicated DTensor."""
    if torch.compiler.is_compiling():
        return True
    return is_dtensor(weight) and all(each.is_replicate() for each in weight.placements)
