"""`pair_weighted_averaging`: the update of an MSA from the pair tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.compat import zero_padded
from cudakern.dispatch import checks, foreign
from cudakern.dispatch.layout import Result
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.ops.msa.banded import ALIGNMENT, Banded, Work, planes, stacked
from cudakern.ops.pairwise import checks as pair_checks
from cudakern.ops.pairwise.operator import Arithmetic
from cudakern.ops.pairwise.precision import NARROW, native_options, precision_for, update_dtype

_NAME = "pair_weighted_averaging"
_MASKED_LOGIT, _MOST_INF = -1e9, torch.finfo(torch.float32).max


def pair_weighted_averaging(
    m: Tensor,
    z: Tensor,
    mask: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    pair_norm_weight: Tensor | None = None,
    pair_norm_bias: Tensor | None = None,
    bias_weight: Tensor,
    value_weight: Tensor,
    value_bias: Tensor | None = None,
    gate_weight: Tensor,
    gate_bias: Tensor | None = None,
    out_weight: Tensor,
    out_bias: Tensor | None = None,
    eps: float = 1e-5,
    inf: float | None = None,
    precision: object = None,
) -> Tensor:
    """Averages each sequence of `m` [..., S, N, C], with weights from `z` [..., N, N, Cz].

        w      = softmax_j(pair_bias(z), where mask[i,j])       # bias_weight: [heads, Cz]
        n      = LayerNorm(m)                                   # value_weight: [heads * D, C]
        y[s,i] = out(sigmoid(gate(n[s,i])) * sum_j w[i,j] * value(n[s,j]))

    A masked logit is -1e9, so a row with every key masked gives the mean of the values. With `inf`
    it is lowered by that much instead, as in the models. `precision` is as in `trimul`.
    """
    if not isinstance(m, Tensor) and foreign.is_array(m):
        return foreign.call(pair_weighted_averaging, locals())
    _check_options(eps, inf)
    result: Tensor = PAIR_WEIGHTED_AVERAGING.call(
        *(m, z, mask, norm_weight, norm_bias, pair_norm_weight, pair_norm_bias, bias_weight),
        *(value_weight, value_bias, gate_weight, gate_bias, out_weight, out_bias),
        *(float(eps), None if inf is None else float(inf), precision_for(_NAME, precision, m)),
    )
    return result


def _check_options(eps: float, inf: float | None) -> None:
    pair_checks.options(_NAME, eps)
    if inf is not None:
        pair_checks.epsilon(_NAME, "inf", inf)
        if not 1 <= inf <= _MOST_INF:
            raise ValueError(f"{_NAME}: inf is {inf!r}; it must be from 1 to {_MOST_INF:.1e}")


class Call(NamedTuple):
    m: Tensor
    z: Tensor
    mask: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    pair_norm_weight: Tensor | None
    pair_norm_bias: Tensor | None
    bias_weight: Tensor
    value_weight: Tensor
    value_bias: Tensor | None
    gate_weight: Tensor
    gate_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    eps: float
    inf: float | None
    precision: str | None


class _PairWeightedAveraging(Banded[Call]):
    name = _NAME
    schema = (
        "(Tensor m, Tensor z, Tensor? mask, Tensor? norm_weight, Tensor? norm_bias, "
        "Tensor? pair_norm_weight, Tensor? pair_norm_bias, Tensor bias_weight, "
        "Tensor value_weight, Tensor? value_bias, Tensor gate_weight, Tensor? gate_bias, "
        "Tensor out_weight, Tensor? out_bias, float eps, float? inf, str? precision) -> Tensor"
    )
    Arguments = Call

    def output(self, args: Call) -> Result:
        required = "z", "bias_weight", "value_weight", "gate_weight", "out_weight"
        _check_options(args.eps, args.inf)
        pair_checks.precision(_NAME, args.precision)
        pair_checks.tensors(_NAME, args, self.tensor_count, required)
        m, z = args.m, args.z
        pair_checks.input_shape(_NAME, "m", m, "[..., S, N, C]", m.dim() >= 3)
        *batch, depth, n, c = m.shape
        form = "[..., N, N, C] for an m of [..., S, N, C]"
        pair_checks.input_shape(_NAME, "z", z, form, tuple(z.shape[:-1]) == (*batch, n, n))
        is_cast = args.precision in NARROW and torch.float64 not in (m.dtype, z.dtype)
        if z.dtype != m.dtype and not is_cast:
            raise TypeError(
                f"{_NAME}: z is {z.dtype}; outside autocast it must be {m.dtype}, as m is"
            )
        if args.mask is not None:
            checks.broadcasts(_NAME, "mask", args.mask, z.shape[:-1])
        heads = pair_checks.rows_of(_NAME, args, "bias_weight", "heads", z.shape[-1])
        h = pair_checks.rows_of(_NAME, args, "value_weight", "heads * D", c)
        if h % heads:
            raise ValueError(
                f"{_NAME}: value_weight has {h} rows; that must be a multiple of bias_weight's "
                f"{heads}"
            )
        out = pair_checks.rows_of(_NAME, args, "out_weight", "C", h)
        norms = {"norm": (c,), "pair_norm": (z.shape[-1],)}
        shapes = pair_checks.with_biases(**norms, value=(h, c), gate=(h, c), out=(out, h))
        pair_checks.parameter_shapes(_NAME, args, shapes, f"C = {c} and heads * D = {h}")
        return Result((*batch, depth, n, out), update_dtype(args))

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        """As in csrc/msa/averaging.cpp."""
        options = native_options(views) | {"averages": True, "inf": views.inf or 0}
        return Problem(views[: self.tensor_count], (out,), options)

    def prepare(self, args: Call, arithmetic: Arithmetic) -> Work:
        (*batch, _, n, _), norm = args.m.shape, (args.pair_norm_weight, args.pair_norm_bias)
        logits = planes(args, arithmetic, args.z, norm, (args.bias_weight, None))
        logits = logits.to(arithmetic.wide)
        if args.mask is not None:
            is_masked = (args.mask == 0).expand(args.z.shape[:-1]).unsqueeze(-3)
            logits = torch.where(
                is_masked, logits - args.inf if args.inf else _MASKED_LOGIT, logits
            )
        w = zero_padded(logits.softmax(-1).to(arithmetic.dtype), -n % ALIGNMENT, -n % ALIGNMENT)
        first = stacked((args.value_weight, args.value_bias), (args.gate_weight, args.gate_bias))
        shared = w, args.norm_weight, args.norm_bias, *first, args.out_weight, args.out_bias
        return Work((args.m,), shared, math.prod((*batch, len(first[0]), n, w.dtype.itemsize)))

    def band(self, args: Call, arithmetic: Arithmetic, *tensors: Any) -> Tensor:
        """Each channel is an [S, N] plane, so a head's average is one product."""
        m, w, *layers = tensors
        (*batch, depth, n, c), (heads, padded) = m.shape, w.shape[-3:-1]
        if isinstance(n, torch.SymInt) or padded > n:  # PyTorch 2.7 cannot equate the two symbols
            # Unlike zeros, a residue has a finite norm at any eps.
            m = torch.cat([m, m[..., :1, :].expand(*batch, depth, padded - n, c)], -2)
        values, gates = planes(args, arithmetic, m, layers[:2], layers[2:4]).chunk(2, -3)
        lines = values.shape[-3] // heads * depth
        o = arithmetic.multiply(values.reshape(*batch, heads, lines, padded), w.mT)
        y = arithmetic.project((gates.sigmoid() * o.view(gates.shape)).flatten(-2).mT, *layers[4:])
        return y.view(*batch, depth, padded, y.shape[-1])[..., :n, :]


PAIR_WEIGHTED_AVERAGING = _PairWeightedAveraging()
