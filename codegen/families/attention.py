"""The attention family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from codegen.families.pairwise import BARRIER_BYTES, PRODUCTS, aligned
from codegen.families.streaming import Streaming
from codegen.variant import Variant

# For each arithmetic: its operands' type, its size, and their terms.
ARITHMETICS = {
    "bf16": ("bf16", 2, 1),
    "f16": ("f16", 2, 1),
    "tf32": ("f32", 4, 1),
    "tf32x3": ("f32", 4, 2),
}
NEEDS = (*PRODUCTS, "attention_grad")
REGISTERS = {2: 240, 3: 160, 4: 112}  # of a consumer's thread, by the number of consumers


@dataclass(frozen=True, kw_only=True)
class Fused(Variant):
    """The tile is a block's (queries, keys, the largest D). Its `rows` share the bias."""

    op = "attention"
    needs = NEEDS
    kernel: ClassVar[str]
    widths: ClassVar[tuple[int, ...]]
    keys: ClassVar[int]

    arithmetic: str
    rows: int

    @property
    def name(self) -> str:
        return f"{self.op}_{self.kernel}_{self.arithmetic}_{self._shape}"

    @property
    def file_stem(self) -> str:
        return f"{self.op}_{self.kernel}_{self._shape}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple({self.element: 0, "f32": 0}) if self.arithmetic in ARITHMETICS else ()

    @property
    def element(self) -> str:
        return ARITHMETICS[self.arithmetic][0]

    @property
    def terms(self) -> int:
        return ARITHMETICS[self.arithmetic][2]

    @property
    def query_tiles(self) -> int:
        return self.tile[0] // 64

    def faults(self) -> Iterator[str]:
        if self.arithmetic not in ARITHMETICS:
            yield f"the arithmetic must be one of {', '.join(ARITHMETICS)}"
        if len(self.tile) != 3 or self.tile[0] % 64 or self.tile[1] != self.keys:
            yield f"the tile must be (queries, {self.keys}, D), with queries a multiple of 64"
        if self.tile[2] not in self.widths:
            yield f"D must be one of {', '.join(map(str, self.widths))}"

    @property
    def _shape(self) -> str:
        return f"{'x'.join(map(str, self.tile))}_r{self.rows}_s{self.stages}"

    @property
    def _line_bytes(self) -> int:
        return self.tile[2] * ARITHMETICS[self.arithmetic][1]


@dataclass(frozen=True, kw_only=True)
class Wgmma(Fused):
    """`row_groups` warpgroups divide the rows of each 64 queries."""

    architecture = "sm90"
    template = "wgmma.cu.j2"
    kernel = "wgmma_sm90"
    widths = (16, 32, 64)
    keys = 64

    schedule: str = "persistent"
    row_groups: int = 1

    @property
    def shared_bytes(self) -> int:
        """As in csrc/attention/wgmma_ring.cuh and wgmma_rounding.cuh."""
        queries, keys, _ = self.tile
        ones = 32 * (self.element == "f32")
        stage = keys * (self.rows * (2 * self._line_bytes + 2 + ones) + 4 * queries)
        ring = self.stages * (stage + 2 * BARRIER_BYTES) + 16 * self._line_bytes
        rounding = 7 * (4096 * (self.element != "f32") + 5 * BARRIER_BYTES)
        return aligned(rounding + ring + 16 * self.stages + 16 + BARRIER_BYTES)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        consumers = self.row_groups * self.query_tiles
        if self.element == "f32" and (self.terms, self.tile[2]) != (1, 32):
            yield "wgmma transposes v only in 16 bits, and its pack only for TF32 at D = 32"
        if consumers not in REGISTERS or self.rows % self.row_groups:
            yield "a block has 2 to 4 consumer warpgroups, each with the same number of rows"
        if self.query_tiles != 2:
            yield "a block has 128 queries, which fill as much of a stage as its k and v do"
        if self.stages < 2:
            yield "the ring needs at least 2 stages"
        needed = self.rows // self.row_groups * (self.tile[2] // 2 + self._line_bytes // 8 + 4) + 52
        if needed > REGISTERS[consumers]:
            yield f"needs about {needed} registers a thread, of {REGISTERS[consumers]}"


@dataclass(frozen=True, kw_only=True)
class Mma(Fused):
    architecture = "portable"
    template = "mma.cu.j2"
    kernel = "mma_sm80"
    widths = (32, 64)
    keys = 32

    schedule: str = "multistage"
    stages: int = 2
    rows: int = 2
    blocks_per_sm: int = 2

    @property
    def shared_bytes(self) -> int:
        """As in csrc/attention/mma.cuh."""
        queries, keys, _ = self.tile
        return self.stages * keys * (self.rows * (2 * (self._line_bytes + 16) + 2) + 4 * queries)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.rows not in (1, 2) or self.stages != Mma.stages:
            yield "csrc/attention/mma.cuh has 1 or 2 rows, and fixes its stages"


@dataclass(frozen=True, kw_only=True)
class Plain(Streaming):
    op = "attention"
    template = "plain.cpp.j2"
    needs = NEEDS
    threads = 128

    tile: tuple[int, ...] = (128,)
    schedule: str = "plain"


KINDS = {"wgmma": Wgmma, "mma": Mma, "plain": Plain}
