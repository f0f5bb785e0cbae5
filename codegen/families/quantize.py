"""The quantize family's variant."""

from codegen.families.streaming import Streaming


class Held(Streaming):
    """`tile` is the threads of a block that takes several rows. A long row has its own block."""

    op = "quantize"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("bf16", "f16", "f32")


KINDS = {"streaming": Held}
