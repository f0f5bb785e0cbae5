"""`linear`: one op for a product and its bias, and one that adds a residual and an activation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from cudakern.compat import allows_tf32
from cudakern.dispatch import checks, foreign
from cudakern.dispatch.autograd import is_nested
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients, Operator
from cudakern.dispatch.problem import PerArgument, Problem, Tensors, View, Views
from cudakern.ops.gemm import reference
from cudakern.ops.gemm.activated import Activated
from cudakern.ops.gemm.activation_grad import activation_grad
from cudakern.ops.gemm.matmul import (
    FAMILY,
    Form,
    Matmul,
    batch_first,
    gradient_dtypes,
    matmul,
    product_options,
    rows,
)


class LinearArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


class _Saved(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    out_dtypes: PerArgument


class _FusedArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    activation: str | None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias + residual)`, in one kernel.

    `x` is [..., K] and `weight` [N, K]. `bias` and `residual` broadcast to the result, [..., N].
    `weight` may be [K], as in `F.linear`, and the result then lacks N.
    """
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(linear, locals())
    if isinstance(weight, Tensor) and weight.dim() == 1:
        bias, residual = _as_column(bias), _as_column(residual)
        return linear(x, weight[None], bias, activation=activation, residual=residual).squeeze(-1)
    if bias is not None and isinstance(bias, Tensor) and bias.dim() > 1:
        bias = checked_bias("linear", x, weight, bias)
        if bias.dim() > 1 and residual is None:
            bias, residual = None, bias
        elif bias.dim() > 1 and residual is not None:  # the epilogue adds only one matrix
            _fused.check(_fused.autocast((x, weight, None, residual, activation)))
            product = linear(x, weight, bias)
            return reference.activate(product + residual.to(product.dtype), activation)
    if activation is None and residual is None:
        result: Tensor = _linear.call(x, weight, bias)
        return result
    return _fused.apply(x, weight, bias, residual, activation=activation)


def _as_column(given: Any) -> Any:
    return given[..., None] if isinstance(given, Tensor) and given.dim() else given


