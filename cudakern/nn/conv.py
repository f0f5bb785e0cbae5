"""PyTorch's convolution layers, computed by our ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.compat import CONV_METHOD, ConvNd, explicit_padding, member, output_padding
from cudakern.nn.bypass import is_subclass
from cudakern.ops.conv.functions import convolve, transposed_geometry
from cudakern.ops.conv.geometry import Geometry


class Convolution(ConvNd):
    """The base of our convolution layers. Each call reads the attributes, as users change them."""

    _op: str
    _dims: int

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = member(self, "weight"), member(self, "bias")
        if is_subclass(weight):
            return self._by_pytorch(input, weight, bias)
        x, geometry = self._input_and_geometry(input, weight)
        return convolve(x, weight, bias, geometry)

    def _by_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = getattr(self, CONV_METHOD)(x, weight, bias)
        return y

    def _input_and_geometry(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Geometry]:
        """The input, padded here unless the padding is zeros, and the convolution's geometry."""
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, explicit_padding(self), self.padding_mode), 0
        options = self.stride, padding, self.dilation, self.groups
        return x, Geometry.of(self._op, self._dims, weight, *options)


class Conv1d(Convolution, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, computed by `cudakern.conv1d`."""

    _op, _dims = "conv1d", 1


class Conv2d(Convolution, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, computed by `cudakern.conv2d`."""

    _op, _dims = "conv2d", 2


class Conv3d(Convolution, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, computed by `cudakern.conv3d`."""

    _op, _dims = "conv3d", 3


class ConvTranspose2d(Convolution, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, computed by `cudakern.conv_transpose2d`."""

    _op, _dims = "conv_transpose2d", 2

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight = member(self, "weight")
        if is_subclass(weight):
            return torch.nn.ConvTranspose2d.forward(self, input, output_size)
        x, geometry = self._input_and_geometry(input, weight, output_size)
        return convolve(x, weight, member(self, "bias"), geometry, True)

    def _input_and_geometry(
        self, x: Tensor, weight: Tensor, output_size: list[int] | None = None
    ) -> tuple[Tensor, Geometry]:
        if self.padding_mode != "zeros":
            raise ValueError(
                f'ConvTranspose2d: padding_mode is {self.padding_mode!r}; it must be "zeros"'
            )
        sizes: Any = self.stride, self.padding, self.kernel_size, self.dilation
        stride, padding, kernel_size, dilation = sizes
        extra = output_padding(self, x, output_size, stride, padding, kernel_size, 2, dilation)
        return x, transposed_geometry(2, stride, padding, extra, self.groups, dilation)


class Conv2dSame(Conv2d):
    """TensorFlow's "SAME" padding, which depends on the input's size. The odd pixel goes last."""

    def _input_and_geometry(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Geometry]:
        stride, _, dilation, groups = Geometry.of(
            self._op, 2, weight, self.stride, 0, self.dilation, self.groups
        )
        size, kernel = x.shape, weight.shape
        down, across = (
            torch.sym_max((kernel[i] - 1) * dilation[i] - (size[i] - 1) % stride[i], 0)
            for i in (-2, -1)
        )
        padding = down // 2, across // 2, down - down // 2, across - across // 2
        return x, Geometry(stride, padding, dilation, groups)

    def _by_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _, (stride, (top, left, bottom, right), dilation, groups) = self._input_and_geometry(
            x, weight
        )
        return F.conv2d(
            F.pad(x, (left, right, top, bottom)), weight, bias, stride, 0, dilation, groups
        )
