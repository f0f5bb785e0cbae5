"""Our ops in terms of PyTorch's, for tools that know only those."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.compat import no_autocast
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import OPERATORS, Gradient, Operator
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.conv import reference as conv_reference
from cudakern.ops.conv.geometry import geometry_of
from cudakern.ops.conv.operators import CONVOLUTIONS
from cudakern.ops.flops import FORMULAS
from cudakern.ops.gemm.reference import halves


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for `ExportedProgram.run_decompositions` that leaves none of our ops."""
    return {each.registered: functools.partial(_decomposed, each) for each in OPERATORS.values()}


def product_ops() -> list[Any]:
    """The ops that hold a matrix product or a convolution, which a selective checkpoint saves."""
    return [
        OPERATORS[name].registered for name in FORMULAS if not isinstance(OPERATORS[name], Gradient)
    ]


def _decomposed(operator: Operator[Any, Any], *arguments: Any) -> Any:
    """The references compute in fp32, so the common ops have forms that keep their dtype."""
    args = operator.rounded(operator.with_defaults(arguments), arguments)
    with no_autocast():
        found = _FORMS.get(operator.name, operator.reference)(args)
    if operator.result_count == 1:
        return _laid_out(found, operator.output(args))
    pairs = zip(found, (operator.output(args), *operator.aux_outputs(args)), strict=True)
    return tuple(_laid_out(x, each) if each else args[0].new_empty(0) for x, each in pairs)


def _laid_out(values: Tensor, like: Result) -> Tensor:
    """With no op in place, since the program is functional by now."""
    order = like.dims[::-1]
    ordered = values.to(like.dtype).permute(order).contiguous()
    return ordered.permute([order.index(dim) for dim in range(len(order))])


def _activated(
    pre_activation: Callable[[Any], Tensor], is_gated: bool, is_training: bool, args: Any
) -> Any:
    pre, activate = pre_activation(args), ACTIVATIONS[args.activation]
    result = activate(pre[0]) * pre[1] if is_gated else activate(pre)
    return (result, pre.clone()) if is_training else result


def _linear(args: Any) -> Tensor:
    y = F.linear(args.x, args.weight, args.bias)
    return y if args.residual is None else y + args.residual


def _convolution(operator: Any, args: Any) -> Tensor:
    shape, geometry = operator.output(args).shape, geometry_of(args)
    y = conv_reference.unwidened(
        args.x, args.weight, args.bias, shape, *geometry, operator.transposed
    )
    if args.mean is None and (args.norm_weight is not None or args.norm_bias is not None):
        return operator.reference(args)  # type: ignore[no-any-return]
    y = (
        y
        if args.mean is None
        else F.batch_norm(y, args.mean, args.var, args.norm_weight, args.norm_bias, eps=args.eps)
    )
    return ACTIVATIONS[args.activation](y if args.residual is None else y + args.residual)


def _grouped_mm(args: Any) -> Tensor:
    """Each group multiplies every row, since an exported program's shapes are fixed."""
    a, b, offsets = args
    groups = (torch.arange(a.shape[0], device=a.device)[:, None] >= offsets.cummax(0).values).sum(
        1, True
    )
    result: Tensor = a.new_zeros(a.shape[0], b.shape[2])
    for group in range(b.shape[0]):
        result = torch.where(groups == group, a @ b[group], result)
    return result


def _max_pool(args: Any) -> Any:
    window = args.kernel_size, args.stride, args.padding, args.dilation
    found, indices = F.max_pool2d(args.x, *window, args.ceil_mode, True)
    if not args.keeps_positions:
        return found, None
    places = indices // args.x.shape[3], indices % args.x.shape[3]
    taps = []
    for axis, place in enumerate(places):
        starts = torch.arange(found.shape[2 + axis], device=found.device) * args.stride[axis]
        starts = (starts if axis else starts[:, None]) - args.padding[axis]
        taps.append((place - starts) // args.dilation[axis])
    return found, taps[0] * args.kernel_size[1] + taps[1]


_PRE_ACTIVATIONS: dict[str, Callable[[Any], Tensor]] = {
    "fused_linear": _linear,
    "gated_linear": lambda args: halves(F.linear(args.x, args.weight, args.bias)),
    "gated_pair": lambda args: torch.stack([F.linear(*args.gate), F.linear(*args.up)]),
}
_FORMS: dict[str, Callable[[Any], Any]] = {
    **{
        name + suffix: functools.partial(_activated, pre, "gated" in name, bool(suffix))
        for name, pre in _PRE_ACTIVATIONS.items()
        for suffix in ("", "_training")
    },
    **{each.name: functools.partial(_convolution, each) for each in CONVOLUTIONS.values()},
    "grouped_mm": _grouped_mm,
    "max_pool2d": _max_pool,
}
