"""Compares a library's method with an entry's steps, on small tensors and stand-in layers.

Nothing of the user's model takes part, and no code runs but the library's method.
"""

import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration.blocks.run import run
from cudakern.acceleration.blocks.table import Entry


def values(name: str, shape: Sequence[int] = (2, 4, 4, 4)) -> Tensor:
    """Those that go with this name."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


class StandIn:
    """A layer whose result depends on its name, on each argument, and on how that was passed."""

    def __init__(self, name: str, gives_pair: bool = False, **attributes: Any) -> None:
        self._name, self._gives_pair = name, gives_pair
        vars(self).update(attributes)

    @property
    def weight(self) -> Tensor:
        return values(self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = {str(index): each for index, each in enumerate(args)} | kwargs
        terms = [
            values(self._name + name, ()) * (1 if named[name] is None else named[name] + 1)
            for name in sorted(named)
        ]
        result = torch.sin(sum(terms[1:], terms[0]))
        return (result, None) if self._gives_pair else result


def agrees(entry: Entry, methods: Mapping[str, Callable[..., Any]]) -> bool:
    """`methods` has the entry's, and the others of its class that it calls."""
    _, *parameters = inspect.signature(methods[entry.method]).parameters.values()
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        try:
            return all(
                _agrees_on(entry, methods, parameters, each() if callable(each) else each, is_least)
                for each in entry.examples
                for is_least in (False, True)
            )
        except Exception:  # another method that reads the same names may raise anything
            return False


def _agrees_on(
    entry: Entry,
    methods: Mapping[str, Callable[..., Any]],
    parameters: Sequence[inspect.Parameter],
    example: Mapping[str, Any],
    has_defaults: bool,
) -> bool:
    block = torch.nn.Module()
    vars(block).update({name: StandIn(name) for name in entry.reads} | dict(example))
    vars(block).update({name: MethodType(each, block) for name, each in methods.items()})

    def arguments() -> dict[str, Any]:
        torch.default_generator.manual_seed(0)
        return {
            each.name: each.default
            if has_defaults and each.default is not each.empty
            else example.get(each.name, values(each.name)).clone()
            for each in parameters  # that of **kwargs stands for any further one
        }

    expected = methods[entry.method](block, **arguments())
    given = arguments()
    x = given.pop(parameters[0].name)
    steps: Any = entry.steps(block, **given)
    found = run(steps, x)
    return bool(found.shape == expected.shape and torch.allclose(found, expected))
