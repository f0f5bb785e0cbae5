"""What the variants on the stages of csrc/pairwise share. This is no family of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from codegen.families.streaming import Streaming
from codegen.variant import SHARED_BYTES_LIMIT, Variant

# For each arithmetic: its operands' type, their terms, and the types of x that may ask for it.
ARITHMETICS = {
    "bf16": ("bf16", 1, ("bf16", "f32")),
    "f16": ("f16", 1, ("f16", "f32")),
    "f16x2": ("f16", 2, ("f32",)),
}
PRODUCTS: tuple[str, ...] = ("matmul", "activation_grad")
"""The families on which a composed variant and the gradients run."""
NEEDS = (*PRODUCTS, "pairwise_grad")

# As in csrc/pairwise/panel.hpp.
SLAB_BYTES = 8192
CONSTANT_BYTES = 512
ENTRY_BYTES = 8
BARRIER_BYTES = 8
COUNTER_BYTES = 8  # with its padding


def register_limit(warpgroups: int) -> int:
    return min(512 // warpgroups // 8 * 8, 255)


def aligned(size: int) -> int:
    """The size of a struct that holds swizzled matrices."""
    return -(-size // 1024) * 1024


@dataclass(frozen=True, kw_only=True)
class Stages(Variant):
    """On Hopper's wgmma, unless a subclass says otherwise."""

    architecture = "sm90"
    kernel: ClassVar[str] = "wgmma"
    gpu: ClassVar[str] = "sm90"
    """The header with its instructions."""

    arithmetic: str

    @property
    def shape(self) -> str:
        """The end of its name."""
        return "x".join(map(str, self.tile))

    @property
    def name(self) -> str:
        return f"{self.op}_{self.kernel}_{self.gpu}_{self.arithmetic}_{self.shape}"

    @property
    def file_stem(self) -> str:
        return f"{self.op}_{self.kernel}_{self.gpu}_{self.shape}" if self.terms == 1 else self.name

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ARITHMETICS[self.arithmetic][2] if self.arithmetic in ARITHMETICS else ()

    @property
    def element(self) -> str:
        return ARITHMETICS[self.arithmetic][0]

    @property
    def terms(self) -> int:
        return ARITHMETICS[self.arithmetic][1]

    def faults(self) -> Iterator[str]:
        if self.arithmetic not in ARITHMETICS:
            yield f"the arithmetic must be one of {', '.join(ARITHMETICS)}"

    def step_bytes(self, width: int) -> int:
        return width // 64 * self.terms * SLAB_BYTES + CONSTANT_BYTES

    def fit(self, wanted: int, taken: int) -> int:
        """As many of the `wanted` bytes of shared memory as are left."""
        return min(wanted, (SHARED_BYTES_LIMIT[self.architecture] - taken) // 256 * 256)


@dataclass(frozen=True, kw_only=True)
class OneStage(Stages):
    """One kernel, whose tile is (pairs, the largest C)."""

    needs = NEEDS

    warpgroups: int

    @property
    def shape(self) -> str:
        return f"{super().shape}_w{self.warpgroups}"

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if len(self.tile) != 2 or self.tile[0] != 64 or self.tile[1] % 64:
            yield "the tile must be (64, C), with C a multiple of 64"
        if self.warpgroups not in range(1, 9):
            yield "a block has 1 to 8 warpgroups"


@dataclass(frozen=True, kw_only=True)
class Ring(OneStage):
    """`stages` pieces of the weights are in shared memory at a time."""

    @property
    def shape(self) -> str:
        return f"{super().shape}_s{self.stages}"

    @property
    def registers(self) -> int:
        """About what a thread holds."""
        raise NotImplementedError

    @property
    def parked_bytes(self) -> int:
        """Of values that wait in shared memory."""
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        """As in csrc/pairwise/ring.cuh."""
        c, scales = self.tile[1], 64 * ENTRY_BYTES * (self.element == "f16")
        piece, table = self.step_bytes(64 if self.terms > 1 else c), c * ENTRY_BYTES
        stage = piece + scales + 2 * BARRIER_BYTES + COUNTER_BYTES
        return aligned(self.stages * stage + table * (self.terms == 1) + self.parked_bytes)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.stages < 2:
            yield "the ring needs at least 2 stages"
        if self.registers >= (limit := register_limit(self.warpgroups)):
            yield f"rows and accumulators need {self.registers} registers a thread, of {limit}"


class Portable:
    """The same stages on cp.async and mma.sync."""

    architecture: ClassVar[str] = "portable"
    kernel: ClassVar[str] = "mma"
    gpu: ClassVar[str] = "sm80"


@dataclass(frozen=True, kw_only=True)
class Composed(Streaming):
    """A family's catch-all, which hands its products to other families."""

    template = "composed.cpp.j2"
    needs = NEEDS
    threads = 128

    tile: tuple[int, ...] = (128,)
    schedule: str = "composed"
