"""The class of an accelerated TriMul layer: a subclass of the model's, with our `forward`."""

import logging
from collections.abc import Callable
from typing import ClassVar

import torch

from cudakern.acceleration.folding import layouts
from cudakern.nn.overlay import Overlay, overlay_class

_log = logging.getLogger("cudakern")

observers: list[Callable[[torch.nn.Module, str], None]] = []
"""Called with the layer and the reason when an accelerated layer falls back to its own forward."""


class Accelerated(Overlay):
    """A subclass is a convention: a `forward` with the signature and meaning of one model's."""

    LAYOUTS: ClassVar[tuple[layouts.Layout, ...]]

    # Set by `accelerated_class`.
    _layout: ClassVar[layouts.Layout]
    _named_direction: ClassVar[str]
    _calls_std: ClassVar[bool]

    def _parts(self) -> layouts.Parts | None:
        """None if the layer has since been changed, so that only the model's forward is right."""
        parts = layouts.read(self, self._layout)
        if not isinstance(parts, str):
            return parts
        if not torch.compiler.is_compiling() and vars(self).get("_reported") != parts:
            self._reported = parts
            _log.info("an accelerated %s runs its own forward: %s", type(self).__name__, parts)
            for observer in observers:
                observer(self, parts)
        return None

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), "accelerated by cudakern")))


def accelerated_class(
    original: type[torch.nn.Module], convention: type[Accelerated], layout: layouts.Layout
) -> type[Accelerated]:
    is_incoming = any("Incoming" in base.__name__ for base in original.__mro__)
    made: type[Accelerated] = overlay_class(
        original,
        (convention,),
        (new_trimul, (original, convention, layout)),
        __module__=__name__,
        _layout=layout,
        _named_direction="incoming" if is_incoming else "outgoing",
        _calls_std="std" in original.forward.__code__.co_names,
    )
    return made


def new_trimul(
    original: type[torch.nn.Module], convention: type[Accelerated], layout: layouts.Layout
) -> Accelerated:
    """An uninitialised instance of an accelerated layer, whose state pickle then sets."""
    return object.__new__(accelerated_class(original, convention, layout))
