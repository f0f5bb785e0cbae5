"""Each model's blocks. What is not on the pair track is called as the model calls it."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern.acceleration.folding.accelerated import trial_msa
from cudakern.acceleration.folding.attention import fits_single_attention, trial_single
from cudakern.acceleration.folding.flagged import Given, drops_out, width_of
from cudakern.acceleration.folding.layouts import Layout, Parts
from cudakern.acceleration.folding.ownership import owns_its_input
from cudakern.acceleration.folding.pair_track import MULTIPLICATIONS, TRIANGLES, Dropout, PairTrack
from cudakern.acceleration.folding.single_track import OpenFold3Block, add_attention, add_transition
from cudakern.acceleration.folding.trimul import takes_cuequivariance
from cudakern.compat import children_of
from cudakern.dispatch import autocast
from cudakern.nn.single_attention import single_attention


def _dropouts(*names: str) -> Layout:
    return tuple(path for name in names for path in (name, f"{name}.dropout"))


def _skip_dropout_masks(x: Tensor, count: int) -> None:
    """Boltz draws its masks in inference too, so what it draws later depends on them."""
    mask = x.new_empty(x.shape[:2], dtype=torch.float32)
    for _ in range(count):
        mask.uniform_()


def _by_rows(dropout: Callable[[Tensor], Tensor]) -> Dropout:
    """From one that rows share, which the model applies to its transposed ending node too."""

    def factors(z: Tensor, is_ending: bool) -> Tensor:
        found = dropout(z.new_ones(*z.shape[:-3], 1, *z.shape[-2:], dtype=autocast.dtype_for(z)))
        return found.transpose(-2, -3) if is_ending else found

    return factors


class _Boltz(PairTrack):
    NAMED = r"Pairformer\w*Layer"
    LAYERS = (*TRIANGLES, "transition_z")
    DROPOUT = "get_dropout_mask"

    def _dropout(self, parts: Parts) -> Dropout | None:
        draw, rate = type(self)._dropout_function, self.__dict__.get("dropout")
        if draw is None or rate is None:
            return None
        return lambda z, is_ending: draw(rate, z, True, is_ending)

    def _update_pairs(self, parts: Parts, z: Tensor, mask: Tensor, is_own: bool = False) -> Tensor:
        if not self.training:
            _skip_dropout_masks(z, len(TRIANGLES))
        if z.element_size() == 2:  # those masks are fp32, and so is `z` from a stack's first add on
            z, is_own = z.float(), True
        return self._update(parts, z, mask, is_own=is_own)


class BoltzPairBlock(_Boltz):
    INPUTS = ("z pair_mask",)

    def _run(self, parts: Parts, given: Given, z: Tensor, mask: Tensor) -> Any:
        is_usual = self._is_usual(parts, given, z, mask)
        return self._update_pairs(parts, z, mask) if is_usual else None

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return self._pairs()


class Boltz1Block(_Boltz):
    CALLED: ClassVar[tuple[str, ...]] = ("attention", "transition_s")
    INPUTS = ("s z mask pair_mask",)

    def _run(
        self, parts: Parts, given: Given, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor
    ) -> Any:
        if not self._is_usual(parts, given, z, pair_mask, s):
            return None
        z = self._update_pairs(parts, z, pair_mask, owns_its_input(self))
        return self._update_single(s, z, mask), z

    def _update_single(self, s: Tensor, z: Tensor, mask: Tensor) -> Any:
        if self.no_update_s:
            return s
        layers = children_of(self)
        s = add_attention(layers["attention"], s, s=s, z=z, mask=mask)
        return add_transition(layers["transition_s"], s)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        z, mask = self._pairs()
        transition = children_of(self).get("transition_s")
        return trial_single(1 if transition is None else width_of(transition)), z, mask[:, 0], mask


class Boltz2Block(Boltz1Block):
    LAYOUTS = (("pre_norm_s",),)
    CALLED = (*Boltz1Block.CALLED, "s_post_norm")

    def _update_single(self, s: Tensor, z: Tensor, mask: Tensor) -> Any:
        layers = children_of(self)
        with torch.autocast("cuda", enabled=False):
            s = s.float()
            normal = layers["pre_norm_s"].forward(s)
            given = {"s": normal, "z": z.float(), "mask": mask.float(), "k_in": normal}
            s = add_attention(layers["attention"], s, **given)
            return layers["s_post_norm"](add_transition(layers["transition_s"], s))


class Boltz1MsaBlock(_Boltz):
    NAMED = "MSALayer"
    LAYERS = (*TRIANGLES, "z_transition")
    CALLED = ("pair_weighted_averaging", "msa_transition", "outer_product_mean")
    INPUTS = ("z m token_mask msa_mask",)
    OPTIONS = (
        *("chunk_heads_pwa", "chunk_size_outer_product"),
        *("chunk_size_transition_z", "chunk_size_transition_msa"),
    )

    def _dropout(self, parts: Parts) -> None:
        return None

    def _run(
        self, parts: Parts, given: Given, z: Tensor, m: Tensor, mask: Tensor, msa_mask: Tensor
    ) -> Any:
        if not self._is_usual(parts, given, z, mask, m):
            return None
        layers = children_of(self)
        _skip_dropout_masks(m, 1)
        m = m.to(torch.promote_types(m.dtype, torch.float32)) + layers["pair_weighted_averaging"](
            m, z, mask, given["chunk_heads_pwa"]
        )
        m = add_transition(
            layers["msa_transition"], m, chunk_size=given["chunk_size_transition_msa"]
        )
        z = z + layers["outer_product_mean"](m, msa_mask, given["chunk_size_outer_product"])
        return self._update_pairs(parts, z, mask, is_own=True), m

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        (z, mask), (m, msa_mask) = self._pairs(), _trial_msa(self)
        return z, m, mask, msa_mask


def _trial_msa(block: PairTrack) -> tuple[Tensor, Tensor]:
    return trial_msa(width_of(children_of(block)["outer_product_mean"]))


class ProtenixBlock(PairTrack):
    NAMED = "PairformerBlock"
    LAYOUTS = (_dropouts("dropout_row"),)
    LAYERS = (*TRIANGLES, "pair_transition")
    CALLED = ("attention_pair_bias", "single_transition")
    INPUTS = ("s z pair_mask",)
    TRANSPOSES = True
    DROPOUT = "dropout_add_rowwise"

    c_s: int

    def _dropout(self, parts: Parts) -> Dropout | None:
        if (add := type(self)._dropout_function) is None:
            return _by_rows(parts.sublayers["dropout_row"])
        return _by_rows(lambda ones: add(torch.zeros_like(ones), ones, self.p_drop, True))

    def _run(self, parts: Parts, given: Given, s: Any, z: Tensor, mask: Tensor | None) -> Any:
        if not self._is_usual(parts, given, z, mask, s):
            return None
        choice, first = given.get("triangle_multiplicative"), parts.sublayers["tri_mul_out"]
        overwrites = given.get("inplace_safe", False) and not takes_cuequivariance(choice, first)
        z = self._update(parts, z, mask, overwrites=overwrites)
        if self.c_s > 0:
            layers = children_of(self)
            s = add_attention(layers["attention_pair_bias"], s, a=s, s=None, z=z)
            s = add_transition(layers["single_transition"], s)
        return s, z

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return trial_single(self.c_s) if self.c_s > 0 else None, *self._pairs()


class OpenFoldPairBlock(PairTrack):
    """Also OpenFold3's, which its Pairformer and MSA blocks call."""

    NAMED = "Pair(Block|Stack)"
    LAYOUTS = (_dropouts("ps_dropout_row_layer"),)
    LAYERS = (*TRIANGLES, "pair_transition")
    INPUTS: ClassVar[tuple[str, ...]] = ("z pair_mask",)
    OPTIONS = ("_mask_trans",)
    TRANSPOSES = True

    def _dropout(self, parts: Parts) -> Dropout | None:
        return _by_rows(parts.sublayers["ps_dropout_row_layer"])

    def _run(self, parts: Parts, given: Given, z: Tensor, mask: Tensor) -> Any:
        if not self._is_usual(parts, given, z, mask):
            return None
        inplace = given.get("inplace_safe", False)
        return self._update(
            *(parts, z, mask),
            overwrites=inplace and not given.get("use_cueq_triangle_kernels"),
            masks_transition=given.get("_mask_trans", True),
            keeps_dtype=inplace,
        )

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return self._pairs()


