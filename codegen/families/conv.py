"""The conv family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from codegen.families.matmul import DEFAULT_WIDTHS, SCHEDULES
from codegen.families.multistage import Multistage
from codegen.variant import SHARED_BYTES_LIMIT, Variant

# The epilogue copies a chunk of the accumulators, and the store warps need registers too.
MOST_ACCUMULATORS = 160
PASSES = ("forward", "transposed", "weight_grad")


@dataclass(frozen=True, kw_only=True)
class _Conv(Variant):
    op = "conv"
    needs = ("batch_norm",)


@dataclass(frozen=True, kw_only=True)
class Wgmma(_Conv):
    """The Hopper skeleton on TMA's im2col, forward or transposed. `tile` is (channels, pixels).

    The host lays out the stages for each problem, in all the shared memory that there is.
    """

    architecture = "sm90"
    template = "wgmma.cu.j2"
    kernel: ClassVar[str] = "wgmma"
    policies: ClassVar[str] = "forward"

    dtype: str

    @property
    def name(self) -> str:
        return f"conv_{self.kernel}_sm90_{self.dtype.replace('f32', 'tf32')}_{self._shape}"

    @property
    def file_stem(self) -> str:
        return self.name if self.dtype == "f32" else f"conv_{self.kernel}_sm90_{self._shape}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)

    @property
    def shared_bytes(self) -> int:
        return SHARED_BYTES_LIMIT["sm90"]

    @property
    def needs_extended_atoms(self) -> bool:
        return self.tile[1] not in DEFAULT_WIDTHS

    def faults(self) -> Iterator[str]:
        if self.dtype == "f64":
            yield "wgmma does not take f64"
        if self.schedule not in SCHEDULES:
            yield f"the schedule must be one of {', '.join(SCHEDULES)}"
        if len(self.tile) != 2:
            yield "the tile must be (channels, columns)"
        m, n = self.tile
        rows = 64 * SCHEDULES[self.schedule][1]
        if m not in (rows, 2 * rows):
            yield f"a {self.schedule} block takes {rows} or {2 * rows} channels, not {m}"
        if n % 32 or n > 256:
            yield f"the columns must be a multiple of 32 up to 256, not {n}"
        if (accumulators := m // rows * n // 2) > MOST_ACCUMULATORS:
            yield f"needs {accumulators} accumulator registers a thread, of {MOST_ACCUMULATORS}"

    @property
    def _shape(self) -> str:
        return f"{'x'.join(map(str, self.tile))}_{self.schedule}"


@dataclass(frozen=True, kw_only=True)
class Wgrad(Wgmma):
    """The weight's gradient. `tile` is (output channels, taps times input channels)."""

    kernel = "wgrad"
    policies = "gradient"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype, "f32") if self.dtype == "bf16" else (self.dtype,)

    def faults(self) -> Iterator[str]:
        if self.tile[-1] % 64:
            yield f"a box of 64 columns does not divide {self.tile[-1]}"
        if self.dtype == "f32":
            yield "TF32 cannot sum over pixels; the bf16 variants take fp32 as two terms"
        yield from super().faults()


class Mma(Multistage):
    """The portable skeleton, forward or transposed. `tile` is (pixels, channels, K)."""

    op = "conv"
    needs = ("batch_norm",)
    arithmetics: ClassVar[tuple[str, ...]] = ("bf16", "f16", "tf32")
    policies: ClassVar[str] = "forward"

    @property
    def transposed_sides(self) -> tuple[int, ...]:
        return self.tile[:2] if self.policies == "gradient" else self.tile[1:2]


