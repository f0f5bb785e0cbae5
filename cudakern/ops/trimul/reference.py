"""TriMul's formula."""

import torch
from torch import Tensor

from cudakern.ops.pairwise.operator import Arithmetic
from cudakern.ops.trimul.call import Call


def trimul(call: Call, arithmetic: Arithmetic, dropout_mask: Tensor | None = None) -> Tensor:
    x, mask, dtype = call.x, call.mask, arithmetic.dtype

    def normalise(rows: Tensor, name: str) -> Tensor:
        return arithmetic.normalise(rows, *call.parameters(name, arithmetic.wide), call.eps)

    def project(rows: Tensor, name: str) -> Tensor:
        return arithmetic.project(rows, *call.parameters(name, dtype))

    def gated(value: str, gate: str) -> Tensor:
        product = project(z, gate).sigmoid() * project(z, value)
        return product if mask is None else product * mask.unsqueeze(-1).to(dtype)

    z = normalise(x, "norm_in")
    if call.p_b_weight is None:
        a, b = gated("p_in", "g_in").chunk(2, dim=-1)
    else:
        a, b = gated("p_in", "g_in"), gated("p_b", "g_b")
    a, b = a.movedim(-1, -3).contiguous(), b.movedim(-1, -3).contiguous()
    a, b = (a, b.mT) if call.direction == "outgoing" else (a.mT, b)
    t = arithmetic.multiply(a, b, is_wide=dtype == torch.float16)  # its sums outgrow fp16
    t = normalise(t.movedim(-3, -1), "norm_out")
    g = project(z, "g_out").sigmoid()
    y = g * project(t, "p_out") if call.gate == "output" else project(g * t, "p_out")
    y = y if dropout_mask is None else y * dropout_mask
    return (x + y if call.residual else y).to(call.result_dtype)
