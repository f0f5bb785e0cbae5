"""The batch_norm family's variants."""

from codegen.families.streaming import Streaming


class Sweep(Streaming):
    op = "batch_norm"


class Cluster(Sweep):
    architecture = "sm90"
    template = "cluster.cu.j2"

    @property
    def name(self) -> str:
        return f"{super().name}_{self.architecture}"


KINDS = {"streaming": Sweep, "cluster": Cluster}
