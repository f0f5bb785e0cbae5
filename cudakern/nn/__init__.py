"""Layers that run on cudakern's kernels."""

from cudakern.nn.conv import Conv1d, Conv2d, Conv3d, ConvTranspose2d
from cudakern.nn.conv_batch_norm import ConvBatchNorm2d
from cudakern.nn.linear import Linear
from cudakern.nn.max_pool import MaxPool2d
from cudakern.nn.mixup import Mixup
from cudakern.nn.pairformer import PairformerBlock
from cudakern.nn.transition import Transition
from cudakern.nn.triangle_attention import TriangleAttention
from cudakern.nn.trimul import TriangleMultiplication
from cudakern.nn.w8a8 import W8A8Linear

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvBatchNorm2d",
    "ConvTranspose2d",
    "Linear",
    "MaxPool2d",
    "Mixup",
    "PairformerBlock",
    "Transition",
    "TriangleAttention",
    "TriangleMultiplication",
    "W8A8Linear",
]
