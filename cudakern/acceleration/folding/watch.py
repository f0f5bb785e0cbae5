"""Accelerates folding layers and blocks as a program makes them, wherever and whenever it does."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from cudakern.acceleration.folding import accelerated
from cudakern.acceleration.folding.accelerated import is_named
from cudakern.acceleration.folding.attention import AnyTriangleAttention
from cudakern.acceleration.folding.recognise import CONVENTIONS, convert_folding
from cudakern.acceleration.folding.trimul import AnyTrimul

WATCHED = "|".join(dict.fromkeys(each.NAMED for each in CONVENTIONS))
_EXPECTED = f"{AnyTrimul.NAMED}|{AnyTriangleAttention.NAMED}"
"""Other names, such as Transition, are also those of layers that have nothing to do with ours."""


def watch(report: Callable[[torch.nn.Module, str | None], None]) -> None:
    """From now on, convert each layer once it is built, copied or unpickled.

    `report` gets the layer, and None or the reason why it runs the model's forward. Only classes
    that are defined later, with a name that a convention knows, are touched, and no module's call
    gains a hook.
    """

    def then_convert(kind: type, method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapper(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
            is_outermost = type(self) is kind  # otherwise a subclass's method is still running
            method(self, *args, **kwargs)
            if not is_outermost:
                return
            outcome = isinstance(self, accelerated.Accelerated) or convert_folding(self)
            if outcome is False and is_named(kind, _EXPECTED):
                outcome = "its sublayers are not those of a known model"
            if outcome:
                report(self, None if outcome is True else outcome)

        return wrapper

    def init_subclass(kind: type[torch.nn.Module], /, **kwargs: Any) -> None:
        super(torch.nn.Module, kind).__init_subclass__(**kwargs)
        if is_named(kind, WATCHED):
            for name in ("__init__", "__setstate__"):
                setattr(kind, name, then_convert(kind, getattr(kind, name)))

    torch.nn.Module.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment,method-assign]
    accelerated.observers.append(lambda layer, why: report(layer, f"since the swap, {why}"))
