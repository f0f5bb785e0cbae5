"""A layer that holds the parameters of `trimul`."""

import torch
from torch import Tensor

from cudakern.compat import member
from cudakern.ops.pairwise.precision import precision_named
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul.call import PARAMETER_NAMES, parameter_shapes
from cudakern.ops.trimul.op import update

_NAMES = PARAMETER_NAMES[:12]
_NO_B_WEIGHTS = (None,) * 4  # p_in and g_in hold the projections of both a and b


class TriangleMultiplication(torch.nn.Module):
    """The triangle multiplicative update, computed by `cudakern.trimul`.

    The parameters have the names of that function's arguments, from `norm_in_weight` to
    `g_out_bias`. `bias` gives the four projections biases; the norms always have them.
    """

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
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_width = width if hidden_width is None else hidden_width
        for name, size in (("width", width), ("hidden_width", hidden_width)):
            if not isinstance(size, int) or isinstance(size, bool):
                raise TypeError(f"TriangleMultiplication: {name} is {size!r}; it must be an int")
            if size < 1:
                raise ValueError(f"TriangleMultiplication: {name} is {size}; it must be 1 or more")
        trimul_checks.options(direction, eps, gate, bias=bias)
        self.width, self.hidden_width, self.bias = width, hidden_width, bias
        self.direction, self.gate, self.eps = direction, gate, eps
        self.precision = precision_named("trimul", precision)
        for name, shape in parameter_shapes(width, hidden_width, gate).items():
            is_present = bias or name.startswith("norm") or name.endswith("weight")
            values = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values) if is_present else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise as `torch.nn.LayerNorm` and `torch.nn.Linear` do."""
        for name in ("norm_in", "norm_out"):
            torch.nn.init.ones_(getattr(self, f"{name}_weight"))
            torch.nn.init.zeros_(getattr(self, f"{name}_bias"))
        for name in ("p_in", "g_in", "p_out", "g_out"):
            weight, bias = getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias")
            bound = weight.shape[1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                torch.nn.init.uniform_(bias, -bound, bound)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        residual: bool = False,
        inplace: bool = False,
    ) -> Tensor:
        """The update of `x` [..., N, N, width]. The options are those of `cudakern.trimul`."""
        weights = [member(self, name) for name in _NAMES]
        options = self.direction, self.eps, self.precision, self.gate, residual, inplace
        return update(x, mask, (*weights, *_NO_B_WEIGHTS), *options)

    def extra_repr(self) -> str:
        return (
            f"{self.width}, {self.hidden_width}, {self.direction!r}, gate={self.gate!r}, "
            f"bias={self.bias}, eps={self.eps}, precision={self.precision!r}"
        )
