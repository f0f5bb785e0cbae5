"""`gated_linear`: both projections of a gated unit (SwiGLU, GeGLU, GLU), and their product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.dispatch import autograd, checks, foreign
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument, View, Views
from cudakern.ops.gemm import reference
from cudakern.ops.gemm.activated import Activated
from cudakern.ops.gemm.activation_grad import gate_grad
from cudakern.ops.gemm.linear import (
    LinearArguments,
    bias_view,
    checked_bias,
    linear,
    product_gradient_inputs,
    product_gradients,
    product_operands,
    product_shape,
    product_tangent,
)
from cudakern.ops.gemm.matmul import Form, batch_first


def gated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = "silu"
) -> Tensor:
    """`activation(gate) * up`, where `gate, up = linear(x, weight, bias).chunk(2, -1)`.

    `x` is [..., K], `weight` [2N, K] with the gate's rows first. `bias` broadcasts to [..., 2N].
    It is one kernel, unless the bias differs from row to row.
    """
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(gated_linear, locals())
    if bias is not None and isinstance(bias, Tensor) and bias.dim() > 1:
        bias = checked_bias("gated_linear", x, weight, bias)
        if bias.dim() > 1:  # the gated epilogue adds no matrix
            _joined.check(_joined.autocast((x, weight, None, activation)))
            return reference.gate(reference.halves(linear(x, weight, bias)), activation)
    return _joined.apply(x, weight, bias, activation=activation)


def gated_pair(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
) -> Tensor:
    """`gated_linear`, for a model that holds the two halves of the weight apart."""
    return _pair.apply(x, gate_weight, up_weight, gate_bias, up_bias, activation=activation)


class _JoinedArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: str | None


class _PairArguments(NamedTuple):
    x: Tensor
    gate_weight: Tensor
    up_weight: Tensor
    gate_bias: Tensor | None
    up_bias: Tensor | None
    activation: str | None

    @property
    def gate(self) -> LinearArguments:
        return LinearArguments(self.x, self.gate_weight, self.gate_bias)

    @property
    def up(self) -> LinearArguments:
        return LinearArguments(self.x, self.up_weight, self.up_bias)


class _Gated(Activated):
    """The pre-activation is [2, ..., N]. The backward products take its gradient as [..., 2N]."""

    activate = staticmethod(reference.gate)

    def pre_activation_grad(self, grad: Any, aux_grad: Any, pre: Any, activation: Any) -> Tensor:
        if grad is None:
            return torch.cat(aux_grad.unbind(), -1)
        found = (reference.gate_grad if autograd.is_nested() else gate_grad)(grad, pre, activation)
        return found if aux_grad is None else found + torch.cat(aux_grad.unbind(), -1)

    def vmap(self, dims: PerArgument, args: Any) -> Any:
        if any(dim is not None for dim in dims._replace(x=None)):
            return super().vmap(dims, args)
        x = batch_first(args.x, dims.x)
        self.output(args._replace(x=checks.one_item(x)))
        return self.call_on_batch(args._replace(x=x))


class _Joined(_Gated):
    form = Form.GATED
    function = "gated_linear"
    tensors = "Tensor x, Tensor weight, Tensor? bias"
    Arguments = _JoinedArguments
    weights = 1, 2
    pre_activation = staticmethod(reference.gated_pre_activation)

    def shape(self, args: _JoinedArguments) -> tuple[int, ...]:
        x, weight, bias, _ = args
        if isinstance(weight, Tensor) and (weight.dim() != 2 or weight.shape[0] % 2):
            raise ValueError(
                f"gated_linear: weight has shape {tuple(weight.shape)}; "
                "it must be [2N, K]: the gate's rows, and then as many more"
            )
        *outer, width = product_shape("gated_linear", x, weight, bias)
        return (*outer, width // 2)

    def operands(self, views: PerArgument, out: View) -> Views:
        return product_operands(views)

    def gradient_inputs(self, needed: PerArgument, args: _JoinedArguments) -> Sequence[Any]:
        return *product_gradient_inputs(needed, args), args.activation

    def gradients(
        self, grad: Tensor, needed: PerArgument, args: _JoinedArguments, out_dtypes: PerArgument
    ) -> Gradients:
        return product_gradients(grad, needed, args, out_dtypes)

    def pre_activation_tangent(self, tangents: PerArgument, args: _JoinedArguments) -> Tensor:
        return reference.halves(product_tangent(tangents, args)).contiguous()


class _Pair(_Gated):
    form = Form.GATED_PAIR
    function = "gated_pair"
    tensors = "Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias"
    Arguments = _PairArguments
    weights = 1, 2, 3, 4
    pre_activation = staticmethod(reference.pair_pre_activation)

    def shape(self, args: _PairArguments) -> tuple[int, ...]:
        shape = product_shape("gated_pair", *args.gate, prefix="gate_")
        if product_shape("gated_pair", *args.up, prefix="up_") != shape:
            raise ValueError(
                f"gated_pair: up_weight has shape {tuple(args.up_weight.shape)}; "
                f"it must have gate_weight's, {tuple(args.gate_weight.shape)}"
            )
        return shape

    def operands(self, views: PerArgument, out: View) -> Views:
        gate, up = views.gate_weight, views.up_weight
        biases = bias_view(views.gate_bias, gate), bias_view(views.up_bias, gate)
        return views.x, gate.transposed, up.transposed, *biases

    def gradient_inputs(self, needed: PerArgument, args: _PairArguments) -> Sequence[Any]:
        x = args.x if needed.gate_weight or needed.up_weight else None
        weights = (args.gate_weight, args.up_weight) if needed.x else (None, None)
        return x, *weights, None, None, args.activation

    def gradients(
        self, grad: Tensor, needed: PerArgument, args: _PairArguments, out_dtypes: PerArgument
    ) -> Gradients:
        first, second = reference.halves(grad).unbind()
        gate = product_gradients(first, needed.gate, args.gate, out_dtypes.gate)
        up = product_gradients(second, needed.up._replace(x=False), args.up, out_dtypes.up)
        return {
            "x": linear(second, args.up_weight.mT, residual=gate["x"]) if needed.x else None,
            "gate_weight": gate.get("weight"),
            "up_weight": up.get("weight"),
            "gate_bias": gate.get("bias"),
            "up_bias": up.get("bias"),
        }

    def pre_activation_tangent(self, tangents: PerArgument, args: _PairArguments) -> Tensor:
        gate = product_tangent(tangents.gate, args.gate)
        return torch.stack([gate, product_tangent(tangents.up, args.up)])


_joined, _pair = _Joined("gated_linear"), _Pair("gated_pair")
