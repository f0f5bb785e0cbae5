"""The pointwise family's variants."""

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.families.streaming import Streaming


class Compiled(Streaming):
    """Launches a kernel that `cudakern.pointwise` compiled at run time."""

    op = "pointwise"
    template = "compiled.cpp.j2"


@dataclass(frozen=True, kw_only=True)
class Map(Streaming):
    """`arange`, `add` and `polynomial_activation`, for an output of `dtype`."""

    op = "pointwise"
    template = "map.cu.j2"

    dtype: str
    schedule: str = "map"

    @property
    def name(self) -> str:
        return f"{super().name}_{self.dtype}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)

    @property
    def is_float(self) -> bool:
        return self.dtype in super().dtypes

    @property
    def file_stem(self) -> str:
        return f"{super().name}_{'floats' if self.is_float else 'integers'}"


@dataclass(frozen=True, kw_only=True)
class Mix(Map):
    """`mixup`, its labels and its gradient."""

    template = "mix.cu.j2"

    schedule: str = "mix"

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if not self.is_float:
            yield "a mix is fractional, so the dtype must be a float type"


KINDS = {"compiled": Compiled, "map": Map, "mix": Mix}
