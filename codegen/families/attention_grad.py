"""The attention_grad family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import attention
from codegen.families.pairwise import BARRIER_BYTES, PRODUCTS, aligned

NEEDS = (*PRODUCTS, "attention")
STATISTICS_BYTES = 1024  # of a tile of queries
PATCH_STEP_BYTES = 128 * 32 * 4


@dataclass(frozen=True, kw_only=True)
class Fused(attention.Fused):
    """The tile is (the positions that a block holds, those of a stage, the largest D)."""

    op = "attention_grad"
    needs = NEEDS
    widths = (32, 64)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.query_tiles != 2:
            yield "a block holds 128 positions"
        if self.stages != type(self).stages:
            yield "csrc/attention_grad fixes the stages"
        if (needed := self.rows * (self.tile[2] + self._line_bytes // 4 + 14)) > 144:
            yield f"its rows need about {needed} registers a thread, and the loop leaves 144"


@dataclass(frozen=True, kw_only=True)
class Wgmma(Fused):
    architecture = "sm90"
    template = "wgmma.cu.j2"
    kernel = "wgmma_sm90"
    keys = 64

    schedule: str = "persistent"
    stages: int = 4

    @property
    def shared_bytes(self) -> int:
        """The key pass's, as in csrc/attention_grad/rows_pass.cuh and sm90.cuh."""
        held, streamed, _ = self.tile
        stage = (
            self.rows * (2 * streamed * self._line_bytes + STATISTICS_BYTES) + 4 * held * streamed
        )
        return aligned(self.stages * (stage + 2 * BARRIER_BYTES) + 16 * self._line_bytes)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.element == "f32":
            yield "wgmma transposes its operands only in 16 bits"


@dataclass(frozen=True, kw_only=True)
class Mma(Fused):
    architecture = "portable"
    template = "mma.cu.j2"
    kernel = "mma_sm80"
    keys = 32

    schedule: str = "multistage"
    stages: int = 3

    @property
    def shared_bytes(self) -> int:
        """That of the key pass or of the bias pass, as in csrc/attention_grad/sm80.cuh."""
        lines = 2 * self.tile[1] * (self._line_bytes + 16)
        patch = max(256 // self._line_bytes // self.terms, 1) * PATCH_STEP_BYTES
        of_keys = self.stages * (self.rows * (lines + STATISTICS_BYTES) + 16)
        return max(of_keys, patch + self.stages * (lines + 128))


class Plain(attention.Plain):
    op = "attention_grad"
    needs = NEEDS


KINDS = {"wgmma": Wgmma, "mma": Mma, "plain": Plain}
