"""`Case` describes one row of a benchmark. It is all that the drivers know of an op family."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from cudakern.bench import cudnn

Inputs = Sequence[Any]
"""A call's tensors, with None for those that it leaves out."""

Part = tuple[Any, Tensor]
"""An index into a result, and that part of the result in float64."""


class Stage(NamedTuple):
    """The minimum work of one kernel."""

    flops: int
    moved_bytes: int
    """Each input read once and the output written once."""


class Samples(NamedTuple):
    """The same part of a result, computed in each of these ways."""

    ours: Tensor
    eager: Tensor
    exact: Tensor
    library: Tensor | None = None
    """By the peer, if that is another library than PyTorch."""


@dataclass(frozen=True)
class Case:
    label: str
    ours: Callable[..., Tensor]
    peer: Callable[..., Tensor]
    """What we are timed against, on the same inputs."""
    make_inputs: Callable[[str], Inputs]
    """Fresh random inputs on a device."""
    stages: tuple[Stage, ...]
    has_floor: bool = True
    """Whether the peak rate of the GPU's tensor cores bounds the stages' arithmetic."""
    rate: float = 1
    """That rate for the case's dtype, as a multiple of the 16-bit one."""
    global_state: Callable[[str], contextlib.AbstractContextManager[object]] = (
        contextlib.nullcontext
    )
    """Sets autocast and the like for a device, for as long as the case runs."""
    packages: tuple[str, ...] = ()
    """The modules that it needs beside PyTorch."""
    bind: Callable[..., partial[Any]] | None = None
    """From inputs to the call of a public function, if `ours` is not that function itself."""
    exact: Callable[..., Part] | None = None
    """From inputs to the part that is checked. Without it, that is all of the peer in float64."""
    sample: Callable[..., Samples] | None = None
    """From inputs to results, if the peer is not eager PyTorch or gives no single tensor."""
    measure: Callable[["Case"], dict[str, Any]] | None = None
    """Makes its row, in a suite with no method of its own. Without it, that is device time."""
    is_one_call: bool = True
    """False for a whole model or a training step, which `explain` cannot follow."""

    @property
    def flops(self) -> int:
        return sum(stage.flops for stage in self.stages)

    @property
    def moved_bytes(self) -> int:
        return sum(stage.moved_bytes for stage in self.stages)

    def ask(self, question: Callable[..., Any], inputs: Inputs) -> Any:
        """Apply `explain`, or a function with its signature, to our call."""
        call = self.bind(*inputs) if self.bind else partial(self.ours, *inputs)
        return question(call.func, *call.args, **call.keywords)

    def samples(self, inputs: Inputs) -> Samples:
        if self.sample:
            return self.sample(*inputs)
        with cudnn.as_reference():
            index, exact = (self.exact or self._whole)(*inputs)
        return Samples(self.ours(*inputs)[index], self.peer(*inputs)[index], exact)

    def _whole(self, *inputs: Tensor) -> Part:
        return ..., self.peer(*(each.double() for each in inputs))


def calling(bind: Callable[..., partial[Tensor]]) -> Callable[..., Tensor]:
    """A case's `ours`, where that only makes the call that `bind` gives."""
    return lambda *inputs: bind(*inputs)()
