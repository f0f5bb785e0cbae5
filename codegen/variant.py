"""What every family's record of a variant has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

# Shared memory that one block may use. A portable variant must fit the smallest card, sm_86.
SHARED_BYTES_LIMIT = {"sm90": 227 * 1024, "portable": 99 * 1024}

# The kernels' names, and PyTorch's.
DTYPE_NAMES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "boolean": "bool",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


class TemplateError(Exception):
    """A template that cannot be rendered, or that lists an impossible variant."""


@dataclass(frozen=True, kw_only=True)
class Variant(ABC):
    """One line of a family's `variants.j2`."""

    op: ClassVar[str]
    architecture: ClassVar[str]
    template: ClassVar[str]
    """The file in the family's folder that instantiates this kind of variant."""
    tuned: ClassVar[bool] = True
    """Built for speed, so a register spill is a fault."""
    needs: ClassVar[tuple[str, ...]] = ()
    """The families to which it hands parts of its work, and which are built along with it."""

    tile: tuple[int, ...]
    schedule: str
    stages: int = 1
    starter: bool = False
    """Part of the quick build, `CUDAKERN_VARIANTS=starter`."""

    @property
    @abstractmethod
    def name(self) -> str:
        """`op_kernel[_architecture_dtype_tile_schedule_stages]`; see docs/architecture.md."""

    @property
    @abstractmethod
    def dtypes(self) -> tuple[str, ...]:
        """The input types that it takes, as keys of `DTYPE_NAMES`."""

    @property
    @abstractmethod
    def shared_bytes(self) -> int:
        """Shared memory a block."""

    @abstractmethod
    def faults(self) -> Iterator[str]:
        """Why this variant cannot be built, if it cannot."""

    @property
    def file_stem(self) -> str:
        """Variants with the same stem are compiled together."""
        return self.name

    def check(self) -> None:
        """Raise `TemplateError` with the first reason why this variant is impossible."""
        sizes = (*self.tile, self.stages) if isinstance(self.tile, tuple) else (None,)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise TemplateError(
                f"tile must be a tuple of positive integers and stages a positive integer, "
                f"not {self.tile!r} and {self.stages!r}"
            )
        if fault := next(self._all_faults(), None):
            raise TemplateError(f"{self.name}: {fault}")

    def _all_faults(self) -> Iterator[str]:
        for dtype in self.dtypes:
            if dtype not in DTYPE_NAMES:
                yield f"dtype {dtype!r} is not one of {', '.join(DTYPE_NAMES)}"
        yield from self.faults()
        limit = SHARED_BYTES_LIMIT[self.architecture]
        if self.shared_bytes > limit:
            yield (
                f"needs {self.shared_bytes} bytes of shared memory, and {self.architecture} "
                f"allows {limit}; use fewer stages or a smaller tile"
            )
