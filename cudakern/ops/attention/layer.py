"""`triangle_self_attention`: the whole layer, from its norm to its residual."""

from typing import Any, NamedTuple

from torch import Tensor

from cudakern.dispatch import checks, foreign
from cudakern.dispatch.autograd import WithAuxOutputs, reads_aux_outputs
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.attention.core import ATTENTION
from cudakern.ops.pairwise import checks as pair_checks
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.layered import Layered, LayeredGradient
from cudakern.ops.pairwise.operator import Arithmetic
from cudakern.ops.pairwise.precision import (
    NARROW,
    native_options,
    precision_for,
    result_dtype,
    update_dtype,
)
from cudakern.selection.registry import Family, register_family

_NAME = "triangle_self_attention"
NODES = "starting", "ending"


def triangle_self_attention(
    x: Tensor,
    node: str = "starting",
    mask: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    bias_weight: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None = None,
    out_weight: Tensor,
    out_bias: Tensor | None = None,
    transpose_bias: bool = False,
    eps: float = 1e-5,
    precision: object = None,
    residual: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Gated self-attention along the rows of `x` [..., N, N, C], with H = heads * D channels.

        z          = LayerNorm(x)
        q, k, v, g = projections of z               # each weight is [H, C]
        b          = z @ bias_weight.T              # bias_weight is [heads, C]
        o[i,j]     = sum_k softmax_k(q[i,j] . k[i,k] / sqrt(D) + b[j,k]) * v[i,k]
        y          = out(sigmoid(g) * o)            # out_weight is [C, H]

    Where `mask` [..., N, N] is zero at [i,k], the logit is -1e9. The "ending" node is the same on
    the transposed `x` and mask. With `transpose_bias` the logit takes b[k,j].

    `precision`, `residual` and `inplace` are as in `trimul`.
    """
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(triangle_self_attention, locals(), "x" if inplace else None)
    kinds = type(node), type(transpose_bias), type(eps), type(residual), type(inplace)
    if kinds != (str, bool, float, bool, bool):  # the op checks their values
        pair_checks.choice(_NAME, "node", node, *NODES)
        flags = {"transpose_bias": transpose_bias, "residual": residual, "inplace": inplace}
        pair_checks.options(_NAME, eps, **flags)
    return SELF_ATTENTION.call_or_overwrite(
        *(x, mask, norm_weight, norm_bias, q_weight, k_weight, v_weight, bias_weight),
        *(gate_weight, gate_bias, out_weight, out_bias, None, node, transpose_bias, float(eps)),
        *(precision_for(_NAME, precision, x), residual, inplace),
    )


class Call(NamedTuple):
    x: Tensor
    mask: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    q_weight: Tensor
    k_weight: Tensor
    v_weight: Tensor
    bias_weight: Tensor
    gate_weight: Tensor
    gate_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    dropout_mask: Tensor | None
    node: str
    transpose_bias: bool
    eps: float
    precision: str | None
    residual: bool
    frugal: bool
    """Work by narrow bands, so that the result, in x's dtype, can overwrite `x`."""


def parameter_shapes(c: int, h: int, heads: int) -> pair_checks.Shapes:
    """By name, in the order of the op's arguments."""
    return {
        **pair_checks.with_biases(norm=(c,)),
        **dict.fromkeys(("q_weight", "k_weight", "v_weight"), (h, c)),
        "bias_weight": (heads, c),
        **pair_checks.with_biases(gate=(h, c), out=(c, h)),
    }


_REQUIRED = tuple(f"{each}_weight" for each in ("q", "k", "v", "bias", "gate", "out"))


class _SelfAttention(Layered[Call]):
    name = _NAME
    schema = (
        "(Tensor x, Tensor? mask, Tensor? norm_weight, Tensor? norm_bias, Tensor q_weight, "
        "Tensor k_weight, Tensor v_weight, Tensor bias_weight, Tensor gate_weight, "
        "Tensor? gate_bias, Tensor out_weight, Tensor? out_bias, Tensor? dropout_mask, str node, "
        "bool transpose_bias, float eps, str? precision, bool residual, bool frugal) "
        "-> Tensor"
    )
    Arguments = Call
    family = register_family(Family.untuned("self_attention", _NAME))  # its parts are tuned
    native_op, last_layer = 2, "out_"
    first_layers: tuple[str, ...] = ("q_", "k_", "v_", "gate_", "bias_")
    training: "_Training"

    def output(self, args: Call) -> Result:
        pair_checks.choice(_NAME, "node", args.node, *NODES)
        pair_checks.options(_NAME, args.eps)
        pair_checks.precision(_NAME, args.precision)
        pair_checks.tensors(_NAME, args, self.tensor_count, _REQUIRED)
        shape = tuple(args.x.shape)
        is_square = len(shape) >= 3 and shape[-3] == shape[-2]
        pair_checks.input_shape(_NAME, "x", args.x, "[..., N, N, C]", is_square)
        if args.mask is not None:
            checks.broadcasts(_NAME, "mask", args.mask, shape[:-1])
        dropout.check(_NAME, args)
        c = shape[-1]
        h = pair_checks.rows_of(_NAME, args, "q_weight", "H", c)
        heads = pair_checks.rows_of(_NAME, args, "bias_weight", "heads", c)
        if h % heads:
            raise ValueError(
                f"{_NAME}: q_weight has {h} rows; they must be a multiple of the {heads} heads "
                "that bias_weight has"
            )
        shapes = parameter_shapes(c, h, heads)
        pair_checks.parameter_shapes(_NAME, args, shapes, f"C = {c} and H = {h}")
        return Result(shape, result_dtype(args))

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """As in csrc/self_attention/layer.hpp."""
        options = native_options(views) | {
            "ending": views.node == "ending",
            "transpose_bias": views.transpose_bias,
            "residual": views.residual,
            "frugal": views.frugal,
            "activation": [*ACTIVATIONS].index("sigmoid"),
        }
        mask = views.mask and views.mask.expanded(out.shape[:-1])
        views = dropout.expanded(views)._replace(mask=mask)
        return Problem(views[: self.tensor_count], (*aux, out), options)

    def call_or_overwrite(self, *arguments: Any) -> Tensor:
        saves = not arguments[-1] and reads_aux_outputs(*arguments[: self.tensor_count])
        if saves and not checks.is_dtensor(arguments[0]):
            result: Tensor = self.training.call(*arguments)[0]
            return result
        return super().call_or_overwrite(*arguments)

    def formula(self, args: Call, arithmetic: Arithmetic) -> Tensor:
        return self._with_values(args, arithmetic)[0]

    def _bias(self, args: Call, z: Tensor, arithmetic: Arithmetic) -> Tensor:
        return arithmetic.project(z, args.bias_weight).movedim(-1, 1)

    def _with_values(self, args: Call, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
        """The result, and o as [B, N, N, H]."""
        shape = args.x.shape

        def along_rows(pairs: Tensor) -> Tensor:
            """[B, N, N, ...]. The same exchange takes the update back."""
            return pairs.transpose(1, 2) if args.node == "ending" else pairs

        def with_one_batch(pairs: Tensor) -> Tensor:
            return along_rows(pairs.unsqueeze(0).flatten(0, len(shape) - 3))

        z = arithmetic.normalise(with_one_batch(args.x), args.norm_weight, args.norm_bias, args.eps)
        bias = self._bias(args, z, arithmetic).unsqueeze(1)
        q, k, v = (
            arithmetic.project(z, weight).unflatten(-1, (bias.shape[2], -1)).transpose(2, 3)
            for weight in (args.q_weight, args.k_weight, args.v_weight)
        )
        mask = args.mask
        if mask is not None:
            mask = with_one_batch(mask.expand(shape[:-1]))[:, :, None, None]
        precision = None if args.precision in NARROW else args.precision
        core = q, k, v, bias.mT if args.transpose_bias else bias, mask, None, None, precision
        o = (
            ATTENTION.call(*core)
            if arithmetic.on_kernels
            else ATTENTION.reference(ATTENTION.named(core))
        )
        gate = arithmetic.project(z, args.gate_weight, args.gate_bias).sigmoid()
        o = o.transpose(2, 3).flatten(-2)
        y = along_rows(arithmetic.project(gate * o, args.out_weight, args.out_bias)).reshape(shape)
        y = y if args.dropout_mask is None else y * args.dropout_mask
        return (args.x + y if args.residual else y).to(result_dtype(args)), along_rows(o)


class _Training(_SelfAttention):
    """Also gives o, so that the backward pass need not attend again."""

    name = f"{_NAME}_training"
    schema = _SelfAttention.schema.replace("-> Tensor", "-> (Tensor, Tensor)")
    frees_aux_outputs = True

    def aux_outputs(self, args: Call) -> list[Result]:
        return [Result((*args.x.shape[:-1], args.q_weight.shape[0]), update_dtype(args))]

    def reference(self, args: Call) -> Any:
        y, o = self._with_values(args, Arithmetic.of_reference(args.x))
        return y, o.reshape(self.aux_outputs(args)[0].shape)

    def backward(self, grad: Tensor, needed: PerArgument, saved: WithAuxOutputs) -> Gradients:
        return self.gradients(grad, needed, saved.saved, saved.aux.pop())


class _Rows(_SelfAttention):
    """The starting node on some rows, [B, R, N, C], for a tensor that is sharded.

    The bias comes from all the rows, so it is given as [B, heads, N, N], in `bias_weight`'s place.
    """

    name = f"{_NAME}_rows"
    first_layers, given_bias = _SelfAttention.first_layers[:-1], "bias_weight"

    def output(self, args: Call) -> Result:
        x, bias = args.x, args.bias_weight
        if x.dim() != 4 or bias.dim() != 4 or args.node != "starting" or args.frugal:
            raise ValueError(f"{self.name}: it takes the starting node, and four dimensions")
        items, _, n, c = x.shape
        like = Result((items, bias.shape[1], n, n), bias.dtype)
        checks.tensor_like(self.name, "the bias", bias, like, "x", x)
        shapes = parameter_shapes(c, args.q_weight.shape[0], 0)
        pair_checks.tensors(self.name, args, self.tensor_count, _REQUIRED)
        dropout.check(self.name, args)
        pair_checks.parameter_shapes(
            self.name, args, shapes | {"bias_weight": like.shape}, "this x"
        )
        return Result(tuple(x.shape), result_dtype(args))

    def _bias(self, args: Call, z: Tensor, arithmetic: Arithmetic) -> Tensor:
        return args.bias_weight


class _RowsTraining(_Training, _Rows):
    name = f"{_Rows.name}_training"


SELF_ATTENTION, ROWS = _SelfAttention(), _Rows()
SELF_ATTENTION.training, ROWS.training = _Training(), _RowsTraining()
SELF_ATTENTION.gradient = SELF_ATTENTION.training.gradient = LayeredGradient(SELF_ATTENTION)
ROWS.gradient = ROWS.training.gradient = LayeredGradient(ROWS)
