"""The part of a block that updates the pair tensor, with each residual add in a kernel."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern.acceleration.folding import layouts
from cudakern.acceleration.folding.accelerated import Accelerated, trial_pairs
from cudakern.acceleration.folding.attention import AnyTriangleAttention, attend
from cudakern.acceleration.folding.flagged import Flagged, Given, drops_out, width_of
from cudakern.acceleration.folding.layouts import Layout, Parts
from cudakern.acceleration.folding.overwrite import add_update
from cudakern.acceleration.folding.transitions import AnyTransition, transform
from cudakern.acceleration.folding.trimul import AnyTrimul, widens
from cudakern.compat import can_bypass_dispatcher, children_of, in_forward_mode
from cudakern.dispatch import autocast
from cudakern.dispatch.autograd import is_needed
from cudakern.nn.bypass import may_bypass
from cudakern.ops.trimul.masks import broadcasts
from cudakern.ops.trimul.op import update

MULTIPLICATIONS = ("tri_mul_out", "tri_mul_in")
TRIANGLES = (*MULTIPLICATIONS, "tri_att_start", "tri_att_end")
_KINDS: dict[str, type[Accelerated]] = {
    **dict.fromkeys(TRIANGLES, AnyTriangleAttention),
    **dict.fromkeys(MULTIPLICATIONS, AnyTrimul),
}

Dropout = Callable[[Tensor, bool], Tensor]
"""Draws a triangle update's dropout mask, from `z` and whether the update is the ending node."""


class PairTrack(Flagged):
    """Where it cannot stand for the model's own code, that runs around the accelerated layers."""

    IMPORTS_KERNELS = False
    LAYOUTS: ClassVar[tuple[Layout, ...]] = ((),)
    TRANSPOSES: ClassVar[bool] = False
    """Whether the model makes its ending node from a starting one, by transposing `z`."""
    DROPOUT: ClassVar[str | None] = None
    """The function that applies dropout, in the module of the model's `forward`."""

    _dropout_function: ClassVar[Any]

    @classmethod
    def _members(cls, original: type[torch.nn.Module]) -> dict[str, Any]:
        function = inspect.unwrap(original.forward).__globals__.get(cls.DROPOUT)
        return super()._members(original) | {"_dropout_function": staticmethod(function)}

    def _read(self) -> Parts | str:
        """`sublayers` also holds each of `LAYERS`, with its own parts."""
        if isinstance(parts := super()._read(), str):
            return parts
        children = children_of(self)
        for name in type(self).LAYERS:
            layer = children.get(name)
            if not isinstance(layer, _KINDS.get(name, AnyTransition)):
                return f"its {name} is not accelerated"
            if not may_bypass(layer):
                return layouts.customised(name, layer)
            if (own := layer._parts()) is None:
                return f"its {name} was changed"
            parts.sublayers[name] = own
        if "tri_att_end" in parts.sublayers:
            nodes = children["tri_att_start"].starting, children["tri_att_end"].starting
            if not nodes[0] or nodes[1] != self.TRANSPOSES:
                return "its attention has other nodes"
        return parts

    def _dropout(self, parts: Parts) -> Dropout | None:
        """The model's own, if that is all that its training adds."""
        return None

    def _is_usual(
        self, parts: Parts, given: Given, z: Tensor, mask: Tensor | None, *others: Any
    ) -> bool:
        """Whether the model would only add each update to `z`, which keeps its shape and dtype."""
        if in_forward_mode():
            return False
        if self.training or drops_out(parts):
            if given.get("inplace_safe") or not (self.training and self._dropout(parts)):
                return False
        elif (
            given.get("inplace_safe")
            and torch.is_grad_enabled()
            and is_needed(z, mask, *others, *self.parameters())
        ):
            return False
        if z.dim() < 3 or (mask is not None and not broadcasts(mask.shape, z.shape[:-1])):
            return False
        if z.element_size() == 2 and autocast.dtype_for(z) not in (None, z.dtype):
            return False
        first = parts.sublayers["tri_mul_out"]
        rescales = first.sublayers[""]._rescales(bool(given.get("inplace_safe")))
        return not (rescales or widens(z, mask, first))

    def _update(
        self,
        parts: Parts,
        z: Tensor,
        mask: Tensor | None,
        *,
        is_own: bool = False,
        overwrites: bool = False,
        attends_first: bool = False,
        masks_transition: bool = False,
        keeps_dtype: bool = True,
    ) -> Tensor:
        """`z` after the triangle updates and the transition.

        A `z` that `is_own` may be written, and with `overwrites` it takes the result. Without
        `keeps_dtype`, the transition's mask may widen that.
        """
        # A compiler plans memory itself, and would copy for a call in place.
        is_eager = can_bypass_dispatcher((z,)) and not self._needs_gradient(parts, z, mask)
        may_write, x = is_own or overwrites, z
        if self.training and (dropout := self._dropout(parts)):
            x = _train_triangles(parts, x, mask, dropout)
        else:
            if attends_first:
                x, may_write = _attend_twice(parts, x, mask, is_eager, may_write), True
            x = _multiply_twice(parts, x, mask, is_eager, may_write)
            if not attends_first and "tri_att_end" in parts.sublayers:
                x = _attend_twice(parts, x, mask, is_eager, True)

        transition = parts.sublayers[type(self).LAYERS[-1]]
        if masks_transition and mask is not None and not keeps_dtype:
            x = x.to(torch.promote_types(x.dtype, mask.dtype))
        x = transform(x, transition, True, is_eager, mask if masks_transition else None)
        return z.copy_(x) if overwrites and x is not z else x

    def _needs_gradient(self, parts: Parts, z: Tensor, mask: Tensor | None) -> bool:
        weights = (x for name in type(self).LAYERS for x in parts.sublayers[name].weights)
        return torch.is_grad_enabled() and is_needed(z, mask, *weights)

    def _pairs(self) -> tuple[Tensor, Tensor]:
        return trial_pairs(width_of(children_of(self)["tri_mul_out"]))


