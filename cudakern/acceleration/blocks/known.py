"""Recognises a known block by its method, and makes the class that runs its steps instead."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from cudakern.acceleration.blocks import convolutional, experts, transformer, trial  # noqa: F401
from cudakern.acceleration.blocks.run import run
from cudakern.acceleration.blocks.steps import ROLES, learn_roles
from cudakern.acceleration.blocks.table import ENTRIES, Entry, Steps
from cudakern.nn.conversion import home_of
from cudakern.nn.overlay import Overlay

_LIBRARIES = "torch.", "torchvision.", "timm.", "transformers."
# Their decorators checkpoint, rename an old argument, or choose a form of the experts.
_DECORATORS = tuple(
    f"transformers.{each}." for each in ("modeling_layers", "utils.deprecation", "integrations.moe")
)
_METHODS = tuple(dict.fromkeys(each.method for each in ENTRIES))
_SEQUENTIAL = Entry(["Sequential"], (), list, "forward", ())


class Block(Overlay):
    _entry: ClassVar[Entry]
    _methods: ClassVar[tuple[tuple[str, object], ...]]
    """Those of the original class for which the steps stand. A program may patch them later."""

    def _steps(self, **given: Any) -> Steps:
        state = self.__dict__
        for name, method in self._methods:
            if getattr(self._original, name) is not method or (name in state and name != "forward"):
                return None
        return self._entry.steps(self, **given)


def members_for(kind: type[torch.nn.Module]) -> dict[str, Any] | str | None:
    """The members of the `Block` class for `kind`, why there is none, or None if it is unknown."""
    if home_of(kind.forward) == "torch.nn.modules.container.Sequential.forward":
        return _members(kind, _SEQUENTIAL, ["forward"])
    for method in _METHODS:
        functions = _library_functions(kind, method)
        if functions and (entry := _entry_for(method, tuple(functions.items()))):
            return _members(kind, entry, [*functions])
    for base in kind.__mro__:
        if base.__module__.startswith(_LIBRARIES):
            for entry in ENTRIES:
                if base.__name__ in entry.classes and entry.method in vars(base):
                    return f"its {entry.method} is not the one that cudakern knows"
    return None


def _library_functions(kind: type, method: str) -> dict[str, Any] | None:
    """The method without its decorators, and the private ones that it calls."""
    function: Any = getattr(kind, method, None)
    while hasattr(function, "__wrapped__") and home_of(function).startswith(_DECORATORS):
        function = function.__wrapped__
    is_own = inspect.isfunction(function) and not hasattr(function, "__wrapped__")
    if not (is_own and home_of(function).startswith(_LIBRARIES)):
        return None
    found: dict[str, Any] = {method: function}
    for name in found[method].__code__.co_names:
        if name.startswith("_") and inspect.isfunction(inner := getattr(kind, name, None)):
            if not home_of(inner).startswith(_LIBRARIES):
                return None
            found[name] = inner
    return found


@functools.cache
def _entry_for(method: str, functions: tuple[tuple[str, Any], ...]) -> Entry | None:
    reads = tuple(name for _, each in functions for name in each.__code__.co_names)
    alike = (each for each in ENTRIES if (each.method, each.reads) == (method, reads))
    return next((each for each in alike if trial.agrees(each, dict(functions))), None)


def _members(kind: type[torch.nn.Module], entry: Entry, methods: list[str]) -> dict[str, Any]:
    learn_roles()
    name, original = entry.method, getattr(kind, entry.method)
    code = inspect.unwrap(original).__code__
    first, *others = code.co_varnames[1 : code.co_argcount]
    takes_more = bool(code.co_flags & inspect.CO_VARKEYWORDS)

    def replacement(self: Block, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip([first, *others], args, strict=False))
        given.update(kwargs)
        is_usual = len(given) == len(args) + len(kwargs) and (
            takes_more or len(given) == 1 + len(others)
        )
        if is_usual and first in given and all(each in given for each in others):
            x = given.pop(first)
            if (steps := self._steps(**given)) is not None:
                return run(steps, x)
        return getattr(kind, name)(self, *args, **kwargs)

    # torch.compile limits its recompilations for each code object.
    replacement.__code__ = replacement.__code__.replace()
    # The signature stays, since trainers choose a batch's columns by it.
    method: Callable[..., Any] = functools.update_wrapper(replacement, original)
    if not others:
        ROLES[method] = "block"
    return {
        name: method,
        "_entry": entry,
        "_methods": tuple((each, getattr(kind, each)) for each in methods),
    }
