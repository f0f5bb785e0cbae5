"""The single track's attention, whose bias comes from the pair tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudakern.dispatch import autocast
from cudakern.ops.attention.core import ATTENTION
from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.gemm.linear import linear


def single_attention(
    normal: Tensor,
    z: Tensor,
    mask: Tensor | None,
    weights: Sequence[Any],
    eps: float,
    residual: Tensor | None = None,
) -> Tensor:
    """Gated attention over `normal` [..., N, C], with a bias from `z` [..., N, N, Cz].

    `weights` holds a weight and a bias for each of z's norm, its projection, the gate, the output,
    and q, k and v. Those three may be one projection, which gives q, k and v for each head in turn.
    """
    bias = PAIR_BIAS.call(z, *weights[:4], float(eps), None)
    return biased_attention(normal, bias, mask, weights[4:], residual)


def biased_attention(
    normal: Tensor,
    bias: Tensor,
    mask: Tensor | None,
    weights: Sequence[Any],
    residual: Tensor | None,
) -> Tensor:
    """The same with its `bias` [..., heads, N, N] given, and with `weights` from the gate's on."""
    gate, out, *projections = [weights[each : each + 2] for each in range(0, len(weights), 2)]
    dtype = autocast.dtype_for(normal)
    if dtype is not None and normal.dtype != torch.float64:
        normal = normal.to(dtype)  # once, and not in each projection

    *batch, heads, n, _ = bias.shape
    items, width = math.prod(batch), out[0].shape[1] // heads
    shape = items, 1, n, heads, 3 * width // len(projections)
    found = [linear(normal, *each).view(shape).transpose(2, 3) for each in projections]
    q, k, v = found if len(found) == 3 else found[0].chunk(3, -1)
    if mask is not None:
        mask = mask.expand(*batch, n).reshape(items, 1, 1, 1, n)
    o = ATTENTION.call(q, k, v, bias.view(items, 1, heads, n, n), mask, None, None, None)

    gates = linear(normal, *gate, activation="sigmoid")
    gated = (gates.view(items, 1, n, heads, width) * o.transpose(2, 3)).reshape(gates.shape)
    if residual is None or residual.dtype == gated.dtype:
        return linear(gated, *out, residual=residual)
    return residual + linear(gated, *out)
