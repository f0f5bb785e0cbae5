"""The trimul_grad family's variants, which differentiate one stage of a trimul."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families import pairwise, pairwise_grad
from codegen.families.streaming import Streaming
from codegen.variant import Variant

NEEDS = ("trimul", "matmul", "activation_grad")


@dataclass(frozen=True, kw_only=True)
class Wgmma(Variant):
    """One launch for each branch, in bf16. The tile is (pairs, the largest C and H)."""

    op = "trimul_grad"
    architecture = "sm90"
    template = "held.cu.j2"
    needs = NEEDS

    schedule: str = "held"

    @property
    def name(self) -> str:
        return f"trimul_grad_wgmma_sm90_bf16_{'x'.join(map(str, self.tile))}_{self.schedule}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f32")

    @property
    def shared_bytes(self) -> int:
        """As in csrc/trimul_grad/shared_storage.cuh, where the barriers take the last KB."""
        pairs, width = self.tile
        weights, buffers, tables = 2 * width * width * 2, 2 * 5 * pairs * width * 2, 16 * width
        return weights + buffers + tables + 1024

    def faults(self) -> Iterator[str]:
        if self.schedule != "held":
            yield 'the schedule must be "held"'
        if self.tile not in ((64, 64), (64, 128)):
            yield "the tile must be (64, 64) or (64, 128): wider gradients outgrow the registers"


@dataclass(frozen=True, kw_only=True)
class Sliced(Wgmma):
    """A block takes 64 channels of a branch. The matmul family computes the inputs' gradients."""

    template = "slice.cu.j2"

    schedule: str = "sliced"

    @property
    def shared_bytes(self) -> int:
        """The output stage's, in csrc/trimul_grad/slice.cuh. Biases and barriers take 1 KB."""
        pairs, width = self.tile
        weights, stages, grads = 2 * 64 * width * 2, 2 * 2 * pairs * width * 2, 2 * pairs * 64 * 2
        return weights + stages + grads + 1024

    def faults(self) -> Iterator[str]:
        if (self.schedule, self.tile) != ("sliced", (64, 256)):
            yield 'the schedule must be "sliced", and the tile (64, 256)'


@dataclass(frozen=True, kw_only=True)
class Streamed(pairwise_grad.Wgmma):
    """One launch for each stage. The tile is (pairs, the largest C and H)."""

    op = "trimul_grad"
    template = "streamed.cu.j2"
    needs = NEEDS

    schedule: str = "streamed"


class Mma(pairwise.Portable, Streamed):
    pass


class Composed(Streaming):
    op = "trimul_grad"
    needs = NEEDS
    threads = 128


KINDS = {"wgmma": Wgmma, "sliced": Sliced, "streamed": Streamed, "mma": Mma, "composed": Composed}
