"""The projection family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import pairwise
from codegen.families.pairwise import BARRIER_BYTES, ENTRY_BYTES, aligned, register_limit


@dataclass(frozen=True, kw_only=True)
class Wgmma(pairwise.OneStage):
    """It holds a tile's rows in registers; with two terms, it reads them again for each step."""

    op = "projection"
    template = "resident.cu.j2"

    schedule: str = "resident"

    @property
    def panel_bytes(self) -> int:
        """Enough for q, k and v of twice the width and a bias, or else all the shared memory."""
        c = self.tile[1]
        return self.fit((6 * c // 64 + 1) * self.step_bytes(c) + c * ENTRY_BYTES, BARRIER_BYTES)

    @property
    def shared_bytes(self) -> int:
        return aligned(self.panel_bytes + BARRIER_BYTES)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        c = self.tile[1]
        if self.panel_bytes < self.step_bytes(c) + c * ENTRY_BYTES:
            yield "shared memory has no room for one step of the weights"
        # The rows are in fp32 while they are normalised.
        needed, limit = c // 2 + 32, register_limit(self.warpgroups)
        if self.terms == 1 and needed >= limit:
            yield f"rows and accumulators need {needed} registers a thread, of {limit}"


class Mma(pairwise.Portable, Wgmma):
    pass


class Composed(pairwise.Composed):
    op = "projection"


KINDS = {"wgmma": Wgmma, "mma": Mma, "composed": Composed}
