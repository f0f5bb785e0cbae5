"""The arguments of the registered `trimul`, which its stages share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.ops.pairwise import precision as precisions
from cudakern.ops.pairwise.checks import Shapes, with_biases


class Call(NamedTuple):
    """`p_in` and `g_in` hold the rows of a and then of b, unless `p_b` and `g_b` hold b's."""

    x: Tensor
    mask: Tensor | None
    norm_in_weight: Tensor | None
    norm_in_bias: Tensor | None
    p_in_weight: Tensor | None
    p_in_bias: Tensor | None
    g_in_weight: Tensor | None
    g_in_bias: Tensor | None
    norm_out_weight: Tensor | None
    norm_out_bias: Tensor | None
    p_out_weight: Tensor | None
    p_out_bias: Tensor | None
    g_out_weight: Tensor | None
    g_out_bias: Tensor | None
    p_b_weight: Tensor | None
    p_b_bias: Tensor | None
    g_b_weight: Tensor | None
    g_b_bias: Tensor | None
    direction: str
    eps: float
    precision: str | None
    gate: str
    residual: bool
    frugal: bool
    """Low-memory mode: work by blocks, so that the result, in x's dtype, can overwrite `x`."""

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:TENSOR_COUNT]

    @property
    def options(self) -> tuple[Any, ...]:
        return self[TENSOR_COUNT:]

    @property
    def hidden(self) -> int:
        weight: Any = self.p_out_weight
        width: int = weight.shape[1]
        return width

    @property
    def update_dtype(self) -> torch.dtype:
        return precisions.update_dtype(self)

    @property
    def result_dtype(self) -> Any:
        return precisions.result_dtype(self)

    def native_options(self) -> dict[str, float]:
        """As in csrc/trimul/update.hpp."""
        return precisions.native_options(self) | {
            "incoming": self.direction == "incoming",
            "hidden_gate": self.gate == "hidden",
            "residual": self.residual,
            "frugal": self.frugal,
        }

    def parameters(self, layer: str, dtype: torch.dtype) -> tuple[Any, Any]:
        """The weight and the bias of a layer such as "p_in". Either may be None."""
        weight, bias = getattr(self, f"{layer}_weight"), getattr(self, f"{layer}_bias")
        weight = None if weight is None else weight.to(dtype)
        return weight, None if bias is None else bias.to(dtype)


TENSOR_COUNT = Call._fields.index("direction")
PARAMETER_NAMES = Call._fields[Call._fields.index("norm_in_weight") : TENSOR_COUNT]

SCHEMA = (
    *("Tensor x", "Tensor? mask", *(f"Tensor? {name}" for name in PARAMETER_NAMES)),
    *("str direction", "float eps", "str? precision", "str gate", "bool residual", "bool frugal"),
)


def schema_with(*inputs: str) -> tuple[str, ...]:
    """Further arguments stand between the weights and the options."""
    return *SCHEMA[:TENSOR_COUNT], *inputs, *SCHEMA[TENSOR_COUNT:]


def call_of(args: Any) -> Call:
    """From the record of an op that has further arguments."""
    return Call._make(getattr(args, name) for name in Call._fields)


def parameter_shapes(c: int, h: int, gate: str, is_separate: bool = False) -> Shapes:
    """By name, in `Call`'s order. If `is_separate`, a and b each have projections of their own."""
    projection = (h if is_separate else 2 * h, c)
    weights: Shapes = {
        "norm_in": (c,),
        "p_in": projection,
        "g_in": projection,
        "norm_out": (h,),
        "p_out": (c, h),
        "g_out": (c if gate == "output" else h, c),
        **dict.fromkeys(("p_b", "g_b") if is_separate else (), projection),
    }
    return with_biases(**weights)