def checked_bias(op: str, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A bias of several dimensions; as a vector, if it has only one row."""
    checks.typed_tensor(op, "x", x, checks.FLOATS)
    cast: tuple[Tensor, ...] = _fused.autocast((x, weight, None, bias, None))
    x, weight, _, bias, _ = cast
    shape = product_shape(op, x, weight, None)
    checks.alike_tensors(op, checks.FLOATS, x=x, bias=bias)
    checks.broadcasts(op, "bias", bias, shape if len(shape) > 1 else (1, *shape))
    return bias.flatten() if math.prod(bias.shape[:-1]) == 1 else bias


def product_shape(
    op: str, x: Tensor, weight: Tensor, bias: Any, prefix: str = ""
) -> tuple[int, ...]:
    """Check the tensors of `x @ weight.T + bias`. `prefix` starts the names of the last two."""
    given = {f"{prefix}weight": weight, **({} if bias is None else {f"{prefix}bias": bias})}
    checks.operands(op, checks.FLOATS, x=x, **given)
    if weight.dim() != 2:
        raise ValueError(f"{op}: {prefix}weight has shape {tuple(weight.shape)}; it must be [N, K]")
    n, k = weight.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(
            f"{op}: x has shape {tuple(x.shape)}; with a weight of shape {(n, k)} "
            f"it must be [..., {k}]"
        )
    if bias is not None and (bias.dim() > 1 or (bias.numel() != n and bias.numel() != 1)):
        raise ValueError(
            f"{op}: {prefix}bias has shape {tuple(bias.shape)}; with a weight of shape {(n, k)} "
            f"it must be [{n}], or one value"
        )
    return (*x.shape[:-1], n)


def bias_view(bias: View | None, weight: View) -> View | None:
    """A bias of one value is broadcast to the weight's rows."""
    return bias and bias.expanded(weight.shape[:1])


def product_operands(views: PerArgument) -> tuple[View, View, View | None]:
    """The core's a, b and bias. Here and below, a record has `x`, `weight` and `bias`."""
    return views.x, views.weight.transposed, bias_view(views.bias, views.weight)


def product_gradient_inputs(needed: PerArgument, args: Any) -> tuple[Any, Any, None]:
    """`x`, the weight and the bias, with None for those that `product_gradients` will not read."""
    return args.x if needed.weight else None, args.weight if needed.x else None, None


def product_gradients(
    grad: Tensor, needed: PerArgument, args: Any, out_dtypes: PerArgument
) -> Gradients:
    """Autograd sums the gradient of a bias of one value."""
    flat = rows(grad) if needed.weight or needed.bias else grad
    ones = flat.new_ones(flat.shape[0]) if needed.bias else None
    dtype = out_dtypes.weight
    return {
        "x": matmul(grad, args.weight) if needed.x else None,
        "weight": matmul(flat.mT, rows(args.x), out_dtype=dtype) if needed.weight else None,
        "bias": _bias_grad.call(ones, flat, out_dtypes.bias) if needed.bias else None,
    }


def product_tangent(tangents: PerArgument, args: Any) -> Tensor:
    """The tangents of `x`, the weight and the bias may all be None."""
    x, weight, dx, dweight, dbias = args.x, args.weight, tangents.x, tangents.weight, tangents.bias
    if dx is not None:
        return linear(dx, weight, dbias, residual=None if dweight is None else linear(x, dweight))
    if dweight is not None:
        return linear(x, dweight, dbias)
    zeros: Tensor = x.new_zeros(*x.shape[:-1], weight.shape[0])
    return zeros if dbias is None else zeros + dbias


class _BiasGrad(Matmul):
    """Ones times a gradient. Under this name it counts no FLOPs, like PyTorch's sum."""

    name = "linear_bias_grad"


class _Linear(Operator[LinearArguments, _Saved]):
    name = "linear"
    schema = "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor"
    Arguments = LinearArguments
    weights = 1, 2
    family = FAMILY
    tf32_flags = staticmethod(allows_tf32)

    def output(self, args: LinearArguments) -> Result:
        return Result(product_shape("linear", *args), args.x.dtype)

    def reference(self, args: LinearArguments) -> Tensor:
        return F.linear(*args)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        a, b, bias = product_operands(views)
        return Problem((a, b, bias), (out,), product_options(a, b, bias))

    def save(self, needed: PerArgument, args: LinearArguments, aux: Tensors) -> _Saved:
        return _Saved(*product_gradient_inputs(needed, args), gradient_dtypes(args))

    def backward(self, grad: Tensor, needed: PerArgument, saved: _Saved) -> Gradients:
        return product_gradients(grad, needed, saved, saved.out_dtypes)

    def jvp(self, tangents: PerArgument, args: LinearArguments) -> Tensor:
        return product_tangent(tangents, args)

    def vmap(self, dims: PerArgument, args: LinearArguments) -> tuple[Tensor, int]:
        x = batch_first(args.x, dims.x)
        if dims.weight is None and dims.bias is None:
            return self.call(x, args.weight, args.bias), 0
        weight = batch_first(args.weight, dims.weight)
        bias = None if args.bias is None else batch_first(args.bias, dims.bias)
        items = [None if each is None else checks.one_item(each) for each in (x, weight, bias)]
        shape = self.check(items).shape
        result = matmul(x.reshape(x.shape[0], math.prod(shape[:-1]), x.shape[-1]), weight.mT)
        if bias is not None:
            result = result + bias.reshape(bias.shape[0], 1, math.prod(bias.shape[1:]))
        return result.reshape(result.shape[0], *shape), 0


class _Fused(Activated):
    form = Form.LINEAR
    function = "linear"
    tensors = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual"
    Arguments = _FusedArguments
    weights = 1, 2
    pre_activation = staticmethod(reference.linear_pre_activation)
    activate = staticmethod(reference.activate)

    def shape(self, args: _FusedArguments) -> tuple[int, ...]:
        shape = product_shape("linear", args.x, args.weight, args.bias)
        if args.residual is not None:
            checks.alike_tensors("linear", checks.FLOATS, x=args.x, residual=args.residual)
            checks.broadcasts("linear", "residual", args.residual, shape)
        return shape

    def operands(self, views: PerArgument, out: View) -> Views:
        return *product_operands(views), views.residual and views.residual.expanded(out.shape)

    def gradient_inputs(self, needed: PerArgument, args: _FusedArguments) -> Sequence[Any]:
        return *product_gradient_inputs(needed, args), None, args.activation

    def pre_activation_grad(self, grad: Any, aux_grad: Any, pre: Any, activation: Any) -> Tensor:
        if grad is not None and activation is not None:
            differentiate = reference.activation_grad if is_nested() else activation_grad
            grad = differentiate(grad, pre, activation)
        found: Tensor = aux_grad if grad is None else grad if aux_grad is None else grad + aux_grad
        return found

    def gradients(
        self, grad: Tensor, needed: PerArgument, args: _FusedArguments, out_dtypes: PerArgument
    ) -> Gradients:
        found = product_gradients(grad, needed, args, out_dtypes)
        found["residual"] = grad if needed.residual else None
        return found

    def pre_activation_tangent(self, tangents: PerArgument, args: _FusedArguments) -> Tensor:
        found = product_tangent(tangents, args)
        return found if tangents.residual is None else found + tangents.residual

    def vmap(self, dims: PerArgument, args: _FusedArguments) -> Any:
        if dims.x is None or dims.weight is not None or dims.bias is not None:
            return super().vmap(dims, args)
        x, residual = batch_first(args.x, dims.x), args.residual
        if residual is None:
            self.shape(args._replace(x=checks.one_item(x)))
        else:
            residual = batch_first(residual, dims.residual)
            self.shape(args._replace(x=checks.one_item(x), residual=checks.one_item(residual)))
            residual = residual[(slice(None), *[None] * (x.dim() - residual.dim()))]
        return self.call_on_batch(args._replace(x=x, residual=residual))


_linear, _fused, _bias_grad = _Linear(), _Fused("fused_linear"), _BiasGrad()
