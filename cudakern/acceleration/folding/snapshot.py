"""What a CUDA graph of a module's call depends on, and whether that is still the same."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cudakern import compat
from cudakern.acceleration.folding.layouts import customised
from cudakern.nn.conversion import home_of
from cudakern.nn.overlay import original_class


class Snapshot:
    """The objects that a tree of modules and some arguments hold, and where their tensors lie.

    A tensor's values are no part of it, since a graph reads those anew.
    """

    def __init__(self, root: torch.nn.Module, arguments: list[Any]) -> None:
        self.modules = [*root.modules()]
        self._objects = self._objects_now(arguments)
        self._tensors = [each for each in self._objects if type(each) in compat.ORDINARY_TYPES]
        self._tensors = [each for each in self._tensors if each.layout == torch.strided]
        self._addresses, self._details = self._addresses_now(), self._details_now()

    def has_its_memory(self) -> bool:
        """Whether a replay is safe. This is far quicker than `holds`."""
        return self._addresses == self._addresses_now()

    def holds(self, arguments: list[Any]) -> bool:
        """Whether a replay is right."""
        objects = self._objects_now(arguments)
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and not any(map(compat.is_customised, self.modules[1:]))
            and self.has_its_memory()
            and self._details == self._details_now()
        )

    def obstacle(self, package: str) -> str | None:
        """Describes code from outside the model's `package`, which a replay would skip."""
        packages = {package, "torch", "einops", "cudakern"}
        for path, module in self.modules[0].named_modules():
            if path and compat.is_customised(module):
                return customised(path, module)
            kinds = original_class(module).__mro__
            for owner in (module, *kinds[: kinds.index(torch.nn.Module)]):
                for name, each in vars(owner).items():
                    is_code = inspect.isfunction(each) or inspect.ismethod(each)
                    if is_code and home_of(each).partition(".")[0] not in packages:
                        return f"its {f'{path}.{name}'.lstrip('.')} is {home_of(each)}"
        tensors = sum(isinstance(each, Tensor) for each in self._objects)
        return "it reads a tensor that is not plain" if tensors > len(self._tensors) else None

    def _objects_now(self, arguments: list[Any]) -> list[Any]:
        found = [*_leaves(arguments)]
        for module in self.modules:
            kind = original_class(module)
            found += type(module), kind.forward
            found += vars(module).values()
            found += compat.children_of(module).values()
            found += compat.parameters_of(module).values()
            found += compat.buffers_of(module).values()
        return found

    def _addresses_now(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors)]

    def _details_now(self) -> list[Any]:
        """A kernel takes a scalar on the CPU by value."""
        return [
            each.item() if each.is_cpu and each.numel() == 1 else (each.shape, each.stride())
            for each in self._tensors
        ]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        yield value
        return
    for each in value:
        yield from _leaves(each)
