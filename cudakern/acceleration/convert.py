"""`accelerate` and `restore`, which change nothing but the classes of a model's modules."""

import functools
import logging
from collections import Counter
from typing import Any, TypeVar

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.parametrize import is_parametrized

from cudakern.acceleration import folding, fsdp, layers, plans
from cudakern.acceleration.blocks import known
from cudakern.acceleration.blocks.steps import learn_roles
from cudakern.compat import ConvNd, children_of, parameters_of
from cudakern.nn.max_pool import MaxPool2d
from cudakern.nn.overlay import Overlay, overlay_class, rebased, refusal

_log = logging.getLogger("cudakern")
_Model = TypeVar("_Model", bound=torch.nn.Module)

_OPS: dict[str | None, tuple[str, ...]] = {
    None: ("linear", "conv", "max_pool", "folding"),
    **{op: (op,) for op in ("linear", "conv", "max_pool", "trimul", "folding")},
}


def accelerate(model: _Model, *, only: str | None = None) -> _Model:
    """Put the layers and the known blocks of `model` on our kernels, in place, and return it.

    Each call of a layer takes our op where that is faster, and otherwise the layer's own code.
    `only` limits this to "linear", "conv", "max_pool" or "trimul" layers, or to all the layers and
    blocks of a "folding" model. Parameters, `state_dict` keys, hooks and tied weights stay as they
    are. `report` tells what was done.
    """
    check_model("accelerate", model)
    if not (only is None or isinstance(only, str)) or only not in _OPS:
        accepted = ", ".join(f'"{op}"' for op in _OPS if op)
        raise ValueError(f"accelerate: only is {only!r}; it must be {accepted} or None")
    for name, reason in convert(model, only).items():
        _log.info("accelerate left %s alone: %s", name or "the model", reason)
    counts = Counter(is_block(x) for x in model.modules() if isinstance(x, Overlay))
    _log.info("accelerate converted %d layers and %d blocks", counts[False], counts[True])
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    check_model("restore", model)
    for module in model.modules():
        if isinstance(module, Overlay):
            module.__class__ = _without_overlay(type(module))
    return model


def check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model is a {type(model).__name__}; it must be a nn.Module")


def convert(model: torch.nn.Module, only: str | None) -> dict[str, str]:
    """Gives the reason for each module of a kind that we convert, but that was left alone."""
    reasons, ops = {}, _OPS[only]
    learn_roles()
    with fsdp.unsharded_view(model):
        modules = [x for x in model.named_modules() if not isinstance(x[1], torch.jit.ScriptModule)]
        conventions = (
            folding.CONVENTIONS if "folding" in ops else folding.TRIMULS * ("trimul" in ops)
        )
        for name, module in modules[::-1]:  # a block follows its layers
            if isinstance(outcome := folding.convert_folding(module, conventions), str):
                reasons[name] = outcome
        in_folding = folding_sublayers(model)
        for name, module in modules[::-1]:
            reason = None if isinstance(module, Overlay) else _convert(module, ops)
            if reason and module not in in_folding:
                reasons[name] = reason
    return {name: reasons[name] for name, _ in modules if name in reasons}


def folding_sublayers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules whose work an accelerated layer of a folding model does."""
    found = [x for x in model.modules() if isinstance(x, folding.Accelerated) and not is_block(x)]
    return {each for layer in found for each in layer.modules() if each is not layer}


def is_block(module: torch.nn.Module) -> bool:
    return isinstance(module, (known.Block, folding.PairTrack, folding.Wrapper))


def new_accelerated(original: type[torch.nn.Module]) -> Any:
    """An uninitialised instance of a converted layer or a known block, whose state pickle sets."""
    found = _accelerated_class(original)
    return object.__new__(found if isinstance(found, type) else original)


def _accelerated_class(kind: type[torch.nn.Module]) -> type[Overlay] | str | None:
    """Or why there is none; or None for a class that we have nothing to do with."""
    constructor, mixins = (new_accelerated, (kind,)), layers.mixins_for(kind)
    members = layers.members_for(kind) if mixins else known.members_for(kind)
    if not isinstance(members, dict):
        if issubclass(kind, (torch.nn.Linear, torch.nn.MaxPool2d, ConvNd)):
            return None if kind is MaxPool2d else "we have no op for its forward"
        return members
    if issubclass(kind, (LazyModuleMixin, NonDynamicallyQuantizableLinear)):
        is_lazy = issubclass(kind, LazyModuleMixin)
        return "it is lazy, so call the model first" if is_lazy else "its owner reads its weights"
    if reason := refusal(kind):
        return reason
    made: Any = overlay_class(kind, mixins or (known.Block,), constructor, **members)
    _register(made)
    return made  # type: ignore[no-any-return]


@functools.cache
def _register(made: Any) -> None:
    learn_roles()  # a new class of blocks comes with new classes of layers
    if issubclass(made, known.Block):
        known.register(made)
    else:
        plans.allow(made, made._pins)


def _convert(module: torch.nn.Module, ops: tuple[str, ...]) -> str | None:
    """Converts the module if it can, or gives a reason that is worth telling."""
    kind = type(module)
    found = _accelerated_class(kind)
    if found is None or not _is_concerned(module, ops):
        return None
    if is_parametrized(module):
        return "it is parametrised"
    if "forward" in vars(module):
        return "its forward was replaced"
    if isinstance(found, str):
        return found
    module.__class__ = found
    return None


def _is_concerned(module: torch.nn.Module, ops: tuple[str, ...]) -> bool:
    """Whether it is a layer of one of these ops, or a block that has one to fuse."""
    if mixins := layers.mixins_for(type(module)):
        return mixins[0].OP in ops
    if not children_of(module) or parameters_of(module):  # a layer of another kind, or experts
        return ("conv" if isinstance(module, ConvNd) else "linear") in ops
    parts, fusable = [*module.modules()], {"linear", "conv"} & set(ops)
    if isinstance(module, torch.nn.Sequential):  # its last layer has nothing to fuse with
        *parts, last = children_of(module).values()
        parts += [last] * isinstance(last, known.Block)
    return any(
        each.OP in fusable if isinstance(each, layers.Converted) else isinstance(each, known.Block)
        for each in parts
    )


def _without_overlay(kind: type) -> type:
    """FSDP and parametrisations derive a class of their own from the one that a module has."""
    if "_original" in vars(kind) or not issubclass(kind, Overlay):
        original: type = vars(kind).get("_original", kind)
        return original
    return rebased(kind, tuple(map(_without_overlay, kind.__bases__)))
