"""The class of an accelerated layer or block: a subclass of the model's, with our `forward`."""

import inspect
import logging
import re
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern.acceleration.folding import layouts
from cudakern.acceleration.folding.layouts import Layout, Parts
from cudakern.compat import children_of
from cudakern.nn.overlay import Overlay, overlay_class

_log = logging.getLogger("cudakern")

observers: list[Callable[[torch.nn.Module, str], None]] = []
"""Called with the layer and the reason when an accelerated layer falls back to its own forward."""

RESIDUES = 5
"""In a trial's inputs."""


class Accelerated(Overlay):
    """A subclass is a convention: the sublayers, the arguments and the meaning of some models'."""

    NAMED: ClassVar[str]
    """A pattern for the name of the model's class, or of one of its bases."""
    LAYOUTS: ClassVar[tuple[Layout, ...]]
    LAYERS: ClassVar[tuple[str, ...]] = ()
    """A block's accelerated children, which it reads and does not call. The transition is last."""
    CALLED: ClassVar[tuple[str, ...]] = ()
    """The other children that it may have, and then calls."""
    CHILDREN: ClassVar[tuple[str, ...]] = ()
    """Those that it must have, beside its layout and its `LAYERS`."""
    OWN_PARAMETERS: ClassVar[tuple[str, ...]] = ()
    """The parameters that it may hold itself."""

    # Set by `accelerated_class`.
    _layout: ClassVar[Layout]
    _steps: ClassVar[layouts.Steps]
    _replaced: ClassVar[Any]
    """The original class's `forward`. A program may patch that later."""

    @classmethod
    def _layout_of(cls, module: torch.nn.Module) -> Layout | None:
        """None if the module is not of this kind."""
        if not children_of(module).keys() >= {*cls.CHILDREN, *cls.LAYERS}:
            return None
        fits = (x for x in cls.LAYOUTS if all(layouts.has_path(module, path) for path in x))
        return next(fits, None)

    @classmethod
    def _takes(cls, forward: Callable[..., Any]) -> bool:
        """Whether the model's `forward` has this convention's signature."""
        raise NotImplementedError

    @classmethod
    def _members(cls, original: type[torch.nn.Module]) -> dict[str, Any]:
        raise NotImplementedError

    def _trials(self, parts: Parts) -> list[dict[str, Any]]:
        """Small calls, by their arguments' names, on which both forms must agree."""
        raise NotImplementedError

    def _try(self, parts: Parts, given: dict[str, Any]) -> Any:
        """Our result for one of those."""
        return self.forward(**given)

    def _read(self) -> Parts | str:
        return layouts.read(self, type(self)._steps)  # Dynamo 2.7 reads a tuple only from the class

    def _parts(self) -> Parts | None:
        """None if the layer has since been changed, so that only the model's forward is right."""
        is_patched = self._original.forward is not self._replaced
        parts = "the forward of its class was replaced" if is_patched else self._read()
        if not isinstance(parts, str):
            return parts
        self._report(parts)
        return None

    def _report(self, reason: str) -> None:
        if not torch.compiler.is_compiling() and vars(self).get("_reported") != reason:
            self._reported = reason
            _log.info("an accelerated %s runs its own forward: %s", type(self).__name__, reason)
            for observer in observers:
                observer(self, reason)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), "accelerated by cudakern")))


class Wrapper(Accelerated):
    """Wraps `METHOD` of the model's class. The model's code still runs, so it needs no trial."""

    METHOD: ClassVar[str]
    LAYOUTS = ((),)

    @classmethod
    def _layout_of(cls, module: torch.nn.Module) -> Layout | None:
        is_known = is_named(type(module), cls.NAMED) and hasattr(type(module), cls.METHOD)
        return super()._layout_of(module) if is_known else None

    @classmethod
    def _takes(cls, forward: Callable[..., Any]) -> bool:
        return True

    @classmethod
    def _members(cls, original: type[torch.nn.Module]) -> dict[str, Any]:
        return {cls.METHOD: cls._wrapped(original)}

    @classmethod
    def _wrapped(cls, original: type[torch.nn.Module]) -> Callable[..., Any]:
        raise NotImplementedError


def is_named(kind: type, pattern: str) -> bool:
    return any(re.search(pattern, base.__name__, re.IGNORECASE) for base in kind.__mro__)


def parameters_taken(forward: Callable[..., Any]) -> list[inspect.Parameter]:
    return [*inspect.signature(forward).parameters.values()][1:]


def trial_pairs(width: int) -> tuple[Tensor, Tensor]:
    """A pair tensor, and a mask that is not symmetric and hides no whole row or column."""
    z = torch.randn(1, RESIDUES, RESIDUES, width, dtype=torch.float32)
    return z, (torch.rand(z.shape[:-1]) + torch.eye(RESIDUES) > 0.3).float()


def trial_msa(width: int) -> tuple[Tensor, Tensor]:
    """It is square, to suit either order of axes. Its mask leaves some pairs no sequence."""
    m = torch.randn(1, RESIDUES, RESIDUES, width, dtype=torch.float32)
    return m, torch.ones_like(m[..., 0]).tril(-1)


def accelerated_class(
    original: type[torch.nn.Module], convention: type[Accelerated], layout: Layout
) -> type[Accelerated]:
    made: type[Accelerated] = overlay_class(
        original,
        (convention,),
        (new_folding, (original, convention, layout)),
        __module__=__name__,
        _layout=layout,
        _steps=layouts.steps_for(layout),
        _replaced=staticmethod(original.forward),
        **convention._members(original),
    )
    return made


def new_folding(
    original: type[torch.nn.Module], convention: type[Accelerated], layout: Layout
) -> Accelerated:
    """An uninitialised instance of an accelerated layer or block, whose state pickle then sets."""
    return object.__new__(accelerated_class(original, convention, layout))
