"""The matmul family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from codegen.families.multistage import Multistage
from codegen.variant import SHARED_BYTES_LIMIT, Variant

# Consumer warpgroups in a block, and those of them that share one tile.
SCHEDULES = {"solo": (1, 1), "coop": (2, 2), "pingpong": (2, 1)}

# Of a consumer's 232 registers, addresses and the epilogue need the rest.
MAX_ACCUMULATORS = 192
BARRIER_BYTES = 1024
# CuTe leaves the other widths of wgmma out unless asked, because they slow compilation.
DEFAULT_WIDTHS = (16, 32, 64, 96, 128, 192, 256)


class Arithmetic(NamedTuple):
    """See the enum in csrc/matmul/params.hpp."""

    dtypes: tuple[str, ...]
    element_bytes: int
    promotes: bool = False
    """Whether each stage goes into an accumulator of its own, which is then added in fp32."""
    terms: int = 1
    """The number of terms that represent each value in a stage of B."""


ARITHMETICS = {
    "bf16": Arithmetic(("bf16",), 2),
    "f16": Arithmetic(("f16",), 2),
    "i8": Arithmetic(("i8",), 1),
    "fp8": Arithmetic(("e4m3", "e5m2"), 1, promotes=True),
    "fp8fast": Arithmetic(("e4m3", "e5m2"), 1),
    "tf32": Arithmetic(("f32",), 4),
    "tf32x3": Arithmetic(("f32",), 4, promotes=True, terms=2),
}


@dataclass(frozen=True, kw_only=True)
class Wgmma(Variant):
    """The Hopper skeleton with a fused epilogue. `dtype` is a key of `ARITHMETICS`."""

    op = "matmul"
    needs = ("activation_grad",)
    architecture = "sm90"
    template = "wgmma.cu.j2"
    kernel: ClassVar[str] = "wgmma"
    """The name of its header in csrc/matmul/."""

    dtype: str

    @property
    def name(self) -> str:
        return f"matmul_{self.kernel}_sm90_{self.dtype}_{self._shape}"

    @property
    def file_stem(self) -> str:
        """Types of one width share a file."""
        width = {1: "8bit_", 2: "", 4: "32bit_"}[self._arithmetic.element_bytes]
        return f"matmul_{self.kernel}_sm90_{width}{self._shape}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self._arithmetic.dtypes if self.dtype in ARITHMETICS else ()

    @property
    def store_buffers(self) -> int:
        """Each warp's buffers for 16-bit results: as many as a tile fills, if there is room."""
        if self._arithmetic.element_bytes == 4:
            return 0
        m, n, _ = self.tile
        chunks = m // (64 * SCHEDULES[self.schedule][1]) * n // self._store_width
        room = SHARED_BYTES_LIMIT["sm90"] - BARRIER_BYTES - self._stage_bytes
        return max(1, min(chunks, room // self._store_bytes))

    @property
    def shared_bytes(self) -> int:
        return self._stage_bytes + self.store_buffers * self._store_bytes + BARRIER_BYTES

    @property
    def needs_extended_atoms(self) -> bool:
        return self.tile[1] not in DEFAULT_WIDTHS

    def faults(self) -> Iterator[str]:
        if self.dtype not in ARITHMETICS:
            yield f"the dtype must be one of {', '.join(ARITHMETICS)}"
        if self.schedule not in SCHEDULES:
            yield f"the schedule must be one of {', '.join(SCHEDULES)}"
        if len(self.tile) != 3:
            yield "the tile must be (M, N, K)"
        m, n, k = self.tile
        rows = 64 * SCHEDULES[self.schedule][1]
        if m % rows:
            yield f"the MMA atom's {rows} rows in a {self.schedule} block do not divide M = {m}"
        if n % 16:
            yield f"the MMA atom's steps of 16 columns do not divide N = {n}"
        if k % (row := 128 // self._arithmetic.element_bytes):
            yield f"a swizzled row of {row} elements does not divide K = {k}"
        if self._arithmetic.element_bytes == 4 and k != row:
            yield f"an fp32 stage is one swizzled row deep, so K must be {row}"
        if max(self.tile) > 256:
            yield "a TMA box and an MMA atom span at most 256 elements"
        if self.dtype == "tf32x3" and m != rows:
            yield f"a sum's remainder stays in the accumulators, so M must be one pass of {rows}"
        if (accumulators := (m // rows + self._arithmetic.promotes) * n // 2) > MAX_ACCUMULATORS:
            yield f"needs {accumulators} accumulator registers a thread, of {MAX_ACCUMULATORS}"
        if not 2 <= self.stages <= 32:
            yield "the pipeline needs 2 to 32 stages"

    @property
    def _arithmetic(self) -> Arithmetic:
        return ARITHMETICS[self.dtype]

    @property
    def _shape(self) -> str:
        return f"{'x'.join(map(str, self.tile))}_{self.schedule}_s{self.stages}"

    @property
    def _stage_bytes(self) -> int:
        m, n, k = self.tile
        return self.stages * (m + n * self._arithmetic.terms) * k * self._arithmetic.element_bytes

    @property
    def _store_width(self) -> int:
        return next(width for width in (64, 32, 16) if self.tile[1] % width == 0)

    @property
    def _store_bytes(self) -> int:
        """One buffer of 16 rows for each consumer warp."""
        return 4 * SCHEDULES[self.schedule][0] * 16 * self._store_width * 2


@dataclass(frozen=True, kw_only=True)
class Grouped(Wgmma):
    """The Hopper skeleton for grouped products, whose offsets are in device memory."""

    kernel = "grouped"

    def faults(self) -> Iterator[str]:
        if self.dtype not in ("bf16", "f16"):
            yield "only bf16 and f16 wgmma takes operands in either order, as the gradient needs"
        yield from super().faults()


@dataclass(frozen=True, kw_only=True)
class Rounding(Wgmma):
    """The Hopper skeleton for a float32 weight under autocast, which it rounds in registers."""

    kernel = "rounding"

    def faults(self) -> Iterator[str]:
        if self.dtype not in ("bf16", "f16"):
            yield "float32 is rounded to bf16 or f16"
        yield from super().faults()
        if self.tile[::2] != (rows := 64 * SCHEDULES[self.schedule][1], 64):
            yield f"the registers hold one pass of four steps, so M must be {rows} and K 64"

    @property
    def _stage_bytes(self) -> int:
        m, n, k = self.tile
        return self.stages * (4 * m + 2 * n) * k


class Mma(Multistage):
    """The portable skeleton, for every form of product."""

    op = "matmul"
    needs = ("activation_grad",)


@dataclass(frozen=True, kw_only=True)
class Simt(Variant):
    """A catch-all on the CUDA cores. `schedule` is "naive" or "tile", the name of its header."""

    op = "matmul"
    needs = ("activation_grad",)
    architecture = "portable"
    template = "simt.cu.j2"
    tuned = False

    @property
    def name(self) -> str:
        return f"matmul_{self.schedule}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f16", "f32", "f64", "i8", "e4m3", "e5m2")

    @property
    def shared_bytes(self) -> int:
        """For fp64, the widest case."""
        m, n, k = self.tile
        return 0 if self.schedule == "naive" else (m + n + 8) * k * 8

    def faults(self) -> Iterator[str]:
        if self.schedule not in ("naive", "tile"):
            yield "the schedule must be naive or tile"
        if len(self.tile) != 3:
            yield "the tile must be (M, N, K)"
        m, n, k = self.tile
        each = 1 if self.schedule == "naive" else 4
        if m % each or n % each:
            yield f"a thread's {each} x {each} outputs do not divide the tile"
        threads = m * n // each**2
        if threads > 1024:
            yield f"needs {threads} threads, and a block has at most 1024"
        uneven = m * k % threads or n * k % threads or any(threads % size for size in self.tile)
        if self.schedule == "tile" and uneven:
            yield f"{threads} threads cannot copy equal shares of the tiles, in whole lines"
        if self.shared_bytes > 48 * 1024:
            yield f"needs {self.shared_bytes} bytes of static shared memory, of 49152"


KINDS = {"wgmma": Wgmma, "grouped": Grouped, "rounding": Rounding, "mma": Mma, "simt": Simt}
