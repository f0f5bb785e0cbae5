"""Runs a known block's steps, each run of them that one of our ops covers as that op.

Between two convolutions of a channels-first model, the values are kept channels-last, which spares
both a transposition. They are put back before any other code can see them.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration import policy
from cudakern.acceleration.blocks.steps import AnyLayout, Gate, Join, add_to_kept, role_of
from cudakern.compat import member, parameters_of
from cudakern.dispatch.layout import suggests_channels_last
from cudakern.nn.bypass import count_batch, is_subclass
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.conv.functions import convolve
from cudakern.ops.gemm.gated_linear import gated_linear, gated_pair
from cudakern.ops.gemm.linear import linear
from cudakern.ops.norm.batch_norm import Norm

_ACTIVATIONS = tuple(filter(None, ACTIVATIONS))
_NORMS = "norm", "norm and activation", "frozen norm"
_ANY_LAYOUT = "conv", "any layout", "Fork", "Join", "norm", "frozen norm", *_ACTIVATIONS
_ADDS = operator.add, operator.iadd, add_to_kept


def run(steps: Sequence[Any], x: Any) -> Any:
    return _Run(steps, x, False, False).finish()


class _Run:
    def __init__(self, steps: Sequence[Any], x: Any, is_reordered: bool, is_inner: bool) -> None:
        self.x, self.is_reordered = x, is_reordered
        """The present value, and whether the model's own code would have it channels-first."""
        self._is_inner = is_inner
        self._pending = list(steps[::-1])
        self._kept: list[tuple[Any, bool]] = []
        self._step: Any = None
        self._role: str | None = None
        self._advance()

    def finish(self) -> Any:
        while self._role is not None:
            role, step = self._role, self._step
            if role == "conv":
                self._convolution(step)
                continue
            if self.is_reordered and role not in _ANY_LAYOUT:
                self._restore_layout()
            if role == "linear":
                self._linear(step)
                continue
            if role == "Fork":
                is_own = step.value is None
                self._kept.append((self.x, self.is_reordered) if is_own else (step.value, False))
            elif role == "Join":
                self._join(step, *self._shortcut(step))
            elif role == "Gate":
                self.x = _gate(step, self.x)
            else:
                self.x = (step.function if isinstance(step, AnyLayout) else step)(self.x)
            self._advance()
        if self.is_reordered and not self._is_inner:
            self._restore_layout()
        return self.x

    def _advance(self) -> None:
        """To the next step that does something. A block among the steps is replaced by its own."""
        pending = self._pending
        while pending:
            step = pending.pop()
            role = role_of(step)
            if role in ("block", "sequence"):
                inner = step._steps() if role == "block" else [*step]
                if inner is not None:
                    pending.extend(inner[::-1])
                    continue
                role = "other"
            if role != "nothing":
                self._step, self._role = step, role
                return
        self._step = self._role = None

    def _restore_layout(self) -> None:
        """`contiguous` would leave a single pixel's strides, which later ops take as a hint."""
        self.x, self.is_reordered = self.x.to(memory_format=torch.contiguous_format), False

    def _shortcut(self, join: Join) -> tuple[Any, bool]:
        kept, is_reordered = self._kept.pop()
        if join.shortcut is None:
            return kept, is_reordered
        inner = _Run([join.shortcut], kept, is_reordered, True)
        return inner.finish(), inner.is_reordered

    def _join(self, join: Join, kept: Any, is_kept_reordered: bool) -> None:
        if is_kept_reordered and not self.is_reordered:
            kept = kept.contiguous()
        elif self.is_reordered and not (is_kept_reordered or kept.is_contiguous()):
            self._restore_layout()
        self.x = join.combine(self.x, kept)

    def _take_activation(self) -> str | None:
        role = self._role
        if role not in _ACTIVATIONS:
            return None
        self._advance()
        return role

    def _is_at_add(self) -> bool:
        return self._role == "Join" and self._step.combine in _ADDS

    def _linear(self, layer: Any) -> None:
        x, (weight, bias) = self.x, layer.operands()
        call = None if weight is None else policy.call_of("matmul", x, weight, bias)
        self._advance()
        if call is not None and self._role in _ACTIVATIONS:
            if policy.product_pays(call, x, weight, policy.ACTIVATED_PRODUCT):
                self.x = linear(x, layer.cast_weight(), bias, activation=self._take_activation())
                return
        elif call is not None and self._is_at_add() and self._step.shortcut is None:
            kept, is_reordered = self._kept[-1]
            if (
                not is_reordered
                and _is_addable(kept, (*x.shape[:-1], weight.shape[0]), call.dtype, x)
                and kept.is_contiguous()
                and policy.product_pays(call, x, weight, policy.ADDED_PRODUCT)
            ):
                self.x = linear(x, layer.cast_weight(), bias, residual=self._kept.pop()[0])
                self._advance()
                return
        self.x = layer.forward(x)

    def _convolution(self, layer: Any) -> None:
        x, (weight, bias) = self.x, layer.operands()
        call = None if weight is None else policy.call_of("conv", x, weight, bias)
        self._advance()
        has_norm = call is not None and self._role in _NORMS and self._takes_norm(call, x)
        has_epilogue = has_norm or self._role in _ACTIVATIONS or self._is_at_add()
        is_training = has_norm and self._role != "frozen norm" and self._step.training
        if self.is_reordered and (call is None or _is_channels_last(weight)):
            self._restore_layout()
            x = self.x
        if call is None or not policy.convolution_pays(
            call, x, weight, layer.groups, has_epilogue, is_training
        ):
            self.x = layer._original.forward(layer, x)
            return

        x, geometry = layer._input_and_geometry(x, weight)
        is_first = self.is_reordered or (
            x.dim() == 4 and not (_is_channels_last(x) or _is_channels_last(weight))
        )
        norm = self._take_norm() if has_norm else None
        join = kept = residual = None
        if self._is_at_add():
            join, (kept, is_kept_reordered) = self._step, self._shortcut(self._step)
            shape = geometry.result_shape(layer._op, x.shape, weight.shape, layer.transposed)
            # The sum has the layout of its first term.
            is_alike = join.combine is not add_to_kept or is_kept_reordered
            self._advance()
            if _is_addable(kept, shape, call.dtype, x) and (
                is_first if is_kept_reordered else is_alike or _has_layout(kept, is_first, x)
            ):
                join, residual = None, kept
        activation = None if join else self._take_activation()
        goes_on = join or (self._is_inner if self._role is None else self._role in _ANY_LAYOUT)
        self.is_reordered = is_first and bool(goes_on)
        layout = self.is_reordered if is_first else None
        self.x = convolve(
            x,
            layer.cast_weight(),
            bias,
            geometry,
            layer.transposed,
            norm,
            residual,
            activation,
            layout,
        )
        if join:
            self._join(join, kept, is_kept_reordered)

    def _takes_norm(self, call: policy.Call, x: Tensor) -> bool:
        """A frozen norm is PyTorch's arithmetic on its buffers, whose dtype the result takes."""
        dtypes = (call.dtype,) if self._role == "frozen norm" else (call.dtype, torch.float32)
        norm, parameters = self._step, parameters_of(self._step)
        if self._role != "frozen norm" and not ("weight" in parameters and "bias" in parameters):
            return False
        vector = member(norm, "weight")
        vector = member(norm, "running_mean") if vector is None else vector
        return vector is None or (not is_subclass(vector) and vector.dtype in dtypes)

    def _take_norm(self) -> Norm:
        role, norm = self._role, self._step
        if role == "norm and activation":
            self._pending.extend([member(norm, "act"), member(norm, "drop")])
        self._advance()
        if role != "frozen norm":
            return count_batch(norm)
        vectors = [member(norm, name) for name in Norm._fields[:4]]
        return Norm(vectors[0], vectors[1], vectors[2], vectors[3], False, 0.0, norm.eps)


