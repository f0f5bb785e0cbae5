"""`transition`, and its registered op."""

from typing import NamedTuple

from torch import Tensor

from cudakern.dispatch import checks, foreign
from cudakern.dispatch.layout import Result
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.pairwise import checks as pair_checks
from cudakern.ops.pairwise.layered import Layered, LayeredGradient
from cudakern.ops.pairwise.operator import Arithmetic, tuned_family
from cudakern.ops.pairwise.precision import native_options, precision_for, result_dtype

_NAME = "transition"
ACTIVATION_NAMES = tuple(name for name in ACTIVATIONS if name)


def transition(
    x: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    up_weight: Tensor,
    up_bias: Tensor | None = None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_weight: Tensor,
    down_bias: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "silu",
    eps: float = 1e-5,
    precision: object = None,
    residual: bool = False,
    inplace: bool = False,
) -> Tensor:
    """A perceptron with H hidden channels, on z = LayerNorm(x), where `x` is [..., C].

        y = down(activation(gate(z)) * up(z))       # up_weight, gate_weight: [H, C]
        y = down(activation(up(z)))                 # with no gate_weight

    `mask` [...] multiplies y. `down_weight` is [C, H], or of any height without `residual` and
    `inplace`. Those two and `precision` are as in `trimul`, and `activation` as in `linear`.
    """
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(transition, locals(), "x" if inplace else None)
    if (type(activation), type(eps), type(residual), type(inplace)) != (str, float, bool, bool):
        pair_checks.choice(_NAME, "activation", activation, *ACTIVATION_NAMES)
        pair_checks.options(_NAME, eps, residual=residual, inplace=inplace)
    return TRANSITION.call_or_overwrite(
        *(x, norm_weight, norm_bias, up_weight, up_bias, gate_weight, gate_bias),
        *(down_weight, down_bias, mask, activation, float(eps), precision_for(_NAME, precision, x)),
        *(residual, inplace),
    )


class Call(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    up_weight: Tensor
    up_bias: Tensor | None
    gate_weight: Tensor | None
    gate_bias: Tensor | None
    down_weight: Tensor
    down_bias: Tensor | None
    mask: Tensor | None
    activation: str
    eps: float
    precision: str | None
    residual: bool
    frugal: bool
    """The result has x's dtype, and can overwrite it."""


def parameter_shapes(c: int, h: int, out: int) -> pair_checks.Shapes:
    """By name, in the order of the op's arguments."""
    return pair_checks.with_biases(norm=(c,), up=(h, c), gate=(h, c), down=(out, h))


class _Transition(Layered[Call]):
    name = _NAME
    schema = (
        "(Tensor x, Tensor? norm_weight, Tensor? norm_bias, Tensor up_weight, Tensor? up_bias, "
        "Tensor? gate_weight, Tensor? gate_bias, Tensor down_weight, Tensor? down_bias, "
        "Tensor? mask, str activation, float eps, str? precision, bool residual, bool frugal) "
        "-> Tensor"
    )
    Arguments = Call
    family = tuned_family(_NAME, _NAME, "pairs")
    absent_tensors = 2  # triangle attention's values and dropout mask
    native_op, first_layers, last_layer = 1, ("gate_", "up_"), "down_"

    def output(self, args: Call) -> Result:
        pair_checks.choice(_NAME, "activation", args.activation, *ACTIVATION_NAMES)
        pair_checks.options(_NAME, args.eps)
        pair_checks.precision(_NAME, args.precision)
        pair_checks.tensors(_NAME, args, self.tensor_count, ("up_weight", "down_weight"))
        pair_checks.input_shape(_NAME, "x", args.x, "[..., C]", args.x.dim() >= 1)
        if args.gate_weight is None and args.gate_bias is not None:
            raise ValueError(f"{_NAME}: gate_weight is None; a gate_bias needs one")
        *rows, c = args.x.shape
        if args.mask is not None:
            checks.broadcasts(_NAME, "mask", args.mask, rows)
        h = pair_checks.rows_of(_NAME, args, "up_weight", "H", c)
        out = pair_checks.rows_of(_NAME, args, "down_weight", "C", h)
        shapes = parameter_shapes(c, h, c if args.residual or args.frugal else out)
        pair_checks.parameter_shapes(_NAME, args, shapes, f"C = {c} and H = {h}")
        return Result((*rows, out), result_dtype(args))

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """As in csrc/transition/transition.hpp."""
        options = native_options(views) | {
            "activation": [*ACTIVATIONS].index(views.activation),
            "residual": views.residual,
            "frugal": views.frugal,
        }
        return Problem((*views[: self.tensor_count], None, None), (out,), options)

    def formula(self, args: Call, arithmetic: Arithmetic) -> Tensor:
        z = arithmetic.normalise(args.x, args.norm_weight, args.norm_bias, args.eps)
        hidden = arithmetic.project(z, args.up_weight, args.up_bias)
        activate = ACTIVATIONS[args.activation]
        if args.gate_weight is None:
            hidden = activate(hidden)
        else:
            hidden = activate(arithmetic.project(z, args.gate_weight, args.gate_bias)) * hidden
        y = arithmetic.project(hidden, args.down_weight, args.down_bias)
        if args.mask is not None:
            y = y * args.mask.unsqueeze(-1).to(y.dtype)
        return (args.x + y if args.residual else y).to(result_dtype(args))


TRANSITION = _Transition()
TRANSITION.gradient = LayeredGradient(TRANSITION)
