"""`pair_bias`: an attention's bias, from a pair tensor."""

from typing import NamedTuple

from torch import Tensor

from cudakern.dispatch import checks, foreign
from cudakern.dispatch.layout import Result
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.pairwise import checks as pair_checks
from cudakern.ops.pairwise.layered import Layered, LayeredGradient
from cudakern.ops.pairwise.operator import Arithmetic, tuned_family
from cudakern.ops.pairwise.precision import native_options, precision_for, update_dtype

_NAME = "pair_bias"


def pair_bias(
    z: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: object = None,
) -> Tensor:
    """LayerNorm(z) @ weight.T + bias, from `z` [..., I, J, C] to a contiguous [..., heads, I, J].

    `weight` is [heads, C]. `precision` is as in `trimul`.
    """
    if not isinstance(z, Tensor) and foreign.is_array(z):
        return foreign.call(pair_bias, locals())
    if type(eps) is not float:
        pair_checks.options(_NAME, eps)
    precision = precision_for(_NAME, precision, z)
    is_sharded = type(z) is not Tensor and checks.is_dtensor(z)
    call = PAIR_BIAS.call_sharded if is_sharded else PAIR_BIAS.call
    result: Tensor = call(z, norm_weight, norm_bias, weight, bias, float(eps), precision)
    return result


class Call(NamedTuple):
    z: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight: Tensor
    bias: Tensor | None
    eps: float
    precision: str | None


class _PairBias(Layered[Call]):
    name = _NAME
    schema = (
        "(Tensor z, Tensor? norm_weight, Tensor? norm_bias, Tensor weight, Tensor? bias, "
        "float eps, str? precision) -> Tensor"
    )
    Arguments = Call
    family = tuned_family("projection", _NAME, "pairs")
    native_op, first_layers = 0, ("",)

    def output(self, args: Call) -> Result:
        pair_checks.options(_NAME, args.eps)
        pair_checks.precision(_NAME, args.precision)
        pair_checks.tensors(_NAME, args, self.tensor_count, ("weight",))
        pair_checks.input_shape(_NAME, "z", args.z, "[..., I, J, C]", args.z.dim() >= 3)
        *batch, rows, columns, c = args.z.shape
        heads = pair_checks.rows_of(_NAME, args, "weight", "heads", c)
        shapes = pair_checks.with_biases(norm=(c,)) | {"bias": (heads,)}
        pair_checks.parameter_shapes(_NAME, args, shapes, f"C = {c} and {heads} heads")
        return Result((*batch, heads, rows, columns), update_dtype(args))

    def channels_last(self, result: View) -> View:
        shape, strides = ((*x[:-3], *x[-2:], x[-3]) for x in (result.shape, result.strides))
        return result._replace(shape=shape, strides=strides)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """As in csrc/projection/projection.hpp."""
        written = [self.channels_last(out)]
        return Problem(views[: self.tensor_count], written, native_options(views))

    def formula(self, args: Call, arithmetic: Arithmetic) -> Tensor:
        normal = arithmetic.normalise(args.z, args.norm_weight, args.norm_bias, args.eps)
        bias = arithmetic.project(normal, args.weight, args.bias)
        return bias.movedim(-1, -3).to(update_dtype(args)).contiguous()


PAIR_BIAS = _PairBias()
PAIR_BIAS.gradient = LayeredGradient(PAIR_BIAS)