class OpenFold3TemplateBlock(OpenFoldPairBlock):
    NAMED = r"TemplatePair\w*Block"
    INPUTS = ("t mask", "z mask")

    def _dropout(self, parts: Parts) -> None:
        return None

    def _run(self, parts: Parts, given: Given, z: Tensor, mask: Tensor) -> Any:
        """One template at a time, as the model does to save memory."""
        is_paired = z.dim() > 3 and mask.dim() > 2 and z.shape[-4] == mask.shape[-3]
        if not (is_paired and self._is_usual(parts, given, z, mask)):
            return None
        inplace = given.get("inplace_safe", False)
        results = [
            self._update(
                *(parts, z.narrow(-4, index, 1), mask.narrow(-3, index, 1)),
                overwrites=inplace,
                attends_first=not getattr(self, "tri_mul_first", False),
                masks_transition=given.get("_mask_trans", True),
                keeps_dtype=inplace,
            )
            for index in range(z.shape[-4])
        ]
        return z if inplace else torch.cat(results, -4)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return tuple(each[None] for each in self._pairs())


class OpenFoldTemplateBlock(OpenFold3TemplateBlock):
    LAYOUTS = (_dropouts("dropout_row", "dropout_col"),)
    TRANSPOSES = False


_ESMFOLD_ATTENTION = (
    *("pair_to_sequence", "pair_to_sequence.layernorm", "pair_to_sequence.linear", "seq_attention"),
    *(f"seq_attention.{name}" for name in ("g_proj", "o_proj", "proj")),
)


