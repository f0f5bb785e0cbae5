"""`pair_weighted_averaging`: the update of an MSA from the pair tensor."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.dispatch import autocast, checks, foreign
from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.gemm.linear import linear
from cudakern.ops.gemm.matmul import matmul
from cudakern.ops.msa.bands import ALIGNMENT, by_bands, stacked, wide
from cudakern.ops.pairwise import checks as pair_checks

_NAME = "pair_weighted_averaging"
_MASKED_LOGIT = -1e9


def pair_weighted_averaging(
    m: Tensor,
    z: Tensor,
    mask: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    pair_norm_weight: Tensor | None = None,
    pair_norm_bias: Tensor | None = None,
    bias_weight: Tensor,
    value_weight: Tensor,
    value_bias: Tensor | None = None,
    gate_weight: Tensor,
    gate_bias: Tensor | None = None,
    out_weight: Tensor,
    out_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Averages each sequence of `m` [..., S, N, C], with weights from `z` [..., N, N, Cz].

        w      = softmax_j(pair_bias(z), where mask[i,j])       # bias_weight: [heads, Cz]
        n      = LayerNorm(m)                                   # value_weight: [heads * D, C]
        y[s,i] = out(sigmoid(gate(n[s,i])) * sum_j w[i,j] * value(n[s,j]))

    A masked logit is -1e9, so a row with every key masked gives the mean of the values.
    """
    if not isinstance(m, Tensor) and foreign.is_array(m):
        return foreign.call(pair_weighted_averaging, locals())
    norm, pair_norm = (norm_weight, norm_bias), (pair_norm_weight, pair_norm_bias)
    value, gate, out = (value_weight, value_bias), (gate_weight, gate_bias), (out_weight, out_bias)
    _check(_Tensors(m, z, mask, *norm, *pair_norm, bias_weight, *value, *gate, *out), eps)

    logits, n = PAIR_BIAS.call(z, *pair_norm, bias_weight, None, float(eps), None), m.shape[-2]
    dtype, logits = logits.dtype, logits.to(wide(logits.dtype))
    if mask is not None:
        logits = logits.masked_fill((mask == 0).expand(z.shape[:-1]).unsqueeze(-3), _MASKED_LOGIT)
    w = F.pad(logits.softmax(-1).to(dtype), (0, -n % ALIGNMENT) * 2)
    row_bytes = math.prod((*m.shape[:-3], value_weight.shape[0], n, dtype.itemsize))
    shared = w, *norm, *stacked(value, gate), *out
    return by_bands(partial(_average_band, float(eps)), m, -3, row_bytes, *shared)


def _average_band(eps: float, m: Tensor, w: Tensor, *parameters: Any) -> Tensor:
    """Each channel is an [S, N] plane, so a head's average is one product."""
    (*batch, depth, n, c), (heads, padded) = m.shape, w.shape[-3:-1]
    if padded > n:  # unlike zeros, a residue has a finite norm at any eps
        m = torch.cat([m, m[..., :1, :].expand(*batch, depth, padded - n, c)], -2)
    values, gates = PAIR_BIAS.call(m, *parameters[:4], eps, None).chunk(2, -3)
    dtype, width = values.dtype, values.shape[-3] // heads
    o = matmul(values.reshape(*batch, heads, width * depth, padded), w.to(dtype).mT)
    gated = (gates.sigmoid() * o.view(gates.shape)).flatten(-2).mT
    weight, bias = parameters[4:]
    y = linear(gated, weight.to(dtype), None if bias is None else bias.to(dtype))
    return y.view(*batch, depth, padded, y.shape[-1])[..., :n, :]


class _Tensors(NamedTuple):
    m: Tensor
    z: Tensor
    mask: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    pair_norm_weight: Tensor | None
    pair_norm_bias: Tensor | None
    bias_weight: Tensor
    value_weight: Tensor
    value_bias: Tensor | None
    gate_weight: Tensor
    gate_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None


def _check(args: _Tensors, eps: float) -> None:
    required = "z", "bias_weight", "value_weight", "gate_weight", "out_weight"
    pair_checks.options(_NAME, eps)
    pair_checks.tensors(_NAME, args, len(args), required)
    m, z = args.m, args.z
    pair_checks.input_shape(_NAME, "m", m, "[..., S, N, C]", m.dim() >= 3)
    *batch, _, n, c = m.shape
    form = "[..., N, N, C] for an m of [..., S, N, C]"
    pair_checks.input_shape(_NAME, "z", z, form, tuple(z.shape[:-1]) == (*batch, n, n))
    is_cast = autocast.dtype_for(m) is not None and torch.float64 not in (m.dtype, z.dtype)
    if z.dtype != m.dtype and not is_cast:
        raise TypeError(f"{_NAME}: z is {z.dtype}; outside autocast it must be {m.dtype}, as m is")
    if args.mask is not None:
        checks.broadcasts(_NAME, "mask", args.mask, z.shape[:-1])
    heads = pair_checks.rows_of(_NAME, args, "bias_weight", "heads", z.shape[-1])
    h = pair_checks.rows_of(_NAME, args, "value_weight", "heads * D", c)
    if h % heads:
        raise ValueError(
            f"{_NAME}: value_weight has {h} rows; that must be a multiple of bias_weight's {heads}"
        )
    out = pair_checks.rows_of(_NAME, args, "out_weight", "C", h)
    norms = {"norm": (c,), "pair_norm": (z.shape[-1],)}
    shapes = pair_checks.with_biases(**norms, value=(h, c), gate=(h, c), out=(out, h))
    pair_checks.parameter_shapes(_NAME, args, shapes, f"C = {c} and heads * D = {h}")
