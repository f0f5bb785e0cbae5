"""An entry of the table of known blocks, and what its steps read a block with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cudakern.acceleration import policy
from cudakern.compat import children_of

Steps = Sequence[Any] | None
"""None leaves a call to the block's own code."""


_Steps = Callable[..., Steps]


class Entry(NamedTuple):
    classes: list[str]
    """Some that have this method. Any other class of the libraries will do too."""
    reads: tuple[str, ...]
    """The attributes and globals that the method names, in order. They identify it."""
    steps: _Steps
    """Takes the block, and by name the method's arguments after the first, on which steps run."""
    method: str
    examples: Sequence[Mapping[str, Any] | Callable[[], Mapping[str, Any]]]
    """For each trial, the attributes and arguments that cannot be just any layer or tensor."""
    is_static: bool = True
    """False if the method's launches depend on its tensors' values, so that it has no plans."""
    least: float = policy.BLOCK
    """The fewest elements of its input for which its steps are run, if there can be no plan."""


ENTRIES: list[Entry] = []


def block(
    classes: str, reads: str, *examples: Any, method: str = "forward", **options: Any
) -> Callable[[_Steps], _Steps]:
    def add(steps: _Steps) -> _Steps:
        names = classes.split(), tuple(reads.split())
        ENTRIES.append(Entry(*names, steps, method, examples or [{}], **options))
        return steps

    return add


def chain(classes: str, names: str, reads: str | None = None, *examples: Any) -> None:
    """An entry for a block that calls these of its layers in turn."""
    block(classes, reads or names, *examples)(lambda module: parts(module, names))


def parts(module: torch.nn.Module, names: str) -> list[Any]:
    children = children_of(module)
    return [children[x] if x in children else getattr(module, x) for x in names.split()]


def either(flag: str) -> tuple[dict[str, bool], ...]:
    return {flag: True}, {flag: False}
