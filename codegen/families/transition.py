"""The transition family's variants, and the rules that make one valid."""

from dataclasses import dataclass

from codegen.families import pairwise


@dataclass(frozen=True, kw_only=True)
class Wgmma(pairwise.Ring):
    """Both layers in one kernel."""

    op = "transition"
    template = "fused.cu.j2"

    schedule: str = "fused"

    @property
    def registers(self) -> int:
        c = self.tile[1]
        return 3 * c // 4 + 48 if self.terms == 1 else (c if c < 256 else c // 2) + 80

    @property
    def parked_bytes(self) -> int:
        """As in csrc/pairwise/down_product.cuh and csrc/transition/exact.cuh."""
        c = self.tile[1]
        vectors = c // 8 if self.terms > 1 else 6 if self.architecture == "portable" else 8
        return 16 * (vectors * 128 * self.warpgroups if c >= 256 else 1)


class Mma(pairwise.Portable, Wgmma):
    pass


class Composed(pairwise.Composed):
    op = "transition"


KINDS = {"wgmma": Wgmma, "mma": Mma, "composed": Composed}
