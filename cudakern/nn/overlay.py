"""Classes made at run time: a model's own class, behind one of ours."""

import functools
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


def wrapping_class(
    original: type[torch.nn.Module],
    front: type[Overlay],
    recipe: Recipe,
    run: Callable[..., Any],
    **members: Any,
) -> Any:
    """An overlay whose eager calls go to `run(module, the original's forward, args, kwargs)`."""

    def forward(self: Overlay, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original.forward(self, *args, **kwargs)
        return run(self, original.forward, args, kwargs)

    # torch.compile limits its recompilations for each code object.
    forward.__code__ = forward.__code__.replace()
    return overlay_class(
        original,
        front,
        recipe,
        __module__=original.__module__,  # transformers finds a model's settings by it
        # The signature stays, since trainers choose a batch's columns by it.
        forward=functools.update_wrapper(forward, original.forward),
        **members,
    )


def can_overlay(module: torch.nn.Module, front: type[Overlay]) -> bool:
    """A class that copies or saves itself in its own way would lose ours, or we would lose its."""
    methods = "__deepcopy__", "__reduce__", "__reduce_ex__"
    return isinstance(module, front) or not (
        isinstance(module, Overlay)
        or any(name in vars(base) for base in type(module).__mro__[:-1] for name in methods)
    )


def original_class(module: torch.nn.Module) -> type[torch.nn.Module]:
    kind: type[torch.nn.Module] = vars(type(module)).get("_original", type(module))
    return kind
