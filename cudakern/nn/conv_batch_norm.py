"""A layer that runs a convolution, a batch norm, a residual add and an activation as one op."""

from typing import Any

import torch
from torch import Tensor

from cudakern.compat import BatchNorm, member
from cudakern.dispatch import autocast
from cudakern.nn.bypass import count_batch, is_subclass, may_bypass
from cudakern.nn.conv import Conv2d
from cudakern.nn.conversion import convert_conv
from cudakern.nn.overlay import Overlay
from cudakern.ops.conv.functions import convolve
from cudakern.ops.norm import checks as norm_checks
from cudakern.ops.norm.batch_norm import activate

_NAME = "ConvBatchNorm2d"
Size = int | tuple[int, int]


class ConvBatchNorm2d(torch.nn.Module):
    """`activation(norm(conv(x)) + residual)`, as one op.

    `conv` and `norm` are ordinary modules. If either has hooks, or is replaced by another kind
    such as `SyncBatchNorm`, each is called in turn.
    """

    conv: torch.nn.Conv2d
    norm: BatchNorm

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: Any = "zeros",
        *,
        activation: str | None = None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        norm_checks.activation(_NAME, activation)
        options = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        self.conv = Conv2d(in_channels, out_channels, *options, device, dtype)
        self.norm = torch.nn.BatchNorm2d(
            out_channels, eps, momentum, affine, track_running_stats, device, dtype
        )
        self.activation = activation

    @classmethod
    def from_modules(
        cls, conv: torch.nn.Conv2d, norm: BatchNorm, activation: str | None = None
    ) -> "ConvBatchNorm2d":
        """A layer that holds these modules, not copies. `conv` is converted, where possible."""
        if not isinstance(conv, torch.nn.Conv2d):
            raise TypeError(f"{_NAME}: conv is a {type(conv).__name__}; it must be a nn.Conv2d")
        if not isinstance(norm, (torch.nn.BatchNorm2d, torch.nn.SyncBatchNorm)):
            raise TypeError(
                f"{_NAME}: norm is a {type(norm).__name__}; "
                "it must be a nn.BatchNorm2d or a nn.SyncBatchNorm"
            )
        if norm.num_features != conv.out_channels:
            raise ValueError(
                f"{_NAME}: norm has {norm.num_features} features; "
                f"it must have one for each of conv's {conv.out_channels} output channels"
            )
        layer = cls(1, 1, 1, activation=activation, device="meta")
        convert_conv(conv)
        layer.conv, layer.norm, layer.training = conv, norm, norm.training
        return layer

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, Tensor) and x.dim() != 4:
            raise ValueError(f"{_NAME}: x has shape {tuple(x.shape)}; it must be [N, C, H, W]")
        conv, norm = member(self, "conv"), member(self, "norm")
        if (
            not isinstance(conv, Conv2d)
            or not (type(conv) is Conv2d or isinstance(conv, Overlay))
            or type(norm) is not torch.nn.BatchNorm2d
            or not (may_bypass(conv) and may_bypass(norm))
            or is_subclass(weight := member(conv, "weight"))
        ):
            return self._forward_unfused(x, residual)
        bias = member(conv, "bias")
        x, geometry = conv._input_and_geometry(x, weight)
        return convolve(
            x, weight, bias, geometry, False, count_batch(norm), residual, self.activation
        )

    def _forward_unfused(self, x: Tensor, residual: Tensor | None) -> Tensor:
        y: Tensor = self.norm(self.conv(x))
        if isinstance(residual, Tensor):
            # The fused op casts its residual too.
            if autocast.dtype_for(y):
                residual = residual.to(y.dtype)
            norm_checks.residual(_NAME, residual, y, y.shape)
        y = y if residual is None else y + residual
        return activate(y, self.activation) if self.activation else y

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
