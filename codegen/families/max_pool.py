"""The max_pool family's variant."""

from codegen.families.streaming import Streaming


class Window(Streaming):
    op = "max_pool"


KINDS = {"streaming": Window}
