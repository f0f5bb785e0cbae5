"""The layers of the denoisers' transformers, in fp32 inference. Other calls are the model's."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.acceleration.folding.accelerated import RESIDUES, trial_pairs
from cudakern.acceleration.folding.attention import AnyAttention, members_of, trial_single
from cudakern.acceleration.folding.flagged import Flagged, Given, is_fast_inference
from cudakern.acceleration.folding.layouts import Layout, Parts, has_path
from cudakern.compat import children_of
from cudakern.dispatch import autocast
from cudakern.dispatch.branches import concurrently
from cudakern.nn.single_attention import biased_attention
from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.gemm.gated_linear import gated_pair
from cudakern.ops.gemm.linear import linear
from cudakern.ops.trimul.masks import broadcasts


def _is_usual(parts: Parts, x: Tensor, *others: Tensor) -> bool:
    """OpenFold3 samples under an autocast to float32."""
    if not is_fast_inference(x) or autocast.dtype_for(x) not in (None, torch.float32):
        return False
    return all(each is None or each.dtype == torch.float32 for each in (x, *others, *parts.weights))


def _gates(s: Tensor, weights: list[Any]) -> Tensor:
    return linear(s, *weights, activation="sigmoid")


def _gated(update: Callable[[], Tensor], s: Tensor, weights: list[Any]) -> Tensor:
    y, gates = concurrently(update, lambda: _gates(s, weights))
    return gates * y


class AdaptiveNorm(Flagged):
    """A layout gives the norms of `a` and of `s`, and the projections to a scale and a shift."""

    NAMED = "AdaLN|AdaptiveLayerNorm"
    LAYOUTS = (
        ("a_norm", "s_norm", "s_scale", "s_bias"),
        ("layernorm_a", "layernorm_s", "linear_s", "linear_nobias_s"),
        ("layer_norm_a", "layer_norm_s", "linear_g", "linear_s", "sigmoid"),
    )
    INPUTS = ("a s",)

    def _run(self, parts: Parts, given: Given, a: Tensor, s: Tensor) -> Any:
        if not _is_usual(parts, a, s):
            return None
        w, eps = parts.weights, parts.sublayers[type(self)._layout[1]].eps
        s = F.layer_norm(s, w[4].shape[1:], w[2], w[3], eps)
        shift, scale, normal = concurrently(
            lambda: linear(s, *w[6:]),
            lambda: _gates(s, w[4:6]),
            lambda: F.layer_norm(a, w[4].shape[:1], w[0], w[1], parts.eps),
        )
        return torch.addcmul(shift, scale, normal)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return tuple(map(trial_single, parts.weights[4].shape))


class _Transition(Flagged):
    """A layout gives the output's gate, the projection down, and then those up."""

    NAMED = "ConditionedTransition"
    CALLED: ClassVar[tuple[str, ...]] = ("adaln",)
    INPUTS = ("a s", "a s mask")

    def _run(self, parts: Parts, given: Given, a: Tensor, s: Tensor, mask: Any = None) -> Any:
        if not _is_usual(parts, a, s):
            return None
        w, norm = parts.weights, children_of(self)[type(self).CALLED[0]]
        y = _gated(lambda: linear(self._hidden(norm(a, s), w[4:]), *w[2:4]), s, w[:2])
        return y if mask is None else y * mask.unsqueeze(-1)

    def _hidden(self, x: Tensor, w: list[Any]) -> Tensor:
        return gated_pair(x, w[0], w[2], w[1], w[3])

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return *map(trial_single, parts.weights[0].shape), trial_pairs(1)[1][:, 0]


class BoltzConditionedTransition(_Transition):
    """It multiplies a gated unit, whose gate is the second half, by a third projection."""

    LAYOUTS = (
        (
            *("output_projection", "output_projection.0", "output_projection.1", "b_to_a"),
            *("swish_gate", "swish_gate.0", "swish_gate.1", "a_to_b"),
        ),
    )

    def _hidden(self, x: Tensor, w: list[Any]) -> Tensor:
        up, gate = w[0].chunk(2)
        up_bias, gate_bias = (None, None) if w[1] is None else w[1].chunk(2)
        unit, third = concurrently(
            lambda: gated_pair(x, gate, up, gate_bias, up_bias), lambda: linear(x, *w[2:])
        )
        return unit * third


class ProtenixConditionedTransition(_Transition):
    LAYOUTS = (("linear_s", "linear_nobias_b", "linear_nobias_a1", "linear_nobias_a2"),)


