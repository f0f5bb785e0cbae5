"""A sampler, a denoiser and its layers in the manner of the models that CI lacks."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.accelerate.folding.stand_in_blocks import Attention, Rearrange, attend
from tests.accelerate.folding.stand_ins import Linear


class AdaLN(nn.Module):
    def __init__(self, c, c_s):
        super().__init__()
        self.a_norm = nn.LayerNorm(c, elementwise_affine=False)
        self.s_norm = nn.LayerNorm(c_s, eps=0.1, bias=False)
        self.s_scale, self.s_bias = nn.Linear(c_s, c), nn.Linear(c_s, c, bias=False)

    def forward(self, a, s):
        s = self.s_norm(s)
        return self.s_bias(s) + self.a_norm(a) * self.s_scale(s).sigmoid()


class ConditionedTransition(nn.Module):
    def __init__(self, c, c_s):
        super().__init__()
        self.adaln, self.linear_s = AdaLN(c, c_s), Linear(c_s, c, True)
        self.linear_nobias_a1, self.linear_nobias_a2 = (Linear(c, 2 * c, False) for _ in range(2))
        self.linear_nobias_b = Linear(2 * c, c, False)

    def forward(self, a, s):
        a = self.adaln(a, s)
        hidden = F.silu(self.linear_nobias_a1(a)) * self.linear_nobias_a2(a)
        return self.linear_nobias_b(hidden) * self.linear_s(s).sigmoid()


class BoltzAttentionPairBias(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.num_heads, self.proj_z = 2, Rearrange()
        for role in "qkvgo":
            self.add_module(f"proj_{role}", nn.Linear(c, c, bias=role == "q"))

    def forward(self, s, z, mask, k_in, multiplicity=1):
        q, k, v = self.proj_q(s), self.proj_k(k_in), self.proj_v(k_in)
        bias = self.proj_z(z).repeat_interleave(multiplicity, 0).movedim(1, -1)
        return self.proj_o(attend(q, k, v, bias, mask, 2) * self.proj_g(s).sigmoid())


class DiffusionTransformerLayer(nn.Module):
    def __init__(self, c, c_s):
        super().__init__()
        self.adaln, self.pair_bias_attn = AdaLN(c, c_s), BoltzAttentionPairBias(c)
        self.output_projection_linear = nn.Linear(c_s, c)
        self.output_projection = nn.Sequential(self.output_projection_linear, nn.Sigmoid())
        self.transition, self.post_lnorm = ConditionedTransition(c, c_s), nn.LayerNorm(c)

    def forward(self, a, s, bias=None, mask=None, to_keys=None, multiplicity=1):
        x, window = self.adaln(a, s), to_keys or (lambda each: each)
        y = self.pair_bias_attn(x, bias, window(mask[..., None])[..., 0], window(x), multiplicity)
        a = a + y * self.output_projection(s)
        return self.post_lnorm(a + self.transition(a, s))


class _WindowAttention(nn.Module):
    """Only weights each query by its window's bias."""

    def forward(self, q_x, kv_x, trunked_attn_bias, n_queries, n_keys, inplace_safe, chunk_size):
        first, second = trunked_attn_bias.mean(-1).flatten(-2)[..., : q_x.shape[-2]].unbind(-2)
        return q_x * first[..., None] + kv_x * second[..., None]


class AtomAttentionPairBias(nn.Module):
    def __init__(self, c, c_s, c_z):
        super().__init__()
        self.layernorm_a, self.layernorm_kv = AdaLN(c, c_s), AdaLN(c, c_s)
        self.layernorm_z, self.linear_nobias_z = nn.LayerNorm(c_z), Linear(c_z, 2, False)
        self.attention, self.linear_a_last = _WindowAttention(), Linear(c_s, c, True)

    def forward(self, a, s, z, n_queries=None, n_keys=None, inplace_safe=False, chunk_size=None):
        q, bias = self.layernorm_a(a, s), self.linear_nobias_z(self.layernorm_z(z)).movedim(-1, -4)
        y = self.attention(q, self.layernorm_kv(q, s), bias, n_queries, n_keys, False, None)
        return y * self.linear_a_last(s).sigmoid()


class DiffusionAttentionPairBias(nn.Module):
    def __init__(self, c, c_s, c_z):
        super().__init__()
        self.layer_norm_a, self.linear_ada_out = AdaLN(c, c_s), Linear(c_s, c, True)
        self.linear_z, self.mha = Linear(c_z, 2, False), Attention(c, 2, "q")
        self.sigmoid = nn.Sigmoid()

    def forward(self, a, z, s, mask=None, use_cueq_triangle_kernels=False):
        y = self.mha(self.layer_norm_a(a, s), self.linear_z(z), mask, use_cueq_triangle_kernels)
        return y * self.sigmoid(self.linear_ada_out(s))


class DiffusionModule(nn.Module):
    """`extra` is one more step, with which tests give it other habits."""

    def __init__(self, c=32):
        super().__init__()
        self.single_conditioner, self.extra, self.gain = nn.Linear(c, c), nn.Identity(), 1.0
        self.token_transformer = nn.ModuleList(
            [BoltzAttentionPairBias(c), ConditionedTransition(c, c)]
        )

    def forward(self, x, times, s, feats, multiplicity=1):
        s = self.single_conditioner(s) * times[:, None, None].cos() * feats["scale"]
        attention, transition = self.token_transformer
        x = x + attention(x, feats["bias"], feats["mask"], x, multiplicity)
        return self.gain * self.extra(x + transition(x, s))


class AtomDiffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.score_model = DiffusionModule()

    def sample(self, given, steps=8, before=lambda *_: None):
        """Each step's result. `before` takes the sampler, `given` and the step's number."""
        found = []
        for step in range(steps):
            before(self, given, step)
            samples = given["multiplicity"]
            x = torch.randn(samples, *given["s"].shape[1:], device=given["s"].device)
            found.append(self.score_model(x, times=torch.full_like(x[:, 0, 0], step), **given))
        return found


def conditioning(device, n=13):
    with torch.device(device):
        feats = {"bias": torch.randn(1, n, n, 2), "mask": (torch.arange(n)[None] < n - 2).float()}
        s = torch.randn(1, n, 32)
    return {"s": s, "feats": feats | {"scale": torch.tensor(2.0)}, "multiplicity": 2}
