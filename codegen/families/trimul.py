"""The trimul family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import pairwise
from codegen.families.pairwise import BARRIER_BYTES, ENTRY_BYTES, aligned, register_limit
from codegen.variant import Variant

SCHEDULES = ("fused", "stored", "streamed")
NEEDS = ("trimul_grad", *pairwise.PRODUCTS)

MAX_HELD_C = 384  # more channels spill, even with 255 registers a thread
BUFFER_BYTES = 4096  # as in csrc/trimul/planes.cuh


@dataclass(frozen=True, kw_only=True)
class Wgmma(pairwise.Stages):
    """The project and output stages on Hopper. The tile is (pairs, the largest C, the largest H).

    "fused" and "stored" hold a tile's rows in registers. With "fused" the output stage recomputes
    its gate, and with "stored" it reads the gate that the project stage stored. "streamed" stores
    the gate too, and reads the rows again for each step, as "stored" does with the widest x.
    """

    op = "trimul"
    template = "stages.cu.j2"
    needs = NEEDS

    warpgroups: tuple[int, int]
    """In a block of the project stage, and of the output stage."""

    @property
    def held_c(self) -> int:
        """The channels of x that the project stage keeps in registers; 0 if it streams them."""
        c = self.tile[1]
        return c if self.schedule != "streamed" and c <= MAX_HELD_C else 0

    @property
    def project_panel_bytes(self) -> int:
        """Enough for all of the stage's weights, or else all the free shared memory."""
        _, c, h = self.tile
        steps = h // 16 + (0 if self.schedule == "fused" else max(c, h) // 64)
        wanted = steps * self.step_bytes(c) + self.held_c * ENTRY_BYTES
        return self.fit(wanted, self._project_other_bytes)

    @property
    def output_panel_bytes(self) -> int:
        return self.fit(self._output_weight_bytes, self._output_other_bytes)

    @property
    def shared_bytes(self) -> int:
        project = self.project_panel_bytes + self._project_other_bytes
        output = self.output_panel_bytes + self._output_other_bytes
        return aligned(max(project, output))

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.schedule not in SCHEDULES:
            yield f"the schedule must be one of {', '.join(SCHEDULES)}"
        if len(self.tile) != 3 or self.tile[0] != 64 or self.tile[1] % 64 or self.tile[2] % 64:
            yield "the tile must be (64, C, H), with C and H in multiples of 64"
        if len(self.warpgroups) != 2 or not all(1 <= each <= 8 for each in self.warpgroups):
            yield "each of the two stages takes 1 to 8 warpgroups"
        _, c, h = self.tile
        is_fused = self.schedule == "fused"
        least = (
            self.step_bytes(c) + self.held_c * ENTRY_BYTES,
            self.step_bytes(h) + self._t_table_bytes,
        )
        if self.project_panel_bytes < least[0] or self.output_panel_bytes < least[1]:
            yield "shared memory has no room for one step of the weights"
        if is_fused and self.output_panel_bytes < self._output_weight_bytes:
            yield "a fused output stage must hold all of its weights in shared memory"
        if self.schedule == "streamed":
            return
        if self.terms > 1:
            yield "two terms must be streamed"
        if h > 256:
            yield "a TMA box of t spans at most 256 channels"
        # The rows are in fp32 while they are normalised. A fused output stage holds x and t.
        held = (self.held_c // 2 + 32, (h + c * is_fused) // 2 + 32)
        for needed, warpgroups in zip(held, self.warpgroups, strict=True):
            if needed >= (limit := register_limit(warpgroups)):
                yield f"rows and accumulators need {needed} registers a thread, of {limit}"

    @property
    def shape(self) -> str:
        warpgroups = "x".join(map(str, self.warpgroups))
        return f"{super().shape}_{self.schedule}_w{warpgroups}"

    @property
    def _output_weight_bytes(self) -> int:
        _, c, h = self.tile
        gate = self._gate_steps * self.step_bytes(c) + c * ENTRY_BYTES if self._gate_steps else 0
        return c // 64 * self.step_bytes(h) + self._t_table_bytes + gate

    @property
    def _gate_steps(self) -> int:
        """The gate's steps that the output stage recomputes."""
        return max(self.tile[1:]) // 64 if self.schedule == "fused" else 0

    @property
    def _t_table_bytes(self) -> int:
        parts = 0 if self.schedule == "streamed" else 2 if self.element == "f16" else 1
        return parts * self.tile[2] * ENTRY_BYTES

    @property
    def _project_other_bytes(self) -> int:
        return self.warpgroups[0] * 2 * BUFFER_BYTES + 32 * BARRIER_BYTES

    @property
    def _output_other_bytes(self) -> int:
        pairs, _, h = self.tile
        tile = pairs * h * 2 if self.element == "bf16" and self.schedule != "streamed" else 0
        return self.warpgroups[1] * (tile + BARRIER_BYTES) + BARRIER_BYTES


class Mma(pairwise.Portable, Wgmma):
    def faults(self) -> Iterator[str]:
        if self.arithmetic == "f16x2":
            yield "the contraction of two terms needs Hopper"
        yield from super().faults()


@dataclass(frozen=True, kw_only=True)
class Plain(Variant):
    """The catch-all on CUDA cores. Its tile is (pairs, output channels, channels of K)."""

    op = "trimul"
    architecture = "portable"
    template = "plain.cpp.j2"
    tuned = False
    needs = NEEDS

    tile: tuple[int, ...] = (16, 128, 128)
    schedule: str = "plain"

    @property
    def name(self) -> str:
        return "trimul_plain"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f16", "f32", "f64")

    @property
    def shared_bytes(self) -> int:
        """For fp64, the widest case."""
        return self.tile[0] * (self.tile[2] + 2) * 8

    def faults(self) -> Iterator[str]:
        if (self.tile, self.schedule) != (Plain.tile, Plain.schedule):
            yield "csrc/trimul/plain.cu fixes its tile and schedule"


KINDS = {"wgmma": Wgmma, "mma": Mma, "plain": Plain}