class OpenFold3ConditionedTransition(_Transition):
    CALLED = ("layer_norm",)
    LAYOUTS = (
        (
            *("linear_g", "sigmoid", "linear_out"),
            *("swiglu", "swiglu.linear_a", "swiglu.linear_b", "swiglu.swish"),
        ),
    )


class BoltzDenoiserAttention(AnyAttention):
    """Its `z` is the bias. Each of `multiplicity` samples in a row has the same one."""

    NAMED = "AttentionPairBias"
    LAYOUTS = (tuple(f"proj_{x}" for x in "goqkv"),)
    CALLED = ("proj_z",)
    INPUTS = ("s z mask k_in",)
    OPTIONS = ("multiplicity",)

    num_heads: int

    @classmethod
    def _layout_of(cls, module: torch.nn.Module) -> Layout | None:
        return None if has_path(module, "proj_z.0") else super()._layout_of(module)

    def _run(
        self, parts: Parts, given: Given, s: Tensor, z: Tensor, mask: Tensor, keys: Tensor
    ) -> Any:
        if not (_is_usual(parts, s, keys) and s.dim() == keys.dim() == 3 and z.dim() == 4):
            return None
        batch, pairs = z.shape[0] * given.get("multiplicity", 1), (s.shape[1], keys.shape[1])
        if (s.shape[0], keys.shape[0], *z.shape[1:]) != (batch, batch, *pairs, self.num_heads):
            return None
        if not (mask.dim() == 2 and broadcasts(mask.shape, keys.shape[:2])):
            return None
        return biased_attention(s, children_of(self)["proj_z"](z), mask, parts.weights, None, keys)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        (z, mask), width = trial_pairs(self.num_heads), parts.weights[0].shape[1]
        return trial_single(width), z, mask[:, 0], trial_single(width)


class BoltzDenoiserLayer(Flagged):
    """Boltz-2 gates its attention here, and not in that layer."""

    NAMED = "DiffusionTransformerLayer"
    LAYOUTS = (
        (
            *("output_projection", "output_projection.0", "output_projection.1"),
            "output_projection_linear",
        ),
    )
    CALLED = CHILDREN = ("adaln", "pair_bias_attn", "transition", "post_lnorm")
    INPUTS = ("a s bias mask",)
    OPTIONS = ("to_keys", "multiplicity")

    def _run(
        self, parts: Parts, given: Given, a: Tensor, s: Tensor, bias: Tensor, mask: Tensor
    ) -> Any:
        if not _is_usual(parts, a, s):
            return None
        norm, attention, transition, last_norm = (children_of(self)[x] for x in type(self).CALLED)

        def attend() -> Any:
            keys = normal = norm(a, s)
            kept = mask
            if (to_keys := given.get("to_keys")) is not None:
                keys, kept = to_keys(normal), to_keys(mask.unsqueeze(-1)).squeeze(-1)
            samples = given.get("multiplicity", 1)
            return attention(s=normal, z=bias, mask=kept, multiplicity=samples, k_in=keys)

        x = torch.addcmul(a, *concurrently(attend, lambda: _gates(s, parts.weights[:2])))
        return last_norm(x + transition(x, s))

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        bias, mask = trial_pairs(children_of(self)["pair_bias_attn"].num_heads)
        return *map(trial_single, parts.weights[0].shape), bias, mask[:, 0]

    def _trials(self, parts: Parts) -> list[Given]:
        (usual,) = super()._trials(parts)
        return [usual, usual | {"to_keys": lambda x: x.flip(1)}]


class _ConditionedAttention(AnyAttention):
    """A layout ends with the output's gate, and then the attention's own projections."""

    NAMED = "AttentionPairBias"
    PRECISION: ClassVar[str | None] = None

    def _attend(self, parts: Parts, a: Tensor, s: Tensor, bias: Tensor, mask: Any) -> Tensor:
        w, norm = parts.weights[-12:], children_of(self)[type(self).CALLED[0]]
        rest = bias, mask, w[2:], None, None, type(self).PRECISION
        return _gated(lambda: biased_attention(norm(a, s), *rest), s, w[:2])

    def _tracks(self, parts: Parts) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        a, s = map(trial_single, parts.weights[-12].shape)
        z, mask = trial_pairs(parts.weights[-14].shape[1])
        return a, s, z, mask[:, 0]


def _shares_pairs(a: Tensor, s: Tensor, pairs: tuple[int, ...]) -> bool:
    """Whether those are the pairs of `a` [..., N, C], perhaps one set for all its samples."""
    *batch, n, _ = a.shape
    is_shared = pairs in ((*batch, n, n), (*batch[:-1], 1, n, n)) and len(pairs) == a.dim()
    return is_shared and broadcasts(s.shape[:-1], a.shape[:-1]) and math.prod(pairs) > 0


