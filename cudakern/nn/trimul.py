"""A layer that holds the parameters of `trimul`."""

import torch
from torch import Tensor

from cudakern.nn.pairwise import Device, PairwiseLayer
from cudakern.ops.pairwise.precision import precision_named
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul.call import PARAMETER_NAMES, parameter_shapes
from cudakern.ops.trimul.op import update

_NO_B_WEIGHTS = (None,) * 4  # p_in and g_in hold the projections of both a and b


class TriangleMultiplication(PairwiseLayer):
    """The triangle multiplicative update, computed by `cudakern.trimul`.

    The parameters have the names of that function's arguments, from `norm_in_weight` to
    `g_out_bias`. `bias` gives the four projections biases; the norms always have them.
    """

    PARAMETERS = PARAMETER_NAMES[:12]
    SETTINGS = ("width", "hidden_width", "direction"), ("gate", "bias", "eps", "precision")

    def __init__(
        self,
        width: int,
        hidden_width: int | None = None,
        direction: str = "outgoing",
        *,
        gate: str = "output",
        bias: bool = False,
        eps: float = 1e-5,
        precision: object = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_width = width if hidden_width is None else hidden_width
        self._check_sizes(width=width, hidden_width=hidden_width)
        trimul_checks.options(direction, eps, gate, bias=bias)
        self.width, self.hidden_width, self.bias = width, hidden_width, bias
        self.direction, self.gate, self.eps = direction, gate, eps
        self.precision = precision_named("trimul", precision)
        self._make_parameters(parameter_shapes(width, hidden_width, gate), bias, device, dtype)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        residual: bool = False,
        inplace: bool = False,
        dropout_mask: Tensor | None = None,
    ) -> Tensor:
        """The update of `x` [..., N, N, width]. The options are those of `cudakern.trimul`.

        With `residual`, a `dropout_mask` that broadcasts to `x` multiplies the update.
        """
        options = self.direction, self.eps, self.precision, self.gate, residual, inplace
        return update(x, mask, (*self._weights(), *_NO_B_WEIGHTS), *options, dropout_mask)
