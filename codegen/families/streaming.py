"""The base of the variants that memory bandwidth limits, and that take every float type."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from codegen.variant import Variant


@dataclass(frozen=True, kw_only=True)
class Streaming(Variant):
    """`schedule` names the kernel. `tile` is the threads of a block, which the kernel fixes."""

    architecture = "portable"
    template = "streaming.cpp.j2"
    tuned = False
    threads: ClassVar[int] = 256

    @property
    def name(self) -> str:
        return f"{self.op}_{self.schedule}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f16", "f32", "f64")

    @property
    def shared_bytes(self) -> int:
        return 0

    def faults(self) -> Iterator[str]:
        if self.tile != (count := self.threads,):
            yield f"the kernel's blocks have {count} threads, so the tile must be ({count},)"
