"""An op whose formula and gradients go by bands, so that the values in between are never whole."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch.autograd import is_nested
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import Args, PerArgument
from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.pairwise.operator import Arithmetic, Pairwise
from cudakern.ops.pairwise.precision import update_dtype
from cudakern.selection.registry import Family, register_family

BAND_BYTES = 1 << 28
"""Of a band's largest tensor. Smaller bands would be bound by the host."""
ALIGNMENT = 8
"""In elements. With rows of a multiple of this, no product copies its operands."""

Layer = Sequence[Any]
"""A weight and a bias."""


class Work(NamedTuple):
    rows: Sequence[Tensor]
    """These are divided along dimension -3, as the result is."""
    shared: Sequence[Any]
    row_bytes: int
    """What one index of that dimension adds to a band."""

    def bands(self, *others: Tensor) -> list[tuple[Tensor, ...]]:
        length = self.rows[0].shape[-3]
        count = max(1, -(-length * self.row_bytes // BAND_BYTES))
        size = max(1, -(-length // count))
        return [*zip(*(each.split(size, -3) for each in (*self.rows, *others)), strict=True)]


class Banded(Pairwise[Args]):
    family = register_family(  # its parts are tuned
        Family.untuned("msa", "outer_product_mean", "pair_weighted_averaging")
    )

    @abstractmethod
    def prepare(self, args: Args, arithmetic: Arithmetic) -> Work:
        """The part of the formula that comes before the bands."""

    @abstractmethod
    def band(self, args: Args, arithmetic: Arithmetic, *tensors: Any) -> Tensor:
        """From a band of each of the rows, and what is shared. It reads no tensor of `args`."""

    def formula(self, args: Args, arithmetic: Arithmetic) -> Tensor:
        work = self.prepare(args, arithmetic)
        found = [self.band(args, arithmetic, *each, *work.shared) for each in work.bands()]
        return torch.cat(found, -3).to(update_dtype(args))

    def backward(self, grad: Tensor, needed: PerArgument, saved: Any) -> Gradients:
        if is_nested():
            return super().backward(grad, needed, saved)
        names = [name for name in self.tensor_names if getattr(needed, name)]
        own = zip(saved[: self.tensor_count], needed, strict=False)
        args = self.named((*(_leaf(*each) for each in own), *saved[self.tensor_count :]))
        with torch.enable_grad():
            work = self.prepare(args, self.arithmetic(args))
            grads = self._through_bands(args, work, grad)
        leaves = [getattr(args, name) for name in names]
        return dict(zip(names, _vjp([*work.rows, *work.shared], grads, leaves), strict=True))

    def _through_bands(self, args: Args, work: Work, grad: Tensor) -> list[Any]:
        """The gradients of the rows, and of what is shared. Those add up in fp32 or wider."""
        arithmetic, count = self.arithmetic(args), len(work.rows)
        pieces, sums = [], [None] * len(work.shared)
        for *rows, upstream in work.bands(grad):
            leaves = [_leaf(x, x is not None and x.requires_grad) for x in (*rows, *work.shared)]
            found = _vjp([self.band(args, arithmetic, *leaves)], [upstream], leaves)
            pieces.append(found[:count])
            sums = [*map(_sum, sums, found[count:])]
        joined = zip(*pieces, strict=True)
        return [None if each[0] is None else torch.cat(each, -3) for each in joined] + sums


def _leaf(x: Tensor | None, requires_grad: bool) -> Any:
    return None if x is None else x.detach().requires_grad_(requires_grad)


def _vjp(results: Sequence[Any], grads: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """For each leaf, its gradient, or None if it needs none."""
    pairs = [(x, x_grad) for x, x_grad in zip(results, grads, strict=True) if x_grad is not None]
    pairs = [(x, x_grad.to(x.dtype)) for x, x_grad in pairs if x.requires_grad]
    wanted = [each for each in leaves if each is not None and each.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    outputs, upstream = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, upstream, allow_unused=True))
    return [next(found) if each is not None and each.requires_grad else None for each in leaves]


def _sum(total: Tensor | None, term: Tensor | None) -> Any:
    if term is None:
        return None
    return (
        term.to(torch.promote_types(term.dtype, torch.float32)) if total is None else total + term
    )


def planes(args: Any, arithmetic: Arithmetic, x: Tensor, norm: Layer, layer: Layer) -> Tensor:
    """A projection of LayerNorm(x), from [..., I, J, C] to [..., channels, I, J]."""
    if arithmetic.on_kernels and arithmetic.dtype == update_dtype(args):
        found: Tensor = PAIR_BIAS.call(x, *norm, *layer, args.eps, args.precision)
        return found
    normal = arithmetic.normalise(x, norm[0], norm[1], args.eps)
    return arithmetic.project(normal, *layer).movedim(-1, -3)


def stacked(first: Layer, second: Layer) -> Layer:
    """One layer that gives the results of both."""
    weight = torch.cat([first[0], second[0]])
    if first[1] is None and second[1] is None:
        return weight, None
    return weight, torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in (first, second)])
