"""Runs the TriMul layers of folding models on `cudakern.trimul`, without importing the models."""

from cudakern.nn.folding.accelerated import Accelerated
from cudakern.nn.folding.recognise import adopt

__all__ = ["Accelerated", "adopt"]