class MmaWgrad(Mma):
    """The weight's gradient. `tile` is (output channels, taps times input channels, pixels)."""

    kernel = "wgrad"
    policies = "gradient"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f32") if self.dtype == "bf16" else super().dtypes

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.tile[2] < 32:
            yield "a stage needs at least 32 pixels, which a warp's lanes locate together"
        if self.dtype == "tf32" and min(self.tile[i] // self.warps[i] for i in (0, 1)) < 32:
            yield "in TF32 a warp needs at least 32 x 32 outputs"


@dataclass(frozen=True, kw_only=True)
class Depthwise(_Conv):
    """On the CUDA cores. `schedule` is the pass, and `tile` a thread's (channels, cells)."""

    architecture = "portable"
    template = "depthwise.cu.j2"

    dtype: str
    taps: int
    stride: int

    @property
    def name(self) -> str:
        tile = "x".join(map(str, self.tile))
        return f"conv_depthwise_{self.dtype}_{tile}_{self.schedule}_r{self.taps}s{self.stride}"

    @property
    def file_stem(self) -> str:
        return f"conv_depthwise_r{self.taps}s{self.stride}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)

    @property
    def shared_bytes(self) -> int:
        if self.schedule == "weight_grad":
            return self.taps * (384 if self.warps == 12 else 256) * self.tile[0] * 4
        return 64 * self.tile[0] * self.taps**2 * (4 if self.dtype == "f32" else 2)

    @property
    def registers(self) -> int:
        """Roughly: the filter, the live rows, two steps of input, and the rest."""
        channels, cells = self.tile
        is_transposed = self.schedule == "transposed"
        live = self.taps * self.stride if is_transposed else -(-self.taps // self.stride)
        rows = 1 if is_transposed else self.stride
        loaded = rows * (rows * cells + self.taps) * channels * (2 if self.dtype == "f32" else 1)
        return (self.taps**2 + live * cells) * channels + loaded + 56

    @property
    def warps(self) -> int:
        """As many as an SM has registers for."""
        return 16 if self.registers <= 128 else 12 if self.registers <= 168 else 8

    def faults(self) -> Iterator[str]:
        if self.dtype == "f64":
            yield "it sums in fp32"
        if self.schedule not in PASSES:
            yield f"the schedule must be one of {', '.join(PASSES)}"
        if len(self.tile) != 2 or self.tile[0] not in (1, 2, 4):
            yield "the tile must be (channels, cells), with 1, 2 or 4 channels"
        if self.stride not in (1, 2) or self.taps < self.stride:
            yield "the stride must be 1 or 2, and no more than the taps"
        if self.schedule == "transposed" and self.stride == 1:
            yield "the forward kernel runs the transposed convolution at stride 1"
        if self.registers > 255:
            yield f"needs about {self.registers} registers a thread, of 255"


@dataclass(frozen=True, kw_only=True)
class Grouped(_Conv):
    """A 3 x 3 filter in narrow groups, on mma.sync. `tile` is a block's channels, and a group's."""

    architecture = "portable"
    template = "grouped.cu.j2"

    dtype: str
    schedule: str = "forward"

    @property
    def name(self) -> str:
        return f"conv_grouped_sm80_{self.dtype}_{'x'.join(map(str, self.tile))}"

    @property
    def file_stem(self) -> str:
        return "conv_grouped_sm80"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)

    @property
    def shared_bytes(self) -> int:
        """As in csrc/conv/grouped.cuh."""
        return 512 * (2 * self.tile[0] + 16) + 64

    def faults(self) -> Iterator[str]:
        if self.dtype not in ("bf16", "f16"):
            yield "ldmatrix transposes only 16-bit filters"
        if self.tile not in ((64, 8), (64, 16), (64, 32)):
            yield "a block has 64 channels, in groups of 8, 16 or 32"


@dataclass(frozen=True, kw_only=True)
class Stencil(_Conv):
    """Any filter with small groups, on the CUDA cores. `schedule` is the pass.

    `tile` is a block's threads, and then a thread's groups, channels of each, and pixels.
    """

    architecture = "portable"
    template = "stencil.cu.j2"

    dtype: str

    @property
    def name(self) -> str:
        return f"conv_stencil_{self.dtype}_{'x'.join(map(str, self.tile))}_{self.schedule}"

    @property
    def file_stem(self) -> str:
        return f"conv_stencil_{'x'.join(map(str, self.tile))}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)

    @property
    def shared_bytes(self) -> int:
        return 48 * 1024

    @property
    def taps(self) -> int:
        """The most that slide over one window. Each holds a weight or some sums for each output."""
        _, groups, channels, _ = self.tile
        return 4 if groups > 1 or (channels > 1 and self.schedule == "weight_grad") else 8

    def faults(self) -> Iterator[str]:
        if self.dtype == "f64":
            yield "it sums in fp32"
        if self.schedule not in ("forward", "weight_grad"):
            yield "the schedule must be weight_grad or forward, which is also the transposed pass"
        if len(self.tile) != 4:
            yield "the tile must be (threads, groups, channels, pixels)"
        threads, groups, channels, pixels = self.tile
        if threads % 32:
            yield f"{threads} threads are not whole warps"
        if sorted((groups, channels)) not in ([1, 1], [1, 2], [1, 4]):
            yield "a thread takes 1, 2 or 4 groups or channels, but not several of both"
        # Four blocks share an SM's registers.
        registers, most = groups * channels * (pixels + self.taps) + 40, 16384 // threads
        if registers > most:
            yield f"needs about {registers} registers a thread, of {most}"


@dataclass(frozen=True, kw_only=True)
class CatchAll(_Conv):
    """A catch-all on the CUDA cores. `schedule` is "direct" or "tile"."""

    architecture = "portable"
    template = "catch_all.cpp.j2"
    kernel = "catch_all"
    tuned = False

    @property
    def name(self) -> str:
        return f"conv_{self.schedule}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f16", "f32", "f64")

    @property
    def shared_bytes(self) -> int:
        """For fp64, the widest case."""
        return 0 if self.schedule == "direct" else 16 * sum(self.tile) * 8

    def faults(self) -> Iterator[str]:
        if (self.schedule, self.tile) not in (("direct", (1, 1)), ("tile", (64, 64))):
            yield 'there are only "direct", with the tile (1, 1), and "tile", with (64, 64)'


@dataclass(frozen=True, kw_only=True)
class Matmul(_Conv):
    """Hands a convolution with one tap to the matmul family, if that is built."""

    architecture = "portable"
    template = "catch_all.cpp.j2"
    kernel = "matmul"
    tuned = False

    tile: tuple[int, ...] = (1, 1)
    schedule: str = "matmul"

    @property
    def name(self) -> str:
        return "conv_matmul"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f16", "f32")

    @property
    def shared_bytes(self) -> int:
        return 0

    def faults(self) -> Iterator[str]:
        if (self.schedule, self.tile) != ("matmul", (1, 1)):
            yield "the matmul family chooses the tile and the schedule"


KINDS = {
    "wgmma": Wgmma,
    "wgrad": Wgrad,
    "mma": Mma,
    "mma_wgrad": MmaWgrad,
    "depthwise": Depthwise,
    "grouped": Grouped,
    "stencil": Stencil,
    "catch_all": CatchAll,
    "matmul": Matmul,
}
