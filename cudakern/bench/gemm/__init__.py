"""The cases and suites of matrix products, and of the layers that are built on them."""

from cudakern.bench.gemm.dense import case
from cudakern.bench.gemm.suites import BACKWARD, FORWARD, FUSED_UNSEEN, MODELS, UNSEEN

__all__ = ["BACKWARD", "FORWARD", "FUSED_UNSEEN", "MODELS", "UNSEEN", "case"]
