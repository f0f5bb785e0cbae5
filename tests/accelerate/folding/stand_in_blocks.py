"""Attention layers, transitions and blocks in the manner of the models that CI lacks.

A kernel flag that reaches their own attention imports cuEquivariance, as the models' does.
"""

import importlib

import torch
import torch.nn.functional as F
from torch import nn

from tests.accelerate.folding import stand_ins
from tests.accelerate.folding.stand_ins import LayerNorm, Linear


def attend(q, k, v, bias, mask, heads, use_kernel=False):
    """q, k and v are [..., N, C], `bias` [..., N, N, heads] and `mask` [..., N]."""
    if use_kernel:
        importlib.import_module("cuequivariance_torch")
    q, k, v = (each.unflatten(-1, (heads, -1)) for each in (q, k, v))
    logits = torch.einsum("...qhd,...khd->...qkh", q, k) * q.shape[-1] ** -0.5 + bias
    if mask is not None:
        logits = logits.masked_fill(mask[..., None, :, None] == 0, -1e9)
    return torch.einsum("...qkh,...khd->...qhd", logits.softmax(-2), v).flatten(-2)


class Attention(nn.Module):
    def __init__(self, c, heads, biased):
        super().__init__()
        self.heads, self.sigmoid = heads, nn.Sigmoid()
        for role in "qkvgo":
            self.add_module(f"linear_{role}", Linear(c, c, role in biased))

    def forward(self, x, bias, mask, use_kernel=False):
        q, k, v = self.linear_q(x), self.linear_k(x), self.linear_v(x)
        o = attend(q, k, v, bias, mask, self.heads, use_kernel)
        return self.linear_o(o * self.sigmoid(self.linear_g(x)))


class _TriangleAttention(nn.Module):
    projection, biased = "linear", ""

    def __init__(self, c, starting=True):
        super().__init__()
        self.starting, self.inf = starting, 1e9
        self.layer_norm, self.mha = LayerNorm(c), Attention(c, 2, self.biased)
        self.add_module(self.projection, Linear(c, 2, False))

    def compute(self, x, mask, use_kernel, transpose_bias=False):
        if not self.starting:
            x, mask = x.transpose(-2, -3), None if mask is None else mask.mT
        x = self.layer_norm(x)
        bias = getattr(self, self.projection)(x).unsqueeze(-4)
        y = self.mha(x, bias.transpose(-2, -3) if transpose_bias else bias, mask, use_kernel)
        return y if self.starting else y.transpose(-2, -3)


class BoltzTriangleAttention(_TriangleAttention):
    def forward(self, x, mask=None, chunk_size=None, use_kernels=False):
        return self.compute(x, mask, use_kernels)


class ProtenixTriangleAttention(_TriangleAttention):
    def forward(
        self, x, mask=None, chunk_size=None, triangle_attention="torch", inplace_safe=False
    ):
        return self.compute(x, mask, triangle_attention == "cuequivariance")


class OpenFoldTriangleAttention(_TriangleAttention):
    biased = "go"

    def forward(
        self,
        x,
        mask=None,
        chunk_size=None,
        use_memory_efficient_kernel=False,
        use_deepspeed_evo_attention=False,
        use_cuequivariance_attention=False,
        use_lma=False,
        inplace_safe=False,
    ):
        return self.compute(x, mask, use_cuequivariance_attention)


class OpenFold3TriangleAttention(_TriangleAttention):
    projection = "linear_z"

    def forward(self, x, mask=None, transpose_bias=False, use_cueq_triangle_kernels=False):
        return self.compute(x, mask, use_cueq_triangle_kernels, transpose_bias)


