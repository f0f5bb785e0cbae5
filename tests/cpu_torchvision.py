"""Importing this lets PyPI's torchvision import beside a CPU-only PyTorch.

That torchvision links to CUDA, so its compiled ops do not load, and its import then fails as it
registers shape functions for two of them. timm and transformers' models fail with it. No classifier
needs those ops, so their schemas are enough. Calling one still raises torchvision's own error.
"""

import contextlib
import importlib

import torch

try:
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("torchvision")
except RuntimeError as error:
    if "torchvision::nms does not exist" not in str(error):
        raise
    for name in ("nms", "qnms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define(f"torchvision::{name}", schema)
