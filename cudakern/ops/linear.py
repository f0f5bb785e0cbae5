from cudakern.ops.matmul import linear

__all__ = ["linear"]
