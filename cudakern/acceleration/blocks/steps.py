"""The steps of a known block, and what each of a model's layers does among them.

A step is one of these records, a module, a function of one tensor, or None, which does nothing.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.acceleration import layers, plans
from cudakern.compat import is_exporting
from cudakern.nn.bypass import may_bypass
from cudakern.nn.conversion import home_of


class Fork(NamedTuple):
    """Keeps the present value, or `value`, for the matching `Join`."""

    value: Tensor | None = None


class Join(NamedTuple):
    """`combine(x, shortcut(kept))`."""

    combine: Callable[[Any, Any], Any] = operator.add
    shortcut: Any = None


def add_to_kept(x: Tensor, kept: Tensor) -> Tensor:
    """Unlike `x + kept`, it has the layout of `kept`."""
    return kept + x


class Gate(NamedTuple):
    """`activation(gate(x)) * up(x)`. Without `up`, the two are the halves of `gate(x)`."""

    gate: Any
    activation: Any
    up: Any = None


class AnyLayout(NamedTuple):
    """A function whose values do not depend on its input's strides."""

    function: Callable[[Tensor], Tensor]


FORK, ADD, ADD_IN_PLACE, ADD_TO_KEPT = Fork(), Join(), Join(operator.iadd), Join(add_to_kept)

LIBRARIES = "torch.", "torchvision.", "timm.", "transformers."
_TORCH, _TIMM, _HF = "torch.nn.modules.", "timm.layers.", "transformers.activations."
_CLASSES = {  # by role; an activation's is its name in our ops
    "nothing": [_TORCH + "linear.Identity", _HF + "LinearActivation"],
    "sequence": [_TORCH + "container.Sequential"],
    "norm": [_TORCH + "batchnorm._BatchNorm"],
    "norm and activation": [_TIMM + "norm_act.BatchNormAct2d"],
    "frozen norm": ["torchvision.ops.misc.FrozenBatchNorm2d"],
    "dropout": [f"{_TORCH}dropout.Dropout{each}" for each in ("", "1d", "2d", "3d")],
    "stochastic depth": ["torchvision.ops.stochastic_depth.StochasticDepth"],
    "drop path": [_TIMM + "drop.DropPath"],
    "max pool": [_TORCH + "pooling.MaxPool2d"],
    "any layout": [
        *(f"{_TORCH}pooling.{each}Pool2d" for each in ("Avg", "AdaptiveAvg")),
        *(f"{_TORCH}activation.{each}" for each in ("Hardsigmoid", "LeakyReLU", "Mish")),
        _TORCH + "padding._ConstantPadNd",
    ],
    "other": [  # they are called as they are, but a plan may stand for that
        *(_TORCH + each for each in ("normalization.LayerNorm", "normalization.GroupNorm")),
        *(_TORCH + each for each in ("activation.Tanh", "flatten.Flatten")),
        "torchvision.ops.misc.Permute",
    ],
    "relu": [_TORCH + "activation.ReLU"],
    "hardtanh": [_TORCH + "activation.Hardtanh"],
    "hardswish": [_TORCH + "activation.Hardswish"],
    "either gelu": [_TORCH + "activation.GELU"],
    "gelu": [_TIMM + "activations.GELU"],
    "gelu_tanh": [
        _TIMM + "activations.GELUTanh",
        *(_HF + each for each in ("NewGELUActivation", "FastGELUActivation")),
    ],
    "function": [_HF + "GELUActivation", _HF + "GELUTanh"],
    "silu": [_TORCH + "activation.SiLU", _HF + "SiLUActivation"],
    "quick_gelu": [_HF + "QuickGELUActivation", _TIMM + "activations.QuickGELU"],
    "sigmoid": [_TORCH + "activation.Sigmoid", _TIMM + "activations.Sigmoid"],
}
_CALL = torch.nn.Module.__call__

ROLES: dict[object, str] = {
    layers.ConvertedLinear.forward: "linear",
    layers.ConvertedTransposedLinear.forward: "linear",
    layers.ConvertedConvolution.forward: "conv",
    layers.ConvertedMaxPool.forward: "max pool",
}
"""By a class's `forward`."""


def role_of(step: Any) -> str:
    """What a step does with its present settings. "other" is for one that must simply be called."""
    kind = type(step)
    if not isinstance(step, torch.nn.Module):
        return _role_of_function(step)
    role = ROLES.get(getattr(kind, "forward", None), "other")  # a scripted class has none
    if role == "other" or not may_bypass(step):
        return "other"
    # torch.fx replaces `__call__`, and must see each layer. `torch.export` does too, and need not.
    if kind.__call__ is not _CALL and not (
        is_exporting() and kind.__call__ is torch.nn.Module.__call__
    ):
        return "other"
    settings: Any = step
    if role == "dropout":  # its random numbers follow the strides
        return "other" if step.training and settings.p else "nothing"
    if role in ("stochastic depth", "drop path"):
        rate = settings.p if role == "stochastic depth" else settings.drop_prob
        return "any layout" if step.training and rate else "nothing"
    if role == "max pool":
        return "other" if settings.return_indices else "any layout"
    if role == "hardtanh":
        return "relu6" if settings.min_val == 0 and settings.max_val == 6 else "any layout"
    if role == "either gelu":
        return "gelu_tanh" if settings.approximate == "tanh" else "gelu"
    return _role_of_function(settings.act) if role == "function" else role


def _role_of_function(step: Any) -> str:
    if step is None:
        return "nothing"
    if isinstance(step, tuple):
        return "any layout" if type(step) is AnyLayout else type(step).__name__
    if step is F.relu or step is torch.relu_:
        return "relu"
    if step is F.gelu:
        return "gelu"
    is_partial = getattr(step, "func", None) is F.gelu
    return "gelu_tanh" if is_partial and step.keywords == {"approximate": "tanh"} else "other"


def learn_roles() -> None:
    """Those of the libraries that are imported by now. A patched `forward` has none."""
    for role, paths in _CLASSES.items():
        for path in paths:
            module, _, name = path.rpartition(".")
            kind = getattr(sys.modules.get(module), name, None)
            if kind is not None and home_of(kind.forward) == f"{path}.forward":
                ROLES[kind.forward] = role
                _allow_plans(kind, kind.forward)


def _allow_plans(kind: type[torch.nn.Module], forward: object) -> None:
    is_overlay = "_original" in vars(kind)
    if kind.forward is forward and kind.__module__.startswith(LIBRARIES) and not is_overlay:
        plans.allow(kind)
        for each in kind.__subclasses__():
            _allow_plans(each, forward)
