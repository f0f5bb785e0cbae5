"""Describes an op's call to the core: its tensors without their data, and its options."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from cudakern import native
from cudakern.dispatch.autocast import NARROW
from cudakern.dispatch.layout import Result
from cudakern.selection.devices import Device
from cudakern.selection.query import Query
from cudakern.selection.registry import Family

ALIGNMENT = 16  # bytes; no kernel asks for more

Args = TypeVar("Args", bound=tuple[Any, ...])
Tensors = Sequence[Tensor | None]
PerArgument = Any
"""An op's record of arguments, with something else in each tensor's place, such as its tangent."""


class View(NamedTuple):
    """A tensor as the core sees it. Unlike a torch view, it costs nothing to transpose."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = ALIGNMENT

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        address = tensor.data_ptr() | ALIGNMENT  # its lowest set bit is the alignment
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), address & -address)

    @property
    def transposed(self) -> View:
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def expanded(self, shape: tuple[int, ...]) -> View:
        """Broadcast to `shape`."""
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def for_core(self, written: bool = False) -> native.core.Tensor:
        dtype = str(self.dtype).removeprefix("torch.")
        return native.core.Tensor(dtype, self.shape, self.strides, self.alignment, written)


Views = Sequence[View | None]


def float32_weights(*operands: View | None) -> int:
    """The core's option "rounded": a bit for each float32 operand of a 16-bit problem."""
    dtypes = [each and each.dtype for each in operands]
    is_narrow = any(each in NARROW for each in dtypes)
    return sum(1 << i for i, each in enumerate(dtypes) if is_narrow and each == torch.float32)


class Problem(NamedTuple):
    """The core takes the tensors in this order: the inputs, and then those that are written."""

    inputs: Views
    written: Views
    options: Mapping[str, float]
    updated: Collection[int] = ()
    """The indices of the inputs that are changed too."""

    def for_core(self) -> native.core.Problem:
        views = [x and x.for_core(index in self.updated) for index, x in enumerate(self.inputs)]
        views += [view and view.for_core(written=True) for view in self.written]
        return native.core.Problem(views, self.options)


class Plannable(ABC, Generic[Args]):
    """The part of an operator from which its launch is planned."""

    name: str
    Arguments: type[Args]
    """A named tuple of the schema's arguments. The tensors come first, and may be None."""
    tensor_count: int
    family: Family
    weights: tuple[int, ...] = ()
    """The indices of the tensors that may be float32 in a 16-bit call, as autocast leaves them."""
    absent_tensors = 0
    """How many more inputs the family has, which this op never gives."""
    tf32_flags: Callable[[], object] = type(None)
    """Reads those of PyTorch's global settings on which an fp32 `problem` depends."""
    passes_scalars = False
    """If so, its last input is the host memory that `split_scalars` gives for each launch."""

    def __init__(self) -> None:
        self.named: Callable[[Sequence[Any]], Args] = functools.partial(
            tuple.__new__, self.Arguments
        )
        """Makes the record from a value for each of the schema's arguments."""

    @abstractmethod
    def output(self, args: Args) -> Result:
        """Check the arguments, and describe the result. Sizes may be symbolic."""

    def aux_outputs(self, args: Args) -> Sequence[Result | None]:
        """One for each further result in the schema; None where this call does not make it."""
        return ()

    @abstractmethod
    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """From a `View` of each tensor."""

    def split_scalars(
        self, arguments: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], array[Any] | None]:
        """The arguments on which a plan depends, and the scalars that are left to each launch."""
        return arguments, None

    def arrange(self, slots: list[int], args: Args) -> list[int]:
        """Puts a number for each input and output in the order of the problem's tensors."""
        return slots

    def check(self, arguments: Sequence[Any]) -> Result:
        """`output`, for arguments in the schema's order."""
        return self.output(self.Arguments(*arguments))

    def output_views(self, arguments: Sequence[Any], out: Tensor | None) -> tuple[View | None, ...]:
        """Check the arguments, and describe the output and then the auxiliary ones."""
        results = self.check(arguments), *self.aux_outputs(self.named(arguments))
        first, *aux = [each and View(each.dtype, each.shape, each.strides) for each in results]
        return first if out is None else View.of(out), *aux


def query_for(
    operator: Plannable[Any], arguments: Sequence[Any], device: Device, outputs: Views = ()
) -> Query:
    """The selector's question for a call. The tensors need not be on `device`."""
    out, *aux = outputs or operator.output_views(arguments, None)
    native.require(operator.family.op, device.name, device.capability)
    views = [View.of(each) if isinstance(each, Tensor) else each for each in arguments]
    assert out is not None
    problem = operator.problem(operator.named(views), out, aux)
    return Query(operator.family, problem.for_core(), device)
