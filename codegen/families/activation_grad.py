"""The activation_grad family's variant."""

from codegen.families.streaming import Streaming


class Pointwise(Streaming):
    op = "activation_grad"


KINDS = {"streaming": Pointwise}
