"""The pairwise_grad family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import pairwise
from codegen.families.streaming import Streaming


@dataclass(frozen=True, kw_only=True)
class Wgmma(pairwise.Ring):
    """On csrc/pairwise/backward.cuh."""

    op = "pairwise_grad"
    template = "fused.cu.j2"
    needs = pairwise.PRODUCTS

    schedule: str = "fused"

    @property
    def registers(self) -> int:
        """Two norms' rows, and two accumulators."""
        return self.tile[1] // 2 + 96

    @property
    def parked_bytes(self) -> int:
        return 2 * 16 * 128 * self.warpgroups

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.tile[-1] % 128:
            yield "C must be a multiple of 128"
        if self.arithmetic == "f16x2":
            yield "the backward pass has no exact fp32"


class Mma(pairwise.Portable, Wgmma):
    pass


class Simt(Streaming):
    op = "pairwise_grad"
    needs = pairwise.PRODUCTS

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f16", "f32")


class Composed(pairwise.Composed):
    template = "streaming.cpp.j2"
    op = "pairwise_grad"
    needs = pairwise.PRODUCTS


KINDS = {"wgmma": Wgmma, "mma": Mma, "simt": Simt, "composed": Composed}
