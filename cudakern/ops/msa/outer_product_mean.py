"""`outer_product_mean`: the update of the pair tensor from an MSA."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.dispatch import checks, foreign
from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.gemm.matmul import matmul
from cudakern.ops.msa.bands import ALIGNMENT, by_bands, stacked, wide
from cudakern.ops.pairwise import checks as pair_checks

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
) -> Tensor:
    """From `m` [..., S, N, C] and its `mask` [..., S, N] to [..., N, N, rows of out_weight].

        a, b   = mask * projections of LayerNorm(m)             # a_weight, b_weight: [H, C]
        y[i,j] = out(flatten(sum_s outer(a[s,i], b[s,j])) / count[i,j])

    `count` is sum_s mask[s,i] * mask[s,j] plus `count_eps`, or without that at least 1. With
    `divide_last` it divides the result of `out`, and so its bias too.
    """
    if not isinstance(m, Tensor) and foreign.is_array(m):
        return foreign.call(outer_product_mean, locals())
    layers = a_weight, a_bias, b_weight, b_bias, out_weight, out_bias
    _check(_Tensors(m, mask, norm_weight, norm_bias, *layers), eps, count_eps, divide_last)
    (depth, n), heights = m.shape[-3:-1], (a_weight.shape[0], b_weight.shape[0])

    # Each channel is an [N, S] plane, so the sum over the sequences is a product of two planes.
    projection = stacked((a_weight, a_bias), (b_weight, b_bias))
    planes = PAIR_BIAS.call(
        m.transpose(-2, -3), norm_weight, norm_bias, *projection, float(eps), None
    )
    dtype = planes.dtype
    if mask is None:
        count = planes.new_full((), depth, dtype=wide(dtype))
    else:
        present = mask.expand(m.shape[:-1]).mT.to(dtype).contiguous()
        planes = planes * present.unsqueeze(-3)
        count = matmul(present, present.mT, out_dtype=wide(dtype)).unsqueeze(-1)
    if depth % ALIGNMENT or n % ALIGNMENT:
        planes = F.pad(planes, (0, -depth % ALIGNMENT, 0, -n % ALIGNMENT))
    a, b = planes.split(heights, -3)

    weight = out_weight.unflatten(1, heights).mT.flatten(1)
    row_bytes = math.prod((*m.shape[:-3], *heights, n, dtype.itemsize))
    y = by_bands(partial(_project_band, n), a[..., :n, :], -2, row_bytes, b, weight)
    count = count.clamp(min=1) if count_eps is None else count + count_eps
    if out_bias is None:
        return torch.div(y, count).to(dtype)
    if divide_last:
        return torch.div(y + out_bias.to(count.dtype), count).to(dtype)
    return torch.addcdiv(out_bias.to(count.dtype), y, count).to(dtype)


def _project_band(n: int, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """The outer product is (b's channel, a's channel, row, column), so that needs no transpose."""
    outer = matmul(a.flatten(-3, -2).unsqueeze(-3), b.to(a.dtype).mT)
    pairs = outer.view(*a.shape[:-3], weight.shape[1], a.shape[-2] * b.shape[-2]).mT
    is_half = a.dtype == torch.float16  # which may lack the range, before the division
    y = matmul(pairs, weight.to(a.dtype).T, out_dtype=torch.float32 if is_half else None)
    return torch.unflatten(y, -2, (a.shape[-2], b.shape[-2]))[..., :n, :]


class _Tensors(NamedTuple):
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


def _check(args: _Tensors, eps: float, count_eps: float | None, divide_last: bool) -> None:
    pair_checks.options(_NAME, eps, divide_last=divide_last)
    if count_eps is not None:
        pair_checks.epsilon(_NAME, "count_eps", count_eps)
    pair_checks.tensors(_NAME, args, len(args), ("a_weight", "b_weight", "out_weight"))
    pair_checks.input_shape(_NAME, "m", args.m, "[..., S, N, C]", args.m.dim() >= 3)
    *rows, c = args.m.shape
    if args.mask is not None:
        checks.broadcasts(_NAME, "mask", args.mask, rows)
    a, b = (pair_checks.rows_of(_NAME, args, name, "H", c) for name in ("a_weight", "b_weight"))
    out = pair_checks.rows_of(_NAME, args, "out_weight", "Cz", a * b)
    shapes = pair_checks.with_biases(norm=(c,), a=(a, c), b=(b, c), out=(out, a * b))
    pair_checks.parameter_shapes(_NAME, args, shapes, f"C = {c} and these weights")
