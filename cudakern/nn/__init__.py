"""Layers that run on cudakern's kernels."""

from cudakern.nn.linear import Linear
from cudakern.nn.trimul import TriangleMultiplication

__all__ = ["Linear", "TriangleMultiplication"]
