"""Recognises a known block by its method, and makes the class that runs its steps instead."""

import functools
import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cudakern.acceleration import plans, policy
from cudakern.acceleration.binding import bound, imitating
from cudakern.acceleration.blocks import convolutional, experts, transformer, trial  # noqa: F401
from cudakern.acceleration.blocks.run import run
from cudakern.acceleration.blocks.steps import LIBRARIES, ROLES
from cudakern.acceleration.blocks.table import ENTRIES, Entry, Steps
from cudakern.acceleration.layers import Converted, ConvertedLinear
from cudakern.compat import BatchNorm, children_of, parameters_of
from cudakern.nn.conversion import home_of
from cudakern.nn.overlay import Overlay

# Their decorators checkpoint, rename an old argument, or choose a form of the experts.
_DECORATORS = tuple(
    f"transformers.{each}." for each in ("modeling_layers", "utils.deprecation", "integrations.moe")
)
_METHODS = tuple(dict.fromkeys(each.method for each in ENTRIES))
_SEQUENTIAL = Entry(["Sequential"], (), list, "forward", ())


class Block(Overlay):
    _entry: ClassVar[Entry]
    _takes_one: ClassVar[bool]
    _pins: ClassVar[tuple[plans.Pin, ...]]
    """The original class's methods for which the steps stand. A program may patch them later."""

    def _steps(self, **given: Any) -> Steps:
        state, block = self.__dict__, type(self)  # Dynamo 2.7 reads a tuple only from the class
        for kind, name, method in block._pins:
            if getattr(kind, name) is not method or (name in state and name != "forward"):
                return None
        return block._entry.steps(self, **given)


def register(block: type[Block]) -> None:
    """If its steps are all of its `forward`, other blocks and their plans may take them in."""
    if block._entry.method == "forward" and not hasattr(block.forward.__wrapped__, "__wrapped__"):  # type: ignore[attr-defined]
        if block._takes_one:
            ROLES[block.forward] = "block"
        if block._entry.is_static:
            plans.allow(block, block._pins)


def members_for(kind: type[torch.nn.Module]) -> dict[str, Any] | str | None:
    """The members of the `Block` class for `kind`, why there is none, or None if it is unknown."""
    if home_of(kind.forward) == "torch.nn.modules.container.Sequential.forward":
        return _members(kind, _SEQUENTIAL, ["forward"])
    for method in _METHODS:
        functions = _library_functions(kind, method)
        if functions and (entry := _entry_for(method, tuple(functions.items()))):
            return _members(kind, entry, [*functions])
    for base in kind.__mro__:
        if base.__module__.startswith(LIBRARIES):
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
    if not (is_own and home_of(function).startswith(LIBRARIES)):
        return None
    found: dict[str, Any] = {method: function}
    for name in found[method].__code__.co_names:
        if name.startswith("_") and inspect.isfunction(inner := getattr(kind, name, None)):
            if not home_of(inner).startswith(LIBRARIES):
                return None
            found[name] = inner
    return found


@functools.cache
def _entry_for(method: str, functions: tuple[tuple[str, Any], ...]) -> Entry | None:
    reads = tuple(name for _, each in functions for name in each.__code__.co_names)
    alike = (each for each in ENTRIES if (each.method, each.reads) == (method, reads))
    return next((each for each in alike if trial.agrees(each, dict(functions))), None)


def _is_slight(block: Block, x: Tensor, least: float | None) -> bool:
    """A quick refusal: by `least` elements of the input, or else by the block's first product."""
    if least is not None and is_dynamo_compiling():
        return least == policy.ATTENTION_LAYER  # Inductor fuses its adds
    if least is not None:
        return policy.is_small(x, least) or policy.is_idle(x)
    for child in children_of(block).values():
        weight = parameters_of(child).get("weight") if isinstance(child, Converted) else None
        if weight is None:
            if isinstance(child, (Overlay, BatchNorm)):
                break
        elif isinstance(child, ConvertedLinear):
            return policy.is_slight(x, weight, policy.ACTIVATED_PRODUCT)
        elif not (torch.is_grad_enabled() and weight.requires_grad):
            break  # with a gradient, a convolution fuses with nothing but a norm
    return policy.is_idle(x)


def _members(kind: type[torch.nn.Module], entry: Entry, methods: list[str]) -> dict[str, Any]:
    name, original = entry.method, getattr(kind, entry.method)
    code = inspect.unwrap(original).__code__
    first, *others = code.co_varnames[1 : code.co_argcount]
    takes_more = bool(code.co_flags & inspect.CO_VARKEYWORDS)
    children, has_plans = frozenset(entry.reads) or None, entry.is_static and not takes_more
    least = None if has_plans else entry.least

    def by_steps(self: Block, x: Any, given: dict[str, Any]) -> Any:
        """NotImplemented leaves the call to the block's own code."""

        def run_steps() -> Any:
            steps = self._steps(**given)
            return NotImplemented if steps is None else run(steps, x)

        if has_plans:
            found = plans.planned(self, children, [x, *given.values()], run_steps)
            if found is not NotImplemented:
                return found
        return run_steps() if policy.block_pays(x, entry.least) else NotImplemented

    def replacement(self: Block, /, *args: Any, **kwargs: Any) -> Any:
        found = NotImplemented
        if args and type(args[0]) is Tensor and _is_slight(self, args[0], least):
            pass
        elif len(args) == 1 and not (kwargs or others):
            found = by_steps(self, args[0], {})
        elif given := bound((first, *others), takes_more, args, kwargs):
            found = by_steps(self, given.pop(first), given)
        return getattr(kind, name)(self, *args, **kwargs) if found is NotImplemented else found

    return {
        name: imitating(replacement, original),
        "_entry": entry,
        "_takes_one": not others,
        "_pins": tuple((kind, each, getattr(kind, each)) for each in methods),
    }
