"""The part of a block that updates the single track, with each residual add in a kernel."""

from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration.folding.accelerated import trial_pairs
from cudakern.acceleration.folding.attention import PairBiased, trial_single
from cudakern.acceleration.folding.flagged import Flagged, Given, width_of
from cudakern.acceleration.folding.layouts import Parts
from cudakern.acceleration.folding.transitions import UPDATES, transform
from cudakern.compat import children_of
from cudakern.nn.bypass import may_bypass


def add_attention(layer: Any, s: Tensor, /, **given: Any) -> Any:
    """`s + layer(**given)`."""
    if isinstance(layer, PairBiased) and may_bypass(layer) and (parts := layer._parts()):
        # Dynamo 2.7 reads a dict only from the class, and cannot trace `|` on one.
        found = layer._try(parts, {**type(layer)._defaults, **given, "residual": s})
        if found is not None:
            return found
    return s + layer(**given)


def add_transition(layer: Any, s: Tensor, /, **given: Any) -> Any:
    """`s + layer(s, **given)`."""
    mask = given.get("mask")
    keeps_dtype = mask is None or torch.promote_types(s.dtype, mask.dtype) == s.dtype
    is_ours = isinstance(layer, UPDATES) and keeps_dtype and may_bypass(layer)
    if is_ours and (parts := layer._parts()):
        return transform(s, parts, True, mask=mask)
    return s + layer(s, **given)


class OpenFold3Block(Flagged):
    """Its pair track is a block of its own."""

    NAMED = "PairFormerBlock"
    LAYOUTS = ((),)
    CALLED = CHILDREN = ("pair_stack", "attn_pair_bias", "single_transition")
    INPUTS = ("s z single_mask pair_mask",)
    OPTIONS = ("_mask_trans",)
    IMPORTS_KERNELS = False

    def _run(
        self, parts: Parts, given: Given, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor
    ) -> Any:
        layers = children_of(self)
        attention: Any = layers["attn_pair_bias"]
        if not isinstance(attention, PairBiased):
            return None
        z = layers["pair_stack"](**{x: given[x] for x in given if x not in ("s", "single_mask")})
        precise = dict.fromkeys({"use_high_precision_attention"} & attention._defaults.keys(), True)
        new = add_attention(attention, s, a=s, z=z, mask=mask, **precise)
        new = add_transition(
            *(layers["single_transition"], new),
            mask=mask if given.get("_mask_trans", True) else None,
            chunk_size=given.get("chunk_size"),
        )
        return s.copy_(new) if given.get("inplace_safe") else new, z

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        layers = children_of(self)
        z, mask = trial_pairs(width_of(children_of(layers["pair_stack"])["tri_mul_out"]))
        return trial_single(width_of(layers["single_transition"])), z, mask[:, 0], mask
