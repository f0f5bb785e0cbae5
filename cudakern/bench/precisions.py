"""The precisions in which the folding models call an op."""

import contextlib
from collections.abc import Iterator

import torch

from cudakern.bench import cublas

SETTINGS = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
    "tf32": (torch.float32, torch.float32),
    "mixed": (torch.bfloat16, torch.float32),
    "autocast": (torch.float32, torch.float32),
}
"""The dtypes of x and of the weights."""


@contextlib.contextmanager
def global_state(setting: str, device: str, keeps_casts: bool = True) -> Iterator[None]:
    """No gradients; bf16 autocast for "mixed" and "autocast"; PyTorch's TF32 flag for "tf32"."""
    is_cast = setting in ("mixed", "autocast")
    with (
        cublas.tf32(setting == "tf32"),
        torch.no_grad(),
        torch.autocast(device, torch.bfloat16, enabled=is_cast, cache_enabled=keeps_casts),
    ):
        yield
