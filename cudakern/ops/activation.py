"""The activations that an op can fuse, and their derivatives, by PyTorch's ops."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_QUICK_GELU = 1.702


def _hardswish(x: Tensor) -> Tensor:
    """On a GPU, PyTorch's own divides by 6 in fp32 even for float64."""
    return x * F.relu6(x + 3) / 6 if x.dtype == torch.float64 else F.hardswish(x)


# In the order of the enum in csrc/core/activation.hpp.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "hardswish": _hardswish,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "quick_gelu": lambda x: x * torch.sigmoid(_QUICK_GELU * x),
}


def slope(activation: str | None, x: Tensor) -> Tensor:
    """The derivative at `x`, with PyTorch's choice at the corners."""
    if activation == "quick_gelu":
        return slope("silu", _QUICK_GELU * x)
    if activation in ("silu", "sigmoid"):
        gate = torch.sigmoid(x)
        return gate * (1 - gate) if activation == "sigmoid" else gate * (1 + x * (1 - gate))
    ones, aten = torch.ones_like(x), torch.ops.aten
    found: Tensor = ones
    if activation == "relu":
        found = aten.threshold_backward(ones, x, 0)
    elif activation == "relu6":
        found = aten.hardtanh_backward(ones, x, 0, 6)
    elif activation == "hardswish":
        # At its corners PyTorch 2.7 takes the inner slope. Later ones take the outer, as we do.
        found = torch.where(x.abs() == 3, x > 0, aten.hardswish_backward(ones, x))
    elif activation:
        found = aten.gelu_backward(ones, x, approximate="none" if activation == "gelu" else "tanh")
    return found