def _multiply_twice(
    parts: Parts, z: Tensor, mask: Tensor | None, is_eager: bool, may_write: bool
) -> Tensor:
    """The op's in-place mode is slower, so the second call writes where the first one read."""
    result = z
    for name in MULTIPLICATIONS:
        own = parts.sublayers[name]
        direction = own.sublayers[""]._direction
        if not is_eager:
            result = update(result, mask, own.weights, direction, own.eps, residual=True)
            continue
        out = z if may_write and result is not z and z.is_contiguous() else None
        result = add_update(result, mask, own, direction, result is z and not may_write, out)
    return result


def _attend_twice(
    parts: Parts, z: Tensor, mask: Tensor | None, is_eager: bool, may_write: bool
) -> Tensor:
    start, end = parts.sublayers["tri_att_start"], parts.sublayers["tri_att_end"]
    z = attend(z, mask, start, "starting", False, True, is_eager and may_write)
    return attend(z, mask, end, "ending", _transposes_bias(end), True, is_eager)


def _transposes_bias(ending: Parts) -> bool:
    """A release whose layer has this option uses it for the ending node."""
    return "transpose_bias" in type(ending.sublayers[""])._defaults


def _train_triangles(parts: Parts, z: Tensor, mask: Tensor | None, dropout: Dropout) -> Tensor:
    for name in TRIANGLES:
        own, is_ending = parts.sublayers[name], name == TRIANGLES[-1]
        kept = dropout(z, is_ending)
        if name in MULTIPLICATIONS:
            direction = own.sublayers[""]._direction
            z = update(z, mask, own.weights, direction, own.eps, residual=True, dropout_mask=kept)
        else:
            node, transposes = "ending" if is_ending else "starting", _transposes_bias(own)
            z = attend(z, mask, own, node, is_ending and transposes, True, dropout_mask=kept)
    return z
