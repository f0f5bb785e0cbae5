"""The pairwise_grad family's variants, and the rules that make one valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import pairwise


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

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.arithmetic == "f16x2":
            yield "the backward pass has no exact fp32"


class Mma(pairwise.Portable, Wgmma):
    pass


class Composed(pairwise.Composed):
    op = "pairwise_grad"
    needs = pairwise.PRODUCTS


KINDS = {"wgmma": Wgmma, "mma": Mma, "composed": Composed}
