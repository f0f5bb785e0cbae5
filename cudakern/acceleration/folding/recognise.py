"""Recognises a folding model's layer or block by its sublayers, its signature and its results."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from cudakern import compat
from cudakern.acceleration.folding import layouts, probe
from cudakern.acceleration.folding.accelerated import (
    Accelerated,
    Wrapper,
    accelerated_class,
    is_named,
    parameters_taken,
)
from cudakern.acceleration.folding.attention import ATTENTIONS
from cudakern.acceleration.folding.blocks import BLOCKS
from cudakern.acceleration.folding.confidence import CONFIDENCE
from cudakern.acceleration.folding.denoiser_layers import DENOISER_LAYERS
from cudakern.acceleration.folding.msa import MSA_LAYERS
from cudakern.acceleration.folding.pair_track import PairTrack
from cudakern.acceleration.folding.sampling import SAMPLING
from cudakern.acceleration.folding.transitions import TRANSITIONS
from cudakern.acceleration.folding.trimul import TRIMULS
from cudakern.nn.conversion import home_of
from cudakern.nn.overlay import Overlay, refusal

CONVENTIONS: tuple[type[Accelerated], ...] = (
    *(*TRIMULS, *DENOISER_LAYERS, *ATTENTIONS, *TRANSITIONS),
    *(*MSA_LAYERS, *BLOCKS, *SAMPLING, *CONFIDENCE),
)

_MAY_DIFFER = {"__init__", "__setstate__", "reset_parameters", "extra_repr"}


def convert_folding(
    module: torch.nn.Module, conventions: Sequence[type[Accelerated]] = CONVENTIONS
) -> bool | str:
    """Put it on our kernels in place. Returns True, a reason not to, or False for any other kind.

    A block's layers must be converted first.
    """
    if isinstance(module, Overlay) or not compat.children_of(module):
        return False
    kind = type(module)
    alike = [(each, x) for each in conventions if (x := each._layout_of(module)) is not None]
    if not alike:
        return False
    fits = [pair for pair in alike if pair[0]._takes(kind.forward)]
    convention, layout = (fits or alike)[0]
    is_replaced = not issubclass(convention, Wrapper)
    if reason := (is_replaced and _customisation(module, convention)) or refusal(kind):
        return reason
    if not fits:
        names = ", ".join(each.name for each in parameters_taken(kind.forward))
        return f"forward({names}) is not the signature of a known model"
    accelerated = accelerated_class(kind, convention, layout)
    if is_replaced and (
        reason := _obstacle(module, accelerated) or probe.disagreement(module, accelerated)
    ):
        return reason
    # The object stays the same, and so do its parameters, hooks, and every reference to it.
    module.__class__ = accelerated
    return True


def _customisation(module: torch.nn.Module, convention: type[Accelerated]) -> str | None:
    """Describes an overridden or patched method, which may do more than the probe can detect."""
    kind = type(module)
    owners = [base for base in kind.__mro__ if _defines(base, "forward")]
    if not owners:
        return "it has no forward"
    if issubclass(convention, PairTrack):  # some models derive one kind of block from another
        owners = [x for x in owners if is_named(x, convention.NAMED)] or owners
    owner = owners[-1]
    bases = [base for base in owner.__mro__ if base is not torch.nn.Module]
    methods = {name for base in bases for name, x in vars(base).items() if inspect.isfunction(x)}
    for name in sorted(methods - _MAY_DIFFER):
        if name in vars(module):
            return f"its {name} was replaced"
        # An abstract method has one implementation, and any other has none beside its own.
        overrides = [x for x in kind.__mro__ if _defines(x, name) and x not in bases]
        if len(overrides) > (not any(_defines(base, name) for base in bases)):
            return f"{kind.__name__} has its own {name}"
    forward = vars(owner)["forward"]
    if home_of(forward).startswith("transformers.modeling_layers."):  # which only checkpoints it
        forward = forward.__wrapped__
    if hasattr(forward, "__wrapped__") or forward.__qualname__ != f"{owner.__qualname__}.forward":
        return f"the forward of {owner.__name__} was replaced"
    return None


def _defines(base: type, name: str) -> bool:
    method = vars(base).get(name)
    is_concrete = inspect.isfunction(method) and not getattr(method, "__isabstractmethod__", False)
    return is_concrete and base is not torch.nn.Module


def _obstacle(module: torch.nn.Module, accelerated: Any) -> str | None:
    """Describes a parameter, sublayer, hook or setting that our code would ignore."""
    stand_in = object.__new__(accelerated)
    vars(stand_in).update(vars(module))
    if isinstance(parts := stand_in._read(), str):
        return parts
    packages = {_package_of(accelerated._replaced), "torch", "einops", "cudakern"}
    for path, each in module.named_modules(remove_duplicate=False):
        child = path.partition(".")[0]
        # The trial would call these two, and they are not the model's code.
        if path and compat.is_customised(each):
            return layouts.customised(path, each)
        if child in accelerated.CALLED and _package_of(type(each).forward) not in packages:
            return f"its {path} is a {type(each).__name__}"
        if child in (*accelerated.LAYERS, *accelerated.CALLED):
            continue
        if path and path not in accelerated._layout and type(each) is not torch.nn.Sigmoid:
            return f"it also has {path}"
        if path and (precision := getattr(each, "precision", None)) is not None:
            return f"its {path} is pinned to {precision}"
        if not path or compat.children_of(each):
            for name, _ in (*each.named_parameters(path, False), *each.named_buffers(path, False)):
                if name not in accelerated.OWN_PARAMETERS:
                    return f"it also has {name}"
    return None


def _package_of(function: Any) -> str:
    return home_of(function).partition(".")[0]
