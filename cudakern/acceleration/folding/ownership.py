"""Lets the blocks of Boltz's stack write over the pair tensor that the block before has made."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from cudakern import compat
from cudakern.acceleration.folding.accelerated import Accelerated

_owners: ContextVar[frozenset[nn.Module]] = ContextVar("owners", default=frozenset())


def owns_its_input(block: nn.Module) -> bool:
    return not torch.compiler.is_compiling() and block in _owners.get()


@contextlib.contextmanager
def within(stack: nn.Module) -> Iterator[None]:
    """Each block but the first owns its input, unless a hook or the stack's code may read that."""
    blocks = [*compat.children_of(stack).get("layers", ())]
    is_private = (
        all(isinstance(each, Accelerated) for each in blocks)
        and not any(map(compat.is_customised, stack.modules()))
        and _only_passes_on(stack, len(blocks))
    )
    token = _owners.set(frozenset(blocks) - {*blocks[:1]} if is_private else frozenset())
    try:
        yield
    finally:
        _owners.reset(token)


class _Opaque:
    """Stands for a block's result. Any arithmetic on it raises."""


class _StandIn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[weakref.ref[_Opaque]] = []

    def forward(self, s: Any, z: Any, *_: Any, **__: Any) -> tuple[Any, _Opaque]:
        if self.results and self.results[-1]() is not z:
            raise ValueError("a block's input is not the last one's result")
        self.results.append(weakref.ref(result := _Opaque()))
        return s, result


def _only_passes_on(stack: nn.Module, count: int) -> bool:
    """Whether the stack's code, given stand-ins for its blocks, reads and keeps no inner result."""
    stand_in, clone = _StandIn(), object.__new__(type(stack))
    children = {"layers": nn.ModuleList([stand_in] * count)}
    vars(clone).update(compat.state_of(stack, children=children))
    z, mask = torch.zeros(1, 1, 1, 1), torch.ones(1, 1, 1)
    try:
        _results = clone.forward(z[0], z, mask[0], mask)
    except Exception:  # the model's code may raise anything
        return False
    return len(stand_in.results) == count and not any(each() for each in stand_in.results[:-1])
