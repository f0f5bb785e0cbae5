"""Overlays: classes made at run time that derive from mixins of ours and a model's own class."""

from abc import ABCMeta
from collections.abc import Callable
from typing import Any, ClassVar

import torch

Constructor = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function that makes an uninitialised instance, and its arguments. Pickles hold both."""


class Overlay(torch.nn.Module):
    _original: ClassVar[type[torch.nn.Module]]
    _pickled_as: ClassVar[Constructor]

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        # Pickle finds classes by name, and cannot find one that was made at run time.
        return *self._pickled_as, getattr(self, "__getstate__", self.__dict__.copy)()

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """TorchScript compiles the model's own code."""
        self.__class__ = original_class(self)  # type: ignore[assignment]
        return self


_classes: dict[Constructor, Any] = {}


def overlay_class(
    original: type[torch.nn.Module],
    mixins: tuple[type[torch.nn.Module], ...],
    constructor: Constructor,
    **members: Any,
) -> Any:
    """The one class for `constructor`. It looks a method up in `mixins`, and then in `original`."""
    if known := _classes.get(constructor):
        return known
    bases: Any = (
        (*mixins, original) if issubclass(mixins[0], Overlay) else (Overlay, *mixins, original)
    )
    # The names stay: device maps and sharding policies pick layers by them, transformers finds a
    # model's settings, and torch.fx decides which modules to trace.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = names | {"_original": original, "_pickled_as": constructor} | members
    return _classes.setdefault(constructor, type(original.__name__, bases, members))


def refusal(kind: type[torch.nn.Module]) -> str | None:
    """Why a subclass of `kind` would not be the same to its owner, who may keep a registry."""
    for base in kind.__mro__[: kind.__mro__.index(torch.nn.Module)]:
        is_expected = base.__module__.startswith(("transformers.", "typing"))
        if "__init_subclass__" in vars(base) and not is_expected:
            return f"{base.__name__} takes note of its subclasses"
        if vars(base).keys() & {"__deepcopy__", "__reduce__", "__reduce_ex__"}:
            return f"{base.__name__} has its own way to be copied"
    return None if type(kind) in (type, ABCMeta) else "its class has a metaclass"


def rebased(kind: type, bases: tuple[type, ...]) -> type:
    """A class that FSDP or a parametrisation derived from a module's, on other bases."""
    members = dict(vars(kind))
    if hasattr(members.get("forward"), "__wrapped__"):  # transformers wraps each subclass's anew
        del members["forward"]
    return type(kind.__name__, bases, members)


def original_class(module: torch.nn.Module) -> type[torch.nn.Module]:
    kind: type[torch.nn.Module] = vars(type(module)).get("_original", type(module))
    return kind