class ProtenixDenoiserAttention(_ConditionedAttention):
    LAYOUTS = (
        ("layernorm_z", "linear_nobias_z", "linear_a_last", *members_of("attention", "goqkv")),
    )
    CALLED = ("layernorm_a",)
    INPUTS = ("a s z",)
    OPTIONS = ("n_queries", "n_keys", "enable_efficient_fusion")
    PRECISION = "ieee"  # it calls PyTorch's fused attention, which never rounds to TF32

    def _run(self, parts: Parts, given: Given, a: Tensor, s: Tensor, z: Tensor) -> Any:
        """With `enable_efficient_fusion`, `z` comes normalised and with its channels first."""
        is_normal, w = given.get("enable_efficient_fusion"), parts.weights
        pairs = (*z.shape[:-3], *z.shape[-2:]) if is_normal else tuple(z.shape[:-1])
        if given.get("n_queries") or not (_is_usual(parts, a, s, z) and _shares_pairs(a, s, pairs)):
            return None
        if is_normal:
            bias = ((w[2] * w[0]) @ z.flatten(-2)).unflatten(-1, z.shape[-2:])
        else:
            bias = PAIR_BIAS.call(z, *w[:4], parts.eps, None)
        return self._attend(parts, a, s, bias, None)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return self._tracks(parts)[:3]

    def _trials(self, parts: Parts) -> list[Given]:
        trials = super()._trials(parts)
        if "enable_efficient_fusion" in self._defaults:
            z = trials[0]["z"].movedim(-1, 1)
            trials.append(trials[0] | {"z": z, "enable_efficient_fusion": True})
        return trials


class ProtenixAtomAttention(Flagged):
    """Over windows of atoms. Their pairs have 16 channels, on which PyTorch's norm is slow."""

    NAMED = "AttentionPairBias"
    LAYOUTS = (("layernorm_z", "linear_nobias_z", "linear_a_last"),)
    CALLED = CHILDREN = ("layernorm_a", "layernorm_kv", "attention")
    INPUTS = ("a s z n_queries n_keys",)
    OPTIONS = ("enable_efficient_fusion",)

    def _run(
        self, parts: Parts, given: Given, a: Tensor, s: Tensor, z: Tensor, *window: Any
    ) -> Any:
        if not (_is_usual(parts, a, s, z) and z.dim() == a.dim() + 2 and z.shape[-3:-1] == window):
            return None
        w = parts.weights
        norm, key_norm, attention = (children_of(self)[x] for x in type(self).CALLED)
        bias = PAIR_BIAS.call(z, *w[:4], parts.eps, None).transpose(-3, -4)
        options = {x: given[x] for x in ("n_queries", "n_keys", "inplace_safe", "chunk_size")}

        def attend() -> Any:
            q = norm(a=a, s=s)
            return attention(q_x=q, kv_x=key_norm(a=q, s=s), trunked_attn_bias=bias, **options)

        return _gated(attend, s, w[4:])

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        a, s = map(trial_single, parts.weights[4].shape)
        return a, s, torch.randn(1, math.ceil(RESIDUES / 2), 2, 4, parts.weights[2].shape[1]), 2, 4


class OpenFold3DenoiserAttention(_ConditionedAttention):
    NAMED = "DiffusionAttentionPairBias"
    LAYOUTS = (("linear_z", "linear_ada_out", "sigmoid", *members_of("mha", "goqkv")),)
    CALLED = ("layer_norm_a",)
    INPUTS = ("a z s mask",)

    def _run(self, parts: Parts, given: Given, a: Tensor, z: Tensor, s: Tensor, mask: Any) -> Any:
        if not (_is_usual(parts, a, s, z) and _shares_pairs(a, s, tuple(z.shape[:-1]))):
            return None
        if mask is not None and not broadcasts(mask.shape, a.shape[:-1]):
            return None
        return self._attend(parts, a, s, linear(z, *parts.weights[:2]).movedim(-1, -3), mask)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        a, s, z, mask = self._tracks(parts)
        return a, z, s, mask


DENOISER_LAYERS = (
    *(AdaptiveNorm, BoltzConditionedTransition, ProtenixConditionedTransition),
    *(OpenFold3ConditionedTransition, BoltzDenoiserAttention, BoltzDenoiserLayer),
    *(ProtenixAtomAttention, ProtenixDenoiserAttention, OpenFold3DenoiserAttention),
)
