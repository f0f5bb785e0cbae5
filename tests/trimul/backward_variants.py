"""The trimul_grad variants as test parameters, each with a check that forcing it took effect."""

import contextlib
from typing import NamedTuple

import pytest

import cudakern as ck
from cudakern.selection.registry import Variant
from tests.fixtures.selections import recording_selections
from tests.fixtures.variants import runs_here

VARIANTS = ck.variants("trimul_grad")
SERVED = ("bf16", "autocast-bf16", "mixed")
_IN_FP16 = dict(zip(SERVED, ("fp16", "autocast-fp16", "tf32"), strict=True))


class BackwardVariant(NamedTuple):
    variant: Variant | None
    """None for the CPU's stages, on which a test proves itself without a GPU."""

    @property
    def device(self):
        return "cuda" if self.variant else "cpu"

    @property
    def widths(self):
        """Pairs of C and H."""
        if not self.is_fused:
            return {"full": (64, 64), "wide": (165, 29), "tall": (20, 45)}
        w = self.variant.tile[1]
        return {"full": (w, w), "wide": (w - 8, w // 2 + 6), "tall": (w // 2 + 8, w - 2)}

    def setting(self, name):
        """One of `SERVED`, or its counterpart for a variant with fp16 operands."""
        return _IN_FP16[name] if self.variant and "_f16_" in self.variant.name else name

    @property
    def is_fused(self):
        return bool(self.variant) and self.variant.schedule != "composed"

    @property
    def has_bands(self):
        return not self.variant or self.variant.schedule != "held"

    @contextlib.contextmanager
    def forced(self, gate="output", arguments=""):
        """Fails unless the variant ran each gradient stage that is its own.

        On autograd's thread a forced variant that refuses gives way to another, with no error.
        """
        if self.variant is None:
            yield
            return
        if not runs_here(self.variant):
            pytest.skip("needs a Hopper GPU")
        with recording_selections() as chosen, ck.force(f"{self.variant.name} {arguments}".strip()):
            yield
        ours = {each for each in chosen if each[0].startswith("trimul_grad")}
        if self.is_fused and gate == "hidden":
            ours.remove(("trimul_grad_composed", "model"))
        assert ours == {(self.variant.name, "forced")}


def for_variants(variants):
    on_gpu = [pytest.param(BackwardVariant(v), id=v.name, marks=pytest.mark.gpu) for v in variants]
    return pytest.mark.parametrize(
        "tested", [pytest.param(BackwardVariant(None), id="cpu"), *on_gpu]
    )


every_variant = for_variants(VARIANTS)
