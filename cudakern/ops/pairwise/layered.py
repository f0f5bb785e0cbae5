"""An op that begins with a norm and some linear layers, and its gradients in one native call."""

import math
from collections import namedtuple
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.compat import allowing_transforms, allows_tf32
from cudakern.dispatch import checks, recompute
from cudakern.dispatch.autograd import is_nested
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradient, Gradients
from cudakern.dispatch.problem import Args, PerArgument, Problem, View, Views
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.checks import Shapes
from cudakern.ops.pairwise.operator import Arithmetic, Pairwise
from cudakern.selection.registry import Family, register_family

_FAMILY = register_family(Family("pairwise_grad", (), ("pairs",)))
_MOST_DIMS, _MOST_FIRST_LAYERS = 4, 5
_KINDS = "weight", "bias"


class Layered(Pairwise[Args]):
    """The names of a layer's parameters are a prefix, and then "weight" or "bias"."""

    native_op: int
    """As in csrc/pairwise_grad/gradient.hpp."""
    first_layers: tuple[str, ...]
    last_layer: str | None = None
    given_bias = ""
    """The name of an attention's bias, if that is an argument."""
    gradient: "LayeredGradient"

    def channels_last(self, result: View) -> View:
        return result

    def backward(self, grad: Tensor, needed: PerArgument, saved: Any) -> Gradients:
        return self.gradients(grad, needed, saved, None)

    def gradients(
        self, grad: Tensor, needed: PerArgument, args: Any, values: Tensor | None
    ) -> Gradients:
        needs_mask = getattr(needed, "mask", False) or getattr(needed, "dropout_mask", False)
        if is_nested() or needs_mask or not args[0].numel():
            return recompute.backward(self.composed, grad, needed, args)
        x, shapes = args[0], self.summed_shapes(args)
        if (extra := x.dim() - _MOST_DIMS) > 0:
            args, grad = _with_one_batch(args), grad.flatten(0, extra)
            values = None if values is None else values.flatten(0, extra)
        trains = any(getattr(needed, name, False) for name in shapes)
        count = self.tensor_count
        grad_x, sums, grad_bias = self.gradient.call(
            *args[:count], grad, values, trains, *args[count:]
        )
        found = split_sums(sums, shapes, args, needed) if trains else {}
        if getattr(needed, self.given_bias, False):
            found[self.given_bias] = grad_bias
        if needed[0]:
            found[args._fields[0]] = grad_x.view(x.shape) if extra > 0 else grad_x
        return found

    def given_layers(self, args: Any) -> list[str]:
        """The first ones."""
        return [each for each in self.first_layers if getattr(args, f"{each}weight") is not None]

    def summed_shapes(self, args: Any) -> Shapes:
        """The parts of the sums. A layer has one for its bias, even if that is None."""
        shapes: Shapes = dict.fromkeys(("norm_weight", "norm_bias"), (args[0].shape[-1],))
        for layer in (*self.given_layers(args), *filter(None, [self.last_layer])):
            rows, depth = getattr(args, f"{layer}weight").shape
            shapes |= {f"{layer}weight": (rows, depth), f"{layer}bias": (rows,)}
        return shapes


def _with_one_batch(args: Any) -> Any:
    x, extra = args[0], args[0].dim() - _MOST_DIMS
    flat: dict[str, Any] = {args._fields[0]: x.flatten(0, extra)}
    if (mask := getattr(args, "mask", None)) is not None:
        flat["mask"] = mask.expand(x.shape[:-1]).flatten(0, extra)
    if getattr(args, "dropout_mask", None) is not None:
        flat["dropout_mask"] = dropout.with_one_batch(args.dropout_mask, x)
    return args._replace(**flat)


def split_sums(sums: Tensor, shapes: Shapes, args: Any, needed: PerArgument) -> Gradients:
    """The parameters' gradients, which follow each other. One cast serves all those of a dtype."""
    found: Gradients = {}
    pieces = {}
    for index, (name, shape) in enumerate(shapes.items()):
        if getattr(needed, name, False):
            dtype = getattr(args, name).dtype
            if dtype not in pieces:
                pieces[dtype] = sums.to(dtype).split_with_sizes([*map(math.prod, shapes.values())])
            piece = pieces[dtype][index]
            found[name] = piece.view(shape) if len(shape) > 1 else piece
    return found


