"""A layer that holds the parameters of `triangle_self_attention`."""

from typing import Any

import torch
from torch import Tensor

from cudakern.nn.pairwise import Device, PairwiseLayer
from cudakern.ops.attention.layer import NODES, SELF_ATTENTION, parameter_shapes
from cudakern.ops.pairwise import checks, dropout
from cudakern.ops.pairwise.precision import precision_for, precision_named

_OP = SELF_ATTENTION.name


class TriangleAttention(PairwiseLayer):
    """Triangle attention around one node, computed by `cudakern.triangle_self_attention`.

    The parameters have the names of that function's arguments, from `norm_weight` to `out_bias`.
    `bias` gives the gate and the output projection biases; the norm always has one.
    """

    PARAMETERS = tuple(parameter_shapes(1, 1, 1))
    SETTINGS = (
        ("width", "heads", "head_width", "node"),
        ("bias", "transpose_bias", "eps", "precision"),
    )

    def __init__(
        self,
        width: int,
        heads: int = 4,
        head_width: int = 32,
        node: str = "starting",
        *,
        bias: bool = False,
        transpose_bias: bool = False,
        eps: float = 1e-5,
        precision: object = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._check_sizes(width=width, heads=heads, head_width=head_width)
        checks.choice(_OP, "node", node, *NODES)
        checks.options(_OP, eps, bias=bias, transpose_bias=transpose_bias)
        self.width, self.heads, self.head_width, self.node = width, heads, head_width, node
        self.bias, self.transpose_bias, self.eps = bias, transpose_bias, eps
        self.precision = precision_named(_OP, precision)
        shapes = parameter_shapes(width, heads * head_width, heads)
        self._make_parameters(shapes, bias, device, dtype)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        residual: bool = False,
        inplace: bool = False,
        dropout_mask: Tensor | None = None,
    ) -> Tensor:
        """The update of `x` [..., N, N, width]. The options are those of the function.

        With `residual`, a `dropout_mask` that broadcasts to `x` multiplies the update.
        """
        checks.options(_OP, self.eps, residual=residual, inplace=inplace)
        options: Any = self.node, self.transpose_bias, float(self.eps)
        options += precision_for(_OP, self.precision, x), residual, inplace
        dropout_mask = dropout.prepared(_OP, dropout_mask, x, residual, inplace)
        return SELF_ATTENTION.call_or_overwrite(x, mask, *self._weights(), dropout_mask, *options)
