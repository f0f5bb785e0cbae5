"""Recognises a folding model's TriMul layer by its sublayers, its signature and its results."""

import inspect
from collections.abc import Callable

import torch

from cudakern import compat
from cudakern.acceleration.folding import layouts, probe
from cudakern.acceleration.folding.accelerated import Accelerated, accelerated_class
from cudakern.acceleration.folding.conventions import CONVENTIONS
from cudakern.nn.overlay import refusal

_LAYOUTS = (layouts.SEPARATE, layouts.FUSED, layouts.BOLTZ, layouts.BUNDLED)


def convert_trimul(module: torch.nn.Module) -> bool | str:
    """Put a TriMul layer on our kernels in place. Returns True, a reason not to, or False."""
    layout = next(
        (each for each in _LAYOUTS if compat.children_of(module).keys() >= set(each)), None
    )
    if layout is None or isinstance(module, Accelerated):
        return False
    if reason := _customisation(module) or _extra_member(module, layout) or refusal(type(module)):
        return reason
    signature = _signature(type(module).forward)
    fits = [c for c in CONVENTIONS if layout in c.LAYOUTS and _signature(c.forward) == signature]
    if not fits:
        names = ", ".join(name for name, _ in signature)
        return f"forward({names}) is not the signature of a known model"
    if isinstance(parts := layouts.read(module, layout), str):
        return parts
    accelerated = accelerated_class(type(module), fits[0], layout)
    if reason := probe.disagreement(module, accelerated):
        return reason
    # The object stays the same, and so do its parameters, hooks, and every reference to it.
    module.__class__ = accelerated
    return True


def _signature(forward: Callable[..., object]) -> list[tuple[str, object]]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [(each.name, each.default) for each in parameters]


def _customisation(module: torch.nn.Module) -> str | None:
    """Describes an overridden or patched method, which may do more than the probe can detect."""
    kind = type(module)
    owners = [base for base in kind.__mro__ if _defines(base, "forward")]
    if not owners:
        return "it has no forward"
    owner = owners[-1]
    methods = {name for base in owner.__mro__ for name in vars(base) if _defines(base, name)}
    for name in sorted(methods - {"__init__", "__setstate__", "reset_parameters", "extra_repr"}):
        if name in vars(module):
            return f"its {name} was replaced"
        if inspect.getattr_static(kind, name) is not inspect.getattr_static(owner, name):
            return f"{kind.__name__} has its own {name}"
    forward = vars(owner)["forward"]
    if hasattr(forward, "__wrapped__") or forward.__qualname__ != f"{owner.__qualname__}.forward":
        return f"the forward of {owner.__name__} was replaced"
    return None


def _defines(base: type, name: str) -> bool:
    method = vars(base).get(name)
    is_concrete = inspect.isfunction(method) and not getattr(method, "__isabstractmethod__", False)
    return is_concrete and base is not torch.nn.Module


def _extra_member(module: torch.nn.Module, layout: layouts.Layout) -> str | None:
    """Describes a parameter, sublayer, hook or setting that the op would ignore."""
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        return f"it also has {name}"
    for name, child in module.named_children():
        if name not in layout and type(child) is not torch.nn.Sigmoid:
            return f"it also has {name}"
        if name not in layout and compat.has_forward_hooks(child):
            return f"its {name} has hooks"
        if (precision := getattr(child, "precision", None)) is not None:
            return f"its {name} is pinned to {precision}"
    return None
