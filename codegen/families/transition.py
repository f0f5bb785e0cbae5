"""The transition family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import pairwise
from codegen.families.pairwise import BARRIER_BYTES, ENTRY_BYTES, aligned, register_limit

COUNTER_BYTES = 8  # with its padding


@dataclass(frozen=True, kw_only=True)
class Wgmma(pairwise.OneStage):
    """Both layers in one kernel. `stages` pieces of the weights are in shared memory at a time."""

    op = "transition"
    template = "fused.cu.j2"

    schedule: str = "fused"

    @property
    def shape(self) -> str:
        return f"{super().shape}_s{self.stages}"

    @property
    def shared_bytes(self) -> int:
        """As in csrc/transition: ring.cuh, down_product.cuh and exact.cuh."""
        c, scales = self.tile[1], 64 * ENTRY_BYTES * (self.element == "f16")
        if self.terms > 1:
            piece, table, vectors = self.step_bytes(64), 0, c // 8
        else:
            piece, table = self.step_bytes(c), c * ENTRY_BYTES
            vectors = 6 if self.architecture == "portable" else 8
        parked = 16 * (vectors * 128 * self.warpgroups if c >= 256 else 1)
        stage = piece + scales + 2 * BARRIER_BYTES + COUNTER_BYTES
        return aligned(self.stages * stage + table + parked)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.stages < 2:
            yield "the ring needs at least 2 stages"
        c, limit = self.tile[1], register_limit(self.warpgroups)
        needed = 3 * c // 4 + 48 if self.terms == 1 else (c if c < 256 else c // 2) + 80
        if needed >= limit:
            yield f"rows and accumulators need {needed} registers a thread, of {limit}"


class Mma(pairwise.Portable, Wgmma):
    pass


class Composed(pairwise.Composed):
    op = "transition"


KINDS = {"wgmma": Wgmma, "mma": Mma, "composed": Composed}
