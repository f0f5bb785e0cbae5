"""A layer that holds the parameters of `transition`."""

import torch
from torch import Tensor

from cudakern.nn.pairwise import Device, PairwiseLayer
from cudakern.ops.pairwise import checks
from cudakern.ops.pairwise.precision import precision_for, precision_named
from cudakern.ops.transition.op import ACTIVATION_NAMES, TRANSITION, parameter_shapes

_OP = TRANSITION.name


class Transition(PairwiseLayer):
    """A norm and a perceptron, computed by `cudakern.transition`.

    The parameters have the names of that function's arguments, from `norm_weight` to `down_bias`.
    `bias` gives the projections biases; the norm always has one.
    """

    PARAMETERS = tuple(parameter_shapes(1, 1, 1))
    SETTINGS = ("width", "hidden_width"), ("activation", "gated", "bias", "eps", "precision")

    def __init__(
        self,
        width: int,
        hidden_width: int | None = None,
        *,
        activation: str = "silu",
        gated: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        precision: object = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._check_sizes(width=width)
        hidden_width = 4 * width if hidden_width is None else hidden_width
        self._check_sizes(hidden_width=hidden_width)
        checks.choice(_OP, "activation", activation, *ACTIVATION_NAMES)
        checks.options(_OP, eps, gated=gated, bias=bias)
        self.width, self.hidden_width, self.activation = width, hidden_width, activation
        self.gated, self.bias, self.eps = gated, bias, eps
        self.precision = precision_named(_OP, precision)
        shapes = parameter_shapes(width, hidden_width, width)
        if not gated:
            del shapes["gate_weight"], shapes["gate_bias"]
        self._make_parameters(shapes, bias, device, dtype)

    def forward(self, x: Tensor, *, residual: bool = False, inplace: bool = False) -> Tensor:
        """The update of `x` [..., width]. The options are those of the function."""
        checks.options(_OP, self.eps, residual=residual, inplace=inplace)
        options = self.activation, float(self.eps), precision_for(_OP, self.precision, x)
        return TRANSITION.call_or_overwrite(x, *self._weights(), None, *options, residual, inplace)
