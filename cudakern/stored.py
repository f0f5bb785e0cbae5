"""Keeps pickles loadable when the modules inside cudakern change.

A pickle refers to a class or function by its module and name. New pickles use public paths: those
in `cudakern` and `cudakern.nn`, and for the few other objects that they need, those exported here.
Paths that a release wrote, and that no longer exist, are looked up in `MOVED`.
"""

import pkgutil
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from cudakern.acceleration.convert import new_accelerated
from cudakern.acceleration.folding import CONVENTIONS, TRIMULS
from cudakern.acceleration.folding.accelerated import new_folding
from cudakern.dispatch.explain import Explanation
from cudakern.nn.conv import Conv2dSame
from cudakern.nn.conversion import new_conv
from cudakern.selection.registry import Variant


class Dropped:
    """Loads as None in the place of a traced fusion, which is now found anew."""

    def __new__(cls, *fields: object) -> None:  # type: ignore[misc]
        pass


_EXPORTED: tuple[Any, ...] = (*CONVENTIONS, Conv2dSame, Explanation, Variant)
_EXPORTED += new_accelerated, new_conv, new_folding
__all__ = [each.__name__ for each in _EXPORTED]
globals().update(zip(__all__, _EXPORTED, strict=True))

_BY_MODULE = {  # an old module: today's, and the names that went there
    "nn.convert": ("", "accelerate"),
    "ops.conv": ("", "conv1d conv2d conv3d conv_transpose2d"),
    "ops.max_pool": ("", "max_pool2d"),
    "ops.quantize": ("", "quantize_rows"),
    **{f"ops.{name}": ("", name) for name in ("batch_norm", "explain", "gated_linear")},
    **{f"ops.{name}": ("", name) for name in ("grouped_mm", "linear", "matmul", "scaled_mm")},
    "runtime.kernel": ("jit.kernel.", "Instance Kernel"),
    "runtime.kernels": ("jit.kernels.", "Kernels compile_kernels"),
    "runtime.loaded": ("jit.loaded.", "Loaded"),
    "runtime.pointwise": ("jit.pointwise.", "PointwiseOp pointwise"),
    "runtime.program": ("jit.program.", "Program"),
    "runtime.signature": ("jit.signature.", "Parameter"),
    "nn.folding.conventions": ("stored.", " ".join(each.__name__ for each in TRIMULS)),
}
_DROPPED = {
    "nn.fusion.plan": "Chain Guard Plan",
    "nn.mlp.fused": "Line Program Residuals",
    "nn.mlp.steps": "Activated Add Child Gated GatedPair Residual",
}
MOVED = {
    **{f"{old}.{x}": new + x for old, (new, names) in _BY_MODULE.items() for x in names.split()},
    **{f"{old}.{x}": "stored.Dropped" for old, names in _DROPPED.items() for x in names.split()},
    **dict.fromkeys(("nn.fusion.owner.blank", "nn.mlp.fused.blank"), "stored.new_accelerated"),
    "nn.conv.blank": "stored.new_conv",
    **dict.fromkeys(("nn.folding.accelerated.blank", "stored.new_trimul"), "stored.new_folding"),
    "ops.explain.Explanation": "stored.Explanation",
}
"""Each old path and today's, both relative to `cudakern`. Pickles also hold these classes' fields
and these functions' arguments, so today's object must still accept them."""


def publish(namespace: Mapping[str, Any]) -> None:
    """Make pickle refer to a module's exported classes and functions through that module."""
    for name in namespace["__all__"]:
        if callable(namespace[name]):
            namespace[name].__module__ = namespace["__name__"]


def redirect_old_paths() -> None:
    """Make the paths in `MOVED` resolve. Call it once the rest of cudakern is imported."""
    for old, new in MOVED.items():
        module, name = f"cudakern.{old}".rsplit(".", 1)
        found = pkgutil.resolve_name(":".join(f"cudakern.{new}".rsplit(".", 1)))
        vars(_module_named(module)).setdefault(name, found)


def _module_named(name: str) -> ModuleType:
    """An empty one stands in for a module that no longer exists, and for each such parent."""
    if name not in sys.modules:
        _module_named(name.rpartition(".")[0])
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]


publish(globals())