class BoltzTransition(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.norm, self.silu, self.fc3 = nn.LayerNorm(c), nn.SiLU(), nn.Linear(2 * c, c, False)
        self.fc1, self.fc2 = nn.Linear(c, 2 * c, False), nn.Linear(c, 2 * c, False)

    def forward(self, x, chunk_size=None):
        normal = self.norm(x)
        return self.fc3(self.fc2(normal) * self.silu(self.fc1(normal)))


class ProtenixTransition(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.layernorm1, self.linear_no_bias = LayerNorm(c), Linear(2 * c, c, False)
        self.linear_no_bias_a, self.linear_no_bias_b = (Linear(c, 2 * c, False) for _ in "ab")

    def forward(self, x):
        normal = self.layernorm1(x)
        hidden = self.linear_no_bias_b(normal) * F.silu(self.linear_no_bias_a(normal))
        return self.linear_no_bias(hidden).to(hidden.dtype if self.training else x.dtype)


class PairTransition(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.layer_norm, self.relu = LayerNorm(c), nn.ReLU()
        self.linear_1, self.linear_2 = Linear(c, 2 * c), Linear(2 * c, c)

    def forward(self, z, mask=None, chunk_size=None):
        y = self.linear_2(self.relu(self.linear_1(self.layer_norm(z))))
        return y * (torch.ones_like(z) if mask is None else mask[..., None])


class Rearrange(nn.Module):
    def forward(self, x):
        return x.movedim(-1, 1)


class BoltzAttentionPairBias(nn.Module):
    def __init__(self, c_s, c):
        super().__init__()
        for role in "qkvgo":
            self.add_module(f"proj_{role}", nn.Linear(c_s, c_s, role == "q"))
        self.proj_z = nn.Sequential(nn.LayerNorm(c), nn.Linear(c, 2, False), Rearrange())

    def forward(self, s, z, mask, k_in, multiplicity=1):
        bias = self.proj_z(z).movedim(1, -1).repeat_interleave(multiplicity, 0)
        o = attend(self.proj_q(s), self.proj_k(k_in), self.proj_v(k_in), bias, mask, 2)
        return self.proj_o(o * self.proj_g(s).sigmoid())


class ProtenixAttentionPairBias(nn.Module):
    def __init__(self, c_s, c):
        super().__init__()
        self.layernorm_a, self.layernorm_z = LayerNorm(c_s), LayerNorm(c)
        self.attention, self.linear_nobias_z = Attention(c_s, 2, "q"), Linear(c, 2, False)

    def forward(self, a, s, z, n_queries=None, n_keys=None):
        return self.attention(self.layernorm_a(a), self.linear_nobias_z(self.layernorm_z(z)), None)


class DropoutRowwise(nn.Module):
    shared = -3

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.25)

    def forward(self, x):
        return x * self.dropout(torch.ones_like(x.narrow(self.shared, 0, 1)))


class DropoutColumnwise(DropoutRowwise):
    shared = -2


def get_dropout_mask(rate, z, training, by_columns):
    rate *= training
    kept = (torch.rand(z.shape[:2], device=z.device) >= rate) / (1 - rate)
    return kept[:, None, :, None] if by_columns else kept[:, :, None, None]


class BoltzPairformerLayer(nn.Module):
    def __init__(self, c_s, c):
        super().__init__()
        self.tri_mul_out, self.tri_mul_in = stand_ins.BoltzOutgoing(c), stand_ins.BoltzIncoming(c)
        self.tri_att_start, self.tri_att_end = (BoltzTriangleAttention(c, x) for x in (True, False))
        self.transition_z, self.transition_s = BoltzTransition(c), BoltzTransition(c_s)
        self.pre_norm_s, self.s_post_norm = nn.LayerNorm(c_s), nn.Identity()
        self.attention, self.dropout = BoltzAttentionPairBias(c_s, c), 0.25

    def forward(self, s, z, mask, pair_mask, chunk_size_tri_attn=None, use_kernels=False):
        for layer in (self.tri_mul_out, self.tri_mul_in, self.tri_att_start, self.tri_att_end):
            kept = get_dropout_mask(self.dropout, z, self.training, layer is self.tri_att_end)
            z = z + kept * layer(z, pair_mask, use_kernels=use_kernels)
        z = z + self.transition_z(z)
        with torch.autocast("cuda", enabled=False):
            normal = self.pre_norm_s(s.float())
            s = s.float() + self.attention(normal, z, mask, normal)
            return self.s_post_norm(s + self.transition_s(s)), z


def add(z, update, inplace):
    return z.add_(update) if inplace else z + update


class _Block(nn.Module):
    def __init__(self, c, trimul, attention, transition, transposes=True):
        super().__init__()
        self.tri_mul_out, self.tri_mul_in = trimul(c, c, True), trimul(c, c, False)
        self.tri_att_start, self.tri_att_end = attention(c), attention(c, transposes)
        self.pair_transition = transition(c)

    def multiply(self, z, mask, inplace, dropout, **flags):
        for layer in (self.tri_mul_out, self.tri_mul_in):
            y = layer(z, mask, inplace_safe=inplace, _add_with_inplace=True, **flags)
            z = y if inplace else z + dropout(y)
        return z

    def attend(self, z, mask, inplace, dropout, flags, ending=None):
        z = add(z, dropout(self.tri_att_start(z, mask, **flags)), inplace).transpose(-2, -3)
        y = self.tri_att_end(z, None if mask is None else mask.mT, **flags, **ending or {})
        return add(z, dropout(y), inplace).transpose(-2, -3)


class ProtenixPairformerBlock(_Block):
    def __init__(self, c_s, c):
        super().__init__(c, stand_ins.Protenix, ProtenixTriangleAttention, ProtenixTransition)
        self.c_s, self.dropout_row = c_s, DropoutRowwise()
        self.attention_pair_bias = ProtenixAttentionPairBias(c_s, c)
        self.single_transition = ProtenixTransition(c_s)

    def forward(
        self,
        s,
        z,
        pair_mask,
        triangle_multiplicative="torch",
        triangle_attention="torch",
        inplace_safe=False,
        chunk_size=None,
    ):
        shared = pair_mask, inplace_safe, self.dropout_row
        z = self.multiply(z, *shared, triangle_multiplicative=triangle_multiplicative)
        z = self.attend(z, *shared, {"triangle_attention": triangle_attention})
        z = add(z, self.pair_transition(z), inplace_safe)
        s = s + self.attention_pair_bias(s, None, z)
        return s + self.single_transition(s), z


class PairStack(_Block):
    """OpenFold's."""

    def __init__(self, c):
        super().__init__(
            c, stand_ins.OpenFoldWithKernels, OpenFoldTriangleAttention, PairTransition
        )
        self.ps_dropout_row_layer = DropoutRowwise()

    def forward(
        self,
        z,
        pair_mask,
        chunk_size=None,
        use_deepspeed_evo_attention=False,
        use_cuequivariance_attention=False,
        use_cuequivariance_multiplicative_update=False,
        use_lma=False,
        inplace_safe=False,
        _mask_trans=True,
        _attn_chunk_size=None,
    ):
        shared = pair_mask, inplace_safe, self.ps_dropout_row_layer
        flags = {"use_cuequivariance_attention": use_cuequivariance_attention}
        z = self.attend(self.multiply(z, *shared), *shared, flags)
        return add(z, self.pair_transition(z, pair_mask if _mask_trans else None), inplace_safe)


class PairBlock(_Block):
    """OpenFold3's."""

    def __init__(self, c, transpose_bias=True):
        super().__init__(c, stand_ins.OpenFold3, OpenFold3TriangleAttention, PairTransition)
        self.ps_dropout_row_layer, self.transpose_bias = DropoutRowwise(), transpose_bias

    def forward(
        self,
        z,
        pair_mask,
        chunk_size=None,
        use_cueq_triangle_kernels=False,
        inplace_safe=False,
        _mask_trans=True,
    ):
        flags = {"use_cueq_triangle_kernels": use_cueq_triangle_kernels}
        dropout, ending = self.ps_dropout_row_layer, {"transpose_bias": self.transpose_bias}
        inplace = inplace_safe and not use_cueq_triangle_kernels
        z = self.multiply(z, pair_mask, inplace, dropout, **flags)
        z = self.attend(z, pair_mask, inplace_safe, dropout, flags, ending)
        return add(z, self.pair_transition(z, pair_mask if _mask_trans else None), inplace_safe)


class TemplatePairStackBlock(_Block):
    """OpenFold's."""

    def __init__(self, c, tri_mul_first):
        super().__init__(c, stand_ins.OpenFold, OpenFoldTriangleAttention, PairTransition, False)
        self.dropout_row, self.dropout_col = DropoutRowwise(), DropoutColumnwise()
        self.tri_mul_first = tri_mul_first

    def forward(
        self,
        z,
        mask,
        chunk_size=None,
        use_cuequivariance_attention=False,
        inplace_safe=False,
        _mask_trans=True,
    ):
        flags = {"use_cuequivariance_attention": use_cuequivariance_attention}
        if self.tri_mul_first:
            z = self.multiply(z, mask, inplace_safe, self.dropout_row)
        z = add(z, self.dropout_row(self.tri_att_start(z, mask, **flags)), inplace_safe)
        z = add(z, self.dropout_col(self.tri_att_end(z, mask, **flags)), inplace_safe)
        if not self.tri_mul_first:
            z = self.multiply(z, mask, inplace_safe, self.dropout_row)
        return add(z, self.pair_transition(z, mask if _mask_trans else None), inplace_safe)