class LayeredGradient(Gradient[Any]):
    """Gives the input's gradient, the sums if it `trains`, and a given bias's gradient.

    `values` is an attention's o, if that was saved.
    """

    family = _FAMILY
    tf32_flags = staticmethod(allows_tf32)

    def __init__(self, forward: Layered[Any]) -> None:
        self.forward, self.name = forward, f"{forward.name}_grad"
        own, count = forward.schema[1:].partition(")")[0].split(", "), forward.tensor_count
        arguments = *own[:count], "Tensor grad", "Tensor? values", "bool trains", *own[count:]
        self.schema = f"({', '.join(arguments)}) -> (Tensor, Tensor, Tensor)"
        fields = [each.split()[1] for each in arguments]
        self.Arguments = namedtuple("GradientArguments", fields)  # type: ignore[misc]
        super().__init__()

    def _call_of(self, args: Any) -> Any:
        count = self.forward.tensor_count
        return self.forward.named((*args[:count], *args[count + 3 :]))

    def output(self, args: Any) -> Result:
        x, result = args[0], self.forward.output(self._call_of(args))
        if x.dim() > _MOST_DIMS:
            raise ValueError(
                f"{self.name}: {args._fields[0]} has shape {tuple(x.shape)}; it must have at most "
                f"{_MOST_DIMS} dimensions"
            )
        checks.tensor_like(self.name, "grad", args.grad, result, args._fields[0], x)
        return Result(tuple(x.shape), x.dtype)

    def aux_outputs(self, args: Any) -> list[Result | None]:
        size = sum(map(math.prod, self.forward.summed_shapes(args).values()))
        dtype = torch.promote_types(args[0].dtype, torch.float32)
        bias = getattr(args, self.forward.given_bias, None)
        of_bias = None if bias is None else Result(tuple(bias.shape), bias.dtype)
        return [Result((size,), dtype) if args.trains else None, of_bias]

    def reference(self, args: Any) -> Any:
        call, shapes = self._call_of(args), self.forward.summed_shapes(args)
        wide = torch.promote_types(args[0].dtype, torch.float32)
        given = [name for name in shapes if args.trains and getattr(call, name, None) is not None]
        call = call._replace(**{name: getattr(call, name).to(wide) for name in given})
        first, bias = call._fields[0], self.forward.given_bias
        needed = call._make(name in (first, bias, *given) for name in call._fields)
        formula = partial(self.forward.formula, arithmetic=Arithmetic.of_reference(args[0]))
        with allowing_transforms():
            found: Any = recompute.backward(formula, args.grad, needed, call)
        parts = [found.get(name, args[0].new_zeros(x, dtype=wide)) for name, x in shapes.items()]
        return found[first], torch.cat([each.flatten() for each in parts]), found.get(bias)

    def arrange(self, slots: list[int], args: Any) -> list[int]:
        inputs = self.named((*slots[: self.tensor_count], *args[self.tensor_count :]))
        return [each or 0 for each in self._inputs(inputs, args)] + slots[self.tensor_count :]

    def _inputs(self, each: PerArgument, args: Any) -> list[Any]:
        """In the order of csrc/pairwise_grad/gradient.hpp."""
        first: list[Any] = self.forward.given_layers(args)
        layers = "norm_", *first, *[None] * (_MOST_FIRST_LAYERS - len(first))
        names = [
            f"{layer}{kind}" for layer in (*layers, self.forward.last_layer) for kind in _KINDS
        ]
        names = ["mask", *names, "grad", "dropout_mask", "values", self.forward.given_bias]
        return [each[0], *(getattr(each, name, None) for name in names)]

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        options = self.forward.problem(self._call_of(views), views.grad, ()).options
        options = {**options, "op": self.forward.native_op}
        views = dropout.expanded(views)._replace(grad=self.forward.channels_last(views.grad))
        return Problem(self._inputs(views, views), (*aux, out), options)
