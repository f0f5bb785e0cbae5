"""`outer_product_mean`: the update of the pair tensor from an MSA."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.compat import zero_padded
from cudakern.dispatch import checks, foreign
from cudakern.dispatch.layout import Result
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.msa.banded import ALIGNMENT, Banded, Work, planes, stacked
from cudakern.ops.pairwise import checks as pair_checks
from cudakern.ops.pairwise.operator import Arithmetic
from cudakern.ops.pairwise.precision import native_options, precision_for, update_dtype

_NAME = "outer_product_mean"


def outer_product_mean(
    m: Tensor,
    mask: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    a_weight: Tensor,
    a_bias: Tensor | None = None,
    b_weight: Tensor,
    b_bias: Tensor | None = None,
    out_weight: Tensor,
    out_bias: Tensor | None = None,
    eps: float = 1e-5,
    count_eps: float | None = None,
    divide_last: bool = False,
    precision: object = None,
) -> Tensor:
    """From `m` [..., S, N, C] and its `mask` [..., S, N] to [..., N, N, rows of out_weight].

        a, b   = mask * projections of LayerNorm(m)             # a_weight, b_weight: [H, C]
        y[i,j] = out(flatten(sum_s outer(a[s,i], b[s,j])) / count[i,j])

    `count` is sum_s mask[s,i] * mask[s,j] plus `count_eps`, or without that at least 1. With
    `divide_last` it divides the result of `out`, and so its bias too. `precision` is as in
    `trimul`.
    """
    if not isinstance(m, Tensor) and foreign.is_array(m):
        return foreign.call(outer_product_mean, locals())
    _check_options(eps, count_eps, divide_last)
    result: Tensor = OUTER_PRODUCT_MEAN.call(
        *(m, mask, norm_weight, norm_bias, a_weight, a_bias, b_weight, b_bias),
        *(out_weight, out_bias, float(eps), None if count_eps is None else float(count_eps)),
        *(divide_last, precision_for(_NAME, precision, m)),
    )
    return result


def _check_options(eps: float, count_eps: float | None, divide_last: bool) -> None:
    pair_checks.options(_NAME, eps, divide_last=divide_last)
    if count_eps is not None:
        pair_checks.epsilon(_NAME, "count_eps", count_eps)


class Call(NamedTuple):
    m: Tensor
    mask: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    a_weight: Tensor
    a_bias: Tensor | None
    b_weight: Tensor
    b_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    eps: float
    count_eps: float | None
    divide_last: bool
    precision: str | None


class _OuterProductMean(Banded[Call]):
    name = _NAME
    schema = (
        "(Tensor m, Tensor? mask, Tensor? norm_weight, Tensor? norm_bias, Tensor a_weight, "
        "Tensor? a_bias, Tensor b_weight, Tensor? b_bias, Tensor out_weight, Tensor? out_bias, "
        "float eps, float? count_eps, bool divide_last, str? precision) -> Tensor"
    )
    Arguments = Call

    def output(self, args: Call) -> Result:
        _check_options(args.eps, args.count_eps, args.divide_last)
        pair_checks.precision(_NAME, args.precision)
        pair_checks.tensors(_NAME, args, self.tensor_count, ("a_weight", "b_weight", "out_weight"))
        pair_checks.input_shape(_NAME, "m", args.m, "[..., S, N, C]", args.m.dim() >= 3)
        *batch, depth, n, c = args.m.shape
        if args.mask is not None:
            checks.broadcasts(_NAME, "mask", args.mask, [*batch, depth, n])
        a, b = (pair_checks.rows_of(_NAME, args, name, "H", c) for name in ("a_weight", "b_weight"))
        out = pair_checks.rows_of(_NAME, args, "out_weight", "Cz", a * b)
        shapes = pair_checks.with_biases(norm=(c,), a=(a, c), b=(b, c), out=(out, a * b))
        pair_checks.parameter_shapes(_NAME, args, shapes, f"C = {c} and these weights")
        return Result((*batch, n, n, out), update_dtype(args))

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """As in csrc/msa/outer_product.cpp."""
        options = native_options(views) | {"divide_last": views.divide_last}
        options |= {} if views.count_eps is None else {"count_eps": views.count_eps}
        return Problem(views[: self.tensor_count], (out,), options)

    def prepare(self, args: Call, arithmetic: Arithmetic) -> Work:
        """Each channel is an [N, S] plane, so the sum over the sequences is a product of two."""
        (*batch, depth, n, _), heights = args.m.shape, [len(args.a_weight), len(args.b_weight)]
        layer = stacked((args.a_weight, args.a_bias), (args.b_weight, args.b_bias))
        norm = args.norm_weight, args.norm_bias
        both = planes(args, arithmetic, args.m.transpose(-2, -3), norm, layer)
        if args.mask is None:
            count = both.new_full((n, 1, 1), depth, dtype=arithmetic.wide)
        else:
            present = args.mask.expand(args.m.shape[:-1]).mT.to(both.dtype).contiguous()
            both = both * present.unsqueeze(-3)
            count = arithmetic.multiply(present, present.mT, is_wide=True).unsqueeze(-1)
        count = count.clamp(min=1) if args.count_eps is None else count + args.count_eps
        a, b = zero_padded(both, -n % ALIGNMENT, -depth % ALIGNMENT).split(heights, -3)
        shared = b.contiguous(), args.out_weight.to(both.dtype), args.out_bias
        row_bytes = math.prod((*batch, *heights, n, both.dtype.itemsize))
        return Work((a[..., :n, :].transpose(-2, -3).contiguous(), count), shared, row_bytes)

    def band(self, args: Call, arithmetic: Arithmetic, *tensors: Any) -> Tensor:
        """The outer product is (row, a's channel, b's channel, column), and is read transposed."""
        a, count, b, weight, bias = tensors
        outer = arithmetic.multiply(a.flatten(-3, -2), b.flatten(-3, -2).mT)
        outer = outer.view(*a.shape[:-2], weight.shape[1], b.shape[-2])
        is_half = a.dtype == torch.float16  # which may lack the range, before the division
        sums = arithmetic.multiply(weight, outer, is_half).mT[..., : args.m.shape[-2], :]
        if bias is None:
            return torch.div(sums, count)
        if args.divide_last:
            return torch.div(sums + bias.to(count.dtype), count)
        return torch.addcdiv(bias.to(count.dtype), sums, count)


OUTER_PRODUCT_MEAN = _OuterProductMean()
