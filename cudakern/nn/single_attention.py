"""The single track's attention, whose bias comes from the pair tensor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudakern.dispatch import autocast
from cudakern.dispatch.branches import concurrently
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
    keys: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """The same with its `bias` [..., heads, Q, K] given, and with `weights` from the gate's on.

    If `normal` has more items than the bias, each run of them shares one. k and v are projections
    of `keys` [..., K, C], or else of `normal`. `precision` is that of the core.
    """
    gate, out, *projections = [weights[each : each + 2] for each in range(0, len(weights), 2)]
    dtype = autocast.dtype_for(normal)
    if dtype is not None and normal.dtype != torch.float64:
        normal = normal.to(dtype)  # once, and not in each projection

    *shared, heads, n, count = bias.shape
    batch, items, width = normal.shape[:-2], math.prod(shared), out[0].shape[1] // heads
    rows = math.prod(batch) // items if items else 1

    def project(x: Tensor, own: Sequence[Any]) -> Tensor:
        shape = items, rows, x.shape[-2], heads, own[0].shape[0] // heads
        return linear(x, *own).view(shape).transpose(2, 3)

    keys = normal if keys is None else keys
    *found, gates = concurrently(
        *[partial(project, keys if i else normal, each) for i, each in enumerate(projections)],
        partial(linear, normal, *gate, activation="sigmoid"),
    )
    q, k, v = found if len(found) == 3 else found[0].chunk(3, -1)
    if mask is not None:
        mask = mask.expand(*batch, count).reshape(items, rows, 1, 1, count)
    bias = bias.reshape(items, 1, heads, n, count)
    o = ATTENTION.call(q, k, v, bias, mask, None, None, precision)
    gated = (gates.view(items, rows, n, heads, width) * o.transpose(2, 3)).reshape(gates.shape)
    if residual is None or residual.dtype == gated.dtype:
        return linear(gated, *out, residual=residual)
    return residual + linear(gated, *out)
