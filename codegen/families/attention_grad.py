"""The attention_grad family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import attention
from codegen.families.pairwise import BARRIER_BYTES, PRODUCTS, aligned

NEEDS = (*PRODUCTS, "attention")
STATISTICS_BYTES = 1024  # of a tile of queries
RING_BYTES = 221 * 1024
PATCH_STEP_BYTES = 128 * 32 * 4


@dataclass(frozen=True, kw_only=True)
class Fused(attention.Fused):
    """The tile is (the positions that a block holds, those of a stage, the largest D)."""

    op = "attention_grad"
    needs = NEEDS
    widths = (32, 64)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from self._layout_faults()
        if self.stages != self._stages:
            yield f"it has {self._stages} stages"

    def _layout_faults(self) -> Iterator[str]:
        raise NotImplementedError

    @property
    def _stages(self) -> int:
        return type(self).stages


@dataclass(frozen=True, kw_only=True)
class Wgmma(Fused):
    """`row_groups` warpgroups divide the rows of each 64 positions."""

    architecture = "sm90"
    template = "wgmma.cu.j2"
    kernel = "wgmma_sm90"
    keys = 64

    schedule: str = "persistent"
    row_groups: int = 1
    passes: int = 3
    """With 2, the key pass sums the bias's gradient."""

    @property
    def shared_bytes(self) -> int:
        """The most of any pass, as in csrc/attention_grad/sm90.cuh."""
        steps = 256 // self._line_bytes
        of_bias = (64 * steps + 256) * self._line_bytes + 2 * STATISTICS_BYTES + 64 * steps
        rings = (self._stage(128), 0), (self._stage(STATISTICS_BYTES), self._summed_bytes)
        sizes = (
            resident + min((RING_BYTES - resident) // stage, 8) * (stage + 2 * BARRIER_BYTES)
            for stage, resident in (*rings, (aligned(of_bias), steps * PATCH_STEP_BYTES))
        )
        return aligned(max(sizes) + 16 * self._line_bytes)

    def _layout_faults(self) -> Iterator[str]:
        consumers = self.query_tiles * self.row_groups
        if self.element == "f32":
            yield "wgmma transposes its operands only in 16 bits"
        if consumers not in (2, 3) or self.rows % self.row_groups:
            yield "a block has 2 or 3 consumer warpgroups, each with the same number of rows"
        can_sum_bias = self.element == "bf16" and self.rows == consumers == 3
        if self.passes not in ((2, 3) if can_sum_bias else (3,)):
            yield "it has 3 passes, or 2 in bf16 with a warpgroup for each of 3 rows"
        needed = self.rows // self.row_groups * (3 * self.tile[2] // 2 + 14) + 90
        if needed > attention.REGISTERS[consumers]:
            yield f"needs about {needed} registers a thread, of {attention.REGISTERS[consumers]}"

    @property
    def _stages(self) -> int:
        return min((RING_BYTES - self._summed_bytes) // self._stage(STATISTICS_BYTES), 8)

    @property
    def _summed_bytes(self) -> int:
        """As in csrc/attention_grad/bias_sums.cuh, whose barriers take the last KB."""
        return (2 * self.rows * 64 * 64 * 2 + 1024) * (self.passes == 2)

    def _stage(self, extra_bytes: int) -> int:
        """Of the query pass or of the key pass."""
        return aligned(self.rows * (128 * self._line_bytes + extra_bytes) + 256 * self.tile[0])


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

    def _layout_faults(self) -> Iterator[str]:
        if self.query_tiles != 2:
            yield "a block holds 128 positions"


class Plain(attention.Plain):
    op = "attention_grad"
    needs = NEEDS


KINDS = {"wgmma": Wgmma, "mma": Mma, "plain": Plain}
