"""The two layers between a model's MSA and its pair tensor, in inference."""

from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration.folding.accelerated import trial_msa, trial_pairs
from cudakern.acceleration.folding.attention import AnyAttention
from cudakern.acceleration.folding.flagged import Flagged, Given, is_fast_inference
from cudakern.acceleration.folding.layouts import Parts
from cudakern.dispatch import autocast
from cudakern.ops.msa.outer_product_mean import outer_product_mean
from cudakern.ops.msa.pair_weighted_averaging import pair_weighted_averaging
from cudakern.ops.trimul.masks import broadcasts

_KINDS = "weight", "bias"


def _named(weights: list[Any], *layers: str) -> dict[str, Any]:
    names = [f"{layer}_{kind}" for layer in layers for kind in _KINDS]
    return dict(zip(names, weights, strict=True))


def _is_usual(parts: Parts, m: Tensor, *others: Tensor) -> bool:
    """Under fp16 autocast, or with mixed dtypes and none, the models each have their own casts."""
    if not is_fast_inference(m) or m.dim() < 3:
        return False
    if (dtype := autocast.dtype_for(m)) is not None:
        return dtype == torch.bfloat16 and m.dtype in (torch.float32, dtype)
    return all(each.dtype == m.dtype for each in (*others, parts.weights[-2]))


class _OuterProductMean(Flagged):
    NAMED = "OuterProductMean"
    INPUTS = ("m mask",)

    def _mean(self, parts: Parts, m: Tensor, mask: Tensor | None, **options: Any) -> Tensor | None:
        if not _is_usual(parts, m) or (mask is not None and mask.shape != m.shape[:-1]):
            return None
        weights = _named(parts.weights, "norm", "a", "b", "out")
        return outer_product_mean(m, mask, **weights, eps=parts.eps, **options)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return trial_msa(parts.weights[2].shape[1])


class BoltzOuterProductMean(_OuterProductMean):
    LAYOUTS = (("norm", "proj_a", "proj_b", "proj_o"),)

    def _run(self, parts: Parts, given: Given, m: Tensor, mask: Tensor) -> Any:
        """After its chunks it adds the bias itself, which autocast does not round."""
        y, bias = self._mean(parts, m, mask), parts.weights[-1]
        is_chunked = given.get("chunk_size") is not None and not self.training
        if y is None or bias is None or not is_chunked:
            return y
        return y.to(torch.promote_types(y.dtype, bias.dtype))


class OpenFoldOuterProductMean(_OuterProductMean):
    """Also Protenix's and OpenFold3's."""

    LAYOUTS = (("layer_norm", "linear_1", "linear_2", "linear_out"),)

    eps: float

    def _run(self, parts: Parts, given: Given, m: Tensor, mask: Tensor | None) -> Any:
        if mask is not None and mask.dtype != m.dtype and autocast.dtype_for(m) is None:
            return None
        return self._mean(parts, m, mask, count_eps=self.eps, divide_last=True)


class PairWeightedAveraging(AnyAttention):
    """A layout gives the norms of `m` and of `z`, and then the layers in the op's order."""

    NAMED = "PairWeightedAveraging"
    LAYOUTS = (
        ("norm_m", "norm_z", *(f"proj_{x}" for x in "zmgo")),
        (
            *("layernorm_m", "layernorm_z", "softmax_w"),
            *(f"linear_no_bias_{x}" for x in ("z", "mv", "mg", "out")),
        ),
        ("layer_norm_m", "layer_norm_z", "sigmoid", *(f"linear_{x}" for x in "zvgo")),
    )
    INPUTS = ("m z mask", "m z")
    OPTIONS = ("chunk_heads", "use_softmax_kernel")

    def _read(self) -> Parts | str:
        if isinstance(parts := super()._read(), str):
            return parts
        is_one_eps = parts.sublayers[type(self)._layout[1]].eps == parts.eps
        return parts if is_one_eps else "its norms differ in eps"

    def _run(self, parts: Parts, given: Given, m: Tensor, z: Any, mask: Any = None) -> Any:
        if z is None or not _is_usual(parts, m, z):
            return None
        pairs = (*m.shape[:-3], m.shape[-2], m.shape[-2])
        if z.shape[:-1] != pairs or (mask is not None and not broadcasts(mask.shape, pairs)):
            return None
        weights = _named(parts.weights, "norm", "pair_norm", "bias", "value", "gate", "out")
        del weights["bias_bias"]  # a softmax ignores it
        return pair_weighted_averaging(
            m, z, mask, **weights, eps=parts.eps, inf=self.__dict__.get("inf")
        )

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return trial_msa(parts.weights[6].shape[1])[0], *trial_pairs(parts.weights[4].shape[1])


MSA_LAYERS = BoltzOuterProductMean, OpenFoldOuterProductMean, PairWeightedAveraging