class EsmFoldBlock(PairTrack):
    NAMED = "TriangularSelfAttentionBlock"
    LAYOUTS = ((*_ESMFOLD_ATTENTION, "drop", *_dropouts("row_drop", "col_drop")),)
    LAYERS = (*TRIANGLES, "mlp_pair")
    CALLED = ("layernorm_1", "mlp_seq", "sequence_to_pair")
    INPUTS = ("sequence_state pairwise_state mask",)

    def _run(self, parts: Parts, given: Given, s: Tensor, z: Tensor, mask: Tensor | None) -> Any:
        is_usual = s.dim() == 3 and (mask is None or mask.dim() == 2)
        if not (is_usual and fits_single_attention(s, z, mask, parts.weights[-2])):
            return None
        pair_mask = None if mask is None else mask[:, :, None] * mask[:, None]
        has_dropout = drops_out(parts.sublayers["mlp_pair"])
        if has_dropout or not self._is_usual(parts, given, z, pair_mask, s):
            return None
        layers = children_of(self)
        s = single_attention(layers["layernorm_1"](s), z, mask, parts.weights, parts.eps, s)
        s = layers["mlp_seq"](s)
        return s, self._update(parts, z + layers["sequence_to_pair"](s), pair_mask, is_own=True)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        z, mask = self._pairs()
        return trial_single(parts.weights[-2].shape[1]), z, mask[:, 0]


class EsmFold2Block(PairTrack):
    NAMED = "PairUpdateLayer"
    LAYERS = (*MULTIPLICATIONS, "pair_transition")
    INPUTS = ("pair_states pair_attention_mask",)

    def _run(self, parts: Parts, given: Given, z: Tensor, mask: Tensor | None) -> Any:
        return self._update(parts, z, mask) if self._is_usual(parts, given, z, mask) else None

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        return self._pairs()


class EsmFold2MsaBlock(PairTrack):
    NAMED = "MSAEncoderLayer"
    LAYERS = EsmFold2Block.LAYERS
    CALLED = ("outer_product_mean", "msa_pair_weighted_averaging", "msa_transition")
    INPUTS = ("msa_states pair_states msa_attention_mask pair_attention_mask",)

    def _run(
        self, parts: Parts, given: Given, m: Tensor, z: Tensor, msa_mask: Tensor, mask: Tensor
    ) -> Any:
        if not self._is_usual(parts, given, z, mask, m):
            return None
        layers = children_of(self)
        z = z + layers["outer_product_mean"](m, msa_mask)
        if self.updates_msa:
            m = layers["msa_transition"](m + layers["msa_pair_weighted_averaging"](m, z, mask))
        # A hook on the averaging may have kept `z`, so it is not written.
        return m, self._update(parts, z, mask)

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        (z, mask), (m, msa_mask) = self._pairs(), _trial_msa(self)
        return m, z, msa_mask, mask.bool()


BLOCKS = (
    *(BoltzPairBlock, Boltz2Block, Boltz1Block, Boltz1MsaBlock, ProtenixBlock),
    *(OpenFold3TemplateBlock, OpenFoldTemplateBlock, OpenFoldPairBlock, OpenFold3Block),
    *(EsmFoldBlock, EsmFold2MsaBlock, EsmFold2Block),
)
