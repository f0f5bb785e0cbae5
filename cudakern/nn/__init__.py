"""Layers that run on cudakern's kernels, with the parameters of their PyTorch twins."""

from cudakern.nn.linear import Linear

__all__ = ["Linear"]
