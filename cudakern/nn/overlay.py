"""Classes made at run time: a model's own class, behind one of ours."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function that makes an instance with no state yet, and its arguments. Saved models name it."""


class Overlay(torch.nn.Module):
    _original: ClassVar[type[torch.nn.Module]]
    _recipe: ClassVar[Recipe]

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        # Pickle finds classes by name, and one made at run time has no name of its own.
        return *self._recipe, getattr(self, "__getstate__", self.__dict__.copy)()


_classes: dict[Recipe, Any] = {}


def overlay_class(
    original: type[torch.nn.Module], front: type[torch.nn.Module], recipe: Recipe, **members: Any
) -> Any:
    """The one class for `recipe`. It looks a method up in `front`, and then in `original`."""
    if known := _classes.get(recipe):
        return known
    bases = (front, original) if issubclass(front, Overlay) else (Overlay, front, original)
    members = {"__module__": __name__, "_original": original, "_recipe": recipe} | members
    # The name stays, since device maps and sharding policies pick layers by it.
    return _classes.setdefault(recipe, type(original.__name__, bases, members))


def original_class(module: torch.nn.Module) -> type[torch.nn.Module]:
    kind: type[torch.nn.Module] = vars(type(module)).get("_original", type(module))
    return kind
