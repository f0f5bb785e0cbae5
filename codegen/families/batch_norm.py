"""The batch_norm family's variant."""

from codegen.families.streaming import Streaming


class Sweep(Streaming):
    op = "batch_norm"


KINDS = {"streaming": Sweep}