def _gate(step: Gate, x: Any) -> Any:
    gate, activation, up = step
    role = role_of(activation)
    if role in _ACTIVATIONS and role_of(gate) == "linear":
        weight, bias = gate.operands()
        others: Any = up.operands() if up is not None and role_of(up) == "linear" else (None, None)
        is_fit = weight is not None and (
            weight.shape[0] % 2 == 0
            if up is None
            else others[0] is not None and others[0].shape == weight.shape
        )
        call = policy.call_of("matmul", x, weight, bias, *others) if is_fit else None
        if call is not None and policy.product_pays(call, x, weight, policy.ACTIVATED_PRODUCT):
            if up is None:
                return gated_linear(x, gate.cast_weight(), bias, activation=role)
            return gated_pair(
                x, gate.cast_weight(), up.cast_weight(), bias, others[1], activation=role
            )
    if up is not None:
        return activation(gate(x)) * up(x)
    first, second = gate(x).chunk(2, dim=-1)
    return second * activation(first)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and suggests_channels_last(tensor)


def _has_layout(kept: Tensor, is_channels_first: bool, x: Tensor) -> bool:
    return kept.is_contiguous() if is_channels_first else kept.stride(1) == 1 == x.stride(1)


def _is_addable(kept: Any, shape: Sequence[int], dtype: torch.dtype, x: Tensor) -> bool:
    """Whether adding it neither broadcasts nor promotes."""
    return (
        type(kept) is type(x)
        and kept.dtype == dtype
        and kept.layout == torch.strided
        and kept.shape == shape
    )
