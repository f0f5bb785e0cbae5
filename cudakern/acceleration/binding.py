"""What a method that takes `*args` and `**kwargs` needs to stand in for a model's own."""

import functools
from collections.abc import Callable
from typing import Any


def bound(
    names: tuple[str, ...],
    takes_more: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    defaults: dict[str, Any] | None = None,
) -> dict[str, Any] | None:
    """The arguments by name, or None unless each of `names` is given once or has a default."""
    given = {each: args[index] for index, each in enumerate(names[: len(args)])}
    given.update(kwargs)
    is_once = len(given) == len(args) + len(kwargs)
    given = {**defaults, **given} if defaults else given
    is_usual = is_once and (takes_more or len(given) == len(names))
    return given if is_usual and all(map(given.__contains__, names)) else None


def imitating(replacement: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    # torch.compile limits its recompilations for each code object.
    replacement.__code__ = replacement.__code__.replace()
    # The signature stays, since trainers choose a batch's columns by it.
    return functools.update_wrapper(replacement, original)
