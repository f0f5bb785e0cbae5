"""The models' triangle attention layers, and the attention of their single tracks."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern.acceleration.folding.accelerated import RESIDUES, trial_pairs
from cudakern.acceleration.folding.flagged import Flagged, Given
from cudakern.acceleration.folding.layouts import Layout, Parts
from cudakern.dispatch import autocast
from cudakern.nn.single_attention import single_attention
from cudakern.ops.attention.layer import SELF_ATTENTION
from cudakern.ops.pairwise import dropout
from cudakern.ops.trimul.masks import broadcasts

_LEAST_INF = 1e4
"""The models subtract their `inf` from a masked logit. This one still leaves it no weight."""


def members_of(container: str, projections: str) -> Layout:
    return container, f"{container}.sigmoid", *(f"{container}.linear_{x}" for x in projections)


class AnyAttention(Flagged):
    def _read(self) -> Parts | str:
        inf = self.__dict__.get("inf", _LEAST_INF)
        return super()._read() if inf >= _LEAST_INF else f"its inf is only {inf}"


class AnyTriangleAttention(AnyAttention):
    NAMED = r"tri(angle|angular)?_?att"
    LAYOUTS = tuple(("layer_norm", x, *members_of("mha", "qkvgo")) for x in ("linear", "linear_z"))
    INPUTS = ("x mask",)
    OPTIONS = ("transpose_bias",)

    starting: bool

    def _read(self) -> Parts | str:
        if isinstance(parts := super()._read(), str):
            return parts
        w = parts.weights
        if not (w[3] is None and w[5] is None and w[7] is None and w[9] is None):
            return "it has a bias on q, k, v or the logits' projection"
        weights = [w[0], w[1], w[4], w[6], w[8], w[2], *w[10:]]
        return Parts(weights, parts.sublayers, parts.eps)

    def _run(self, parts: Parts, given: Given, x: Tensor, mask: Tensor | None) -> Any:
        node = "starting" if self.starting else "ending"
        return attend(x, mask, parts, node, bool(given.get("transpose_bias")))

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return trial_pairs(parts.weights[2].shape[1])


def attend(
    x: Tensor,
    mask: Tensor | None,
    parts: Parts,
    node: str,
    transpose_bias: bool,
    residual: bool = False,
    inplace: bool = False,
    dropout_mask: Tensor | None = None,
) -> Tensor:
    dropout_mask = dropout.prepared(SELF_ATTENTION.name, dropout_mask, x, residual, inplace)
    options = node, transpose_bias, parts.eps, None, residual, inplace
    return SELF_ATTENTION.call_or_overwrite(x, mask, *parts.weights, dropout_mask, *options)


class PairBiased(AnyAttention):
    """A trunk's. A denoiser's has other sublayers or arguments."""

    NAMED = "AttentionPairBias"
    NORMS: ClassVar[tuple[str | None, str]]
    """The paths of the single track's norm, which comes first in the layout, and of z's."""

    def _attend(
        self, parts: Parts, given: Given, s: Tensor, z: Tensor, mask: Tensor | None
    ) -> Tensor | None:
        """A block of ours may give a `residual`."""
        norm, pair_norm = type(self).NORMS
        weights = parts.weights[2:] if norm else parts.weights
        if not fits_single_attention(s, z, mask, weights[-2]):
            return None
        # The models' norms differ in their casts.
        normal = parts.sublayers[norm].forward(s) if norm else s
        eps = parts.sublayers[pair_norm].eps
        return single_attention(normal, z, mask, weights, eps, given.get("residual"))

    def _tracks(self, parts: Parts) -> tuple[Tensor, Tensor, Tensor]:
        z, mask = trial_pairs(parts.sublayers[self.NORMS[1]].weight.shape[0])
        return trial_single(parts.weights[-2].shape[1]), z, mask[:, 0]


def fits_single_attention(s: Tensor, z: Tensor, mask: Tensor | None, weight: Tensor) -> bool:
    """Whether `s` and `z` need no broadcast, and the projections no cast but autocast's."""
    tokens = s.shape[:-1]
    if z.dim() != s.dim() + 1 or z.shape[:-1] != (*tokens, tokens[-1]):
        return False
    if mask is not None and not broadcasts(mask.shape, tokens):
        return False
    return s.dtype == z.dtype == weight.dtype or autocast.dtype_for(s) is not None


def trial_single(width: int) -> Tensor:
    return torch.randn(1, RESIDUES, width, dtype=torch.float32)


_BOLTZ = ("proj_z", "proj_z.0", "proj_z.1", "proj_z.2", *(f"proj_{x}" for x in "goqkv"))


class Boltz1PairBias(PairBiased):
    LAYOUTS = (("norm_s", *_BOLTZ),)
    NORMS = "norm_s", "proj_z.0"
    INPUTS = ("s z mask",)
    OPTIONS = ("multiplicity", "to_keys", "model_cache")

    initial_norm: bool

    def _run(self, parts: Parts, given: Given, s: Tensor, z: Tensor, mask: Tensor) -> Any:
        is_usual = given.get("to_keys") is None and given.get("model_cache") is None
        if is_usual and self.initial_norm and given.get("multiplicity", 1) == 1:
            return self._attend(parts, given, s, z, mask)
        return None

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return self._tracks(parts)


class Boltz2PairBias(PairBiased):
    LAYOUTS = (_BOLTZ,)
    NORMS = None, "proj_z.0"
    INPUTS = ("s z mask k_in",)
    OPTIONS = ("multiplicity",)

    def _run(
        self, parts: Parts, given: Given, s: Tensor, z: Tensor, mask: Tensor, keys: Tensor
    ) -> Any:
        is_usual = keys is s and given.get("multiplicity", 1) == 1
        return self._attend(parts, given, s, z, mask) if is_usual else None

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        s, z, mask = self._tracks(parts)
        return s, z, mask, s


class ProtenixPairBias(PairBiased):
    LAYOUTS = (
        ("layernorm_a", "layernorm_z", "linear_nobias_z", *members_of("attention", "goqkv")),
    )
    NORMS = "layernorm_a", "layernorm_z"
    INPUTS = ("a s z",)
    OPTIONS = ("n_queries", "n_keys", "enable_efficient_fusion")

    def _run(self, parts: Parts, given: Given, a: Tensor, _: None, z: Tensor) -> Any:
        is_usual = not (given.get("n_queries") or given.get("enable_efficient_fusion"))
        return self._attend(parts, given, a, z, None) if is_usual else None

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        a, z, _ = self._tracks(parts)
        return a, None, z


class OpenFold3PairBias(PairBiased):
    LAYOUTS = (("layer_norm_a", "layer_norm_z", "linear_z", *members_of("mha", "goqkv")),)
    NORMS = "layer_norm_a", "layer_norm_z"
    INPUTS = ("a z mask",)
    OPTIONS = ("s",)  # which only an adaptive norm reads

    def _run(self, parts: Parts, given: Given, a: Tensor, z: Tensor, mask: Tensor | None) -> Any:
        return self._attend(parts, given, a, z, mask)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return self._tracks(parts)


ATTENTIONS = (
    *(AnyTriangleAttention, Boltz1PairBias, Boltz2PairBias),
    *(ProtenixPairBias, OpenFold3PairBias),
)
