"""`polynomial_activation`: a polynomial of each element, with derivatives of any order."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cudakern.dispatch import checks
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.pointwise import reference, scalars
from cudakern.ops.pointwise.add import add
from cudakern.ops.pointwise.broadcast import batch_first, broadcast_result
from cudakern.ops.pointwise.family import MOST_NUMBERS, Operation, Pointwise, pointwise_problem

_OP = "polynomial_activation"
_MOST_COEFFICIENTS = MOST_NUMBERS - 2  # each input has a number too


def polynomial_activation(x: Tensor, coefficients: Sequence[float] = (1.0, 1.0, 1.0)) -> Tensor:
    """The polynomial of `x` with these coefficients, highest power first: by default x² + x + 1."""
    if not isinstance(coefficients, (tuple, list)):
        raise TypeError(
            f"{_OP}: coefficients is a {type(coefficients).__name__}; "
            "it must be a tuple or list of numbers"
        )
    checked = tuple([float(scalars.real(_OP, "a coefficient", each)) for each in coefficients])
    result: Tensor = _polynomial.call(x, None, checked)
    return result


def _derivative(coefficients: Sequence[float]) -> tuple[float, ...]:
    degree = len(coefficients) - 1
    return tuple(each * (degree - i) for i, each in enumerate(coefficients[:-1])) or (0.0,)


class _Arguments(NamedTuple):
    x: Tensor
    factor: Tensor | None
    coefficients: Sequence[float]


class _Polynomial(Pointwise[_Arguments, _Arguments]):
    """`factor * p(x)`. With the factor, the op's derivatives are the op again."""

    name = _OP
    schema = "(Tensor x, Tensor? factor, float[] coefficients) -> Tensor"
    Arguments = _Arguments

    def output(self, args: _Arguments) -> Result:
        x, factor, coefficients = args
        tensors = {"x": x} if factor is None else {"x": x, "factor": factor}
        checks.alike_tensors(_OP, checks.FLOATS, **tensors)
        if not 1 <= len(coefficients) <= _MOST_COEFFICIENTS:
            raise ValueError(
                f"{_OP}: coefficients has {len(coefficients)} numbers; "
                f"it must have from 1 to {_MOST_COEFFICIENTS}"
            )
        return broadcast_result(_OP, tensors, x.dtype)

    def reference(self, args: _Arguments) -> Tensor:
        return reference.polynomial(*args)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        x, factor, coefficients = views
        return pointwise_problem(Operation.POLYNOMIAL, (x, factor), out, 2 + len(coefficients))

    def numbers(self, args: _Arguments) -> "array[float]":
        return array("d", (0.0, 1.0, *args.coefficients))

    def backward(self, grad: Tensor, needed: PerArgument, saved: _Arguments) -> Gradients:
        return {
            "x": self._times_slope(grad, saved) if needed.x else None,
            "factor": self.call(saved.x, grad, saved.coefficients) if needed.factor else None,
        }

    def jvp(self, tangents: PerArgument, args: _Arguments) -> Any:
        dtype = args.x.dtype
        terms = [] if tangents.x is None else [self._times_slope(tangents.x.to(dtype), args)]
        if tangents.factor is not None:
            terms.append(self.call(args.x, tangents.factor.to(dtype), args.coefficients))
        return add(*terms) if len(terms) == 2 else terms[0]

    def vmap(self, dims: PerArgument, args: _Arguments) -> tuple[Any, Any]:
        x, factor = batch_first((dims.x, dims.factor), (args.x, args.factor))
        return self.call(x, factor, args.coefficients), 0

    def _times_slope(self, change: Tensor, args: _Arguments) -> Any:
        """`change` times the op's derivative by `x`."""
        scaled = change if args.factor is None else self.call(args.factor, change, (1.0, 0.0))
        return self.call(args.x, scaled, _derivative(args.coefficients))


_polynomial = _Polynomial()
