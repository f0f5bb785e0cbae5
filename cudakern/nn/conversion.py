"""Which of our layers computes one of PyTorch's, or of a model library's."""

from typing import Any

import torch

from cudakern.compat import CONV_METHOD, ConvNd
from cudakern.nn.conv import Conv1d, Conv2d, Conv2dSame, Conv3d, Convolution, ConvTranspose2d
from cudakern.nn.overlay import overlay_class

_CONVOLUTIONS: dict[object, type[Convolution]] = {
    torch.nn.Conv1d.forward: Conv1d,
    torch.nn.Conv2d.forward: Conv2d,
    torch.nn.Conv3d.forward: Conv3d,
    torch.nn.ConvTranspose2d.forward: ConvTranspose2d,
}


def home_of(function: Any) -> str:
    """A function's module and name. One that imitates another with `wraps` keeps its own module."""
    module = getattr(function, "__globals__", {}).get("__name__")
    return f"{module}.{getattr(function, '__qualname__', '')}"


def convolution_for(kind: type[torch.nn.Module]) -> type[Convolution] | None:
    if not issubclass(kind, ConvNd):
        return None
    if home_of(kind.forward) == "timm.layers.conv2d_same.Conv2dSame.forward":
        return Conv2dSame
    is_inherited = home_of(getattr(kind, CONV_METHOD)).startswith("torch.nn.modules.conv.")
    return _CONVOLUTIONS.get(kind.forward) if is_inherited else None


def convert_conv(conv: torch.nn.Conv2d) -> None:
    """Make it one of our layers, if it is exactly PyTorch's or is timm's `Conv2dSame`."""
    if type(conv) is torch.nn.Conv2d:
        conv.__class__ = Conv2d
    elif convolution_for(type(conv)) is Conv2dSame:
        conv.__class__ = _conv_class(type(conv), Conv2dSame)


def _conv_class(original: type[torch.nn.Module], mixin: type[Convolution]) -> Any:
    return overlay_class(original, (mixin,), (new_conv, (original, mixin)))


def new_conv(original: type[torch.nn.Module], mixin: type[Convolution]) -> Any:
    """An uninitialised instance of a converted subclass, whose state pickle then sets."""
    return object.__new__(_conv_class(original, mixin))
