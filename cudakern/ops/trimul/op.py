"""`trimul`: AlphaFold's triangle multiplicative update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cudakern.dispatch import checks, foreign
from cudakern.dispatch.autograd import reads_aux_outputs
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.precision import precision_for
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul import masks
from cudakern.ops.trimul.call import Call
from cudakern.ops.trimul.operators import DROPOUT, TRAINING, UPDATE


def trimul(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: object = None,
    *,
    gate: str = "output",
    residual: bool = False,
    inplace: bool = False,
) -> Tensor:
    """The triangle multiplicative update of `x` [..., N, N, C], with a hidden width of H.

        z    = LayerNorm_in(x)
        a, b = split(mask * sigmoid(g_in(z)) * p_in(z))         # p_in, g_in: [2H, C]
        t    = sum_k a[i,k] * b[j,k], or for "incoming" sum_k a[k,i] * b[k,j]
        y    = sigmoid(g_out(z)) * p_out(LayerNorm_out(t))      # gate="output"; g_out: [C, C]
        y    = p_out(sigmoid(g_out(z)) * LayerNorm_out(t))      # gate="hidden"; g_out: [H, C]

    `mask` must broadcast to [..., N, N], or do so once the batch dimensions of both are flattened.
    The result has the shape of `x`.

    `precision` is for an fp32 `x`: "ieee", "tf32", "bfloat16", or None to follow PyTorch's TF32
    flag. "bfloat16" is for an fp16 `x` too. `residual` gives `x + y`. `inplace` writes the result
    over `x`, in the least memory, and has no gradient.

    `x` may be a DTensor that is sharded by rows, on dimension -3. Then so is the result.
    """
    if not isinstance(x, Tensor) and foreign.is_array(x):
        return foreign.call(trimul, locals(), "x" if inplace else None)
    weights = (
        *(norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias),
        *(norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias),
        *(None, None, None, None),
    )
    return update(x, mask, weights, direction, eps, precision, gate, residual, inplace)


def update(
    x: Tensor,
    mask: Tensor | None,
    weights: Sequence[Tensor | None],
    direction: str,
    eps: float,
    precision: object = None,
    gate: str = "output",
    residual: bool = False,
    inplace: bool = False,
    dropout_mask: Tensor | None = None,
) -> Tensor:
    """`trimul` for layers, with `weights` in `Call`'s order, so a and b may each have their own."""
    kinds = type(direction), type(eps), type(gate), type(residual), type(inplace)
    if kinds != (str, float, str, bool, bool):  # the op checks their values
        trimul_checks.options(direction, eps, gate, residual=residual, inplace=inplace)
    options = direction, float(eps), precision_for("trimul", precision, x), gate, residual, inplace
    tensors = x, masks.reshaped_for(mask, x), *weights
    if dropout_mask is not None:
        dropout_mask = dropout.prepared("trimul", dropout_mask, x, residual, inplace)
    result: Tensor
    if type(x) is not Tensor and checks.is_dtensor(x):
        from cudakern.ops.trimul.sharded import function  # noqa: PLC0415  # slow to import

        result = function.update(Call(*UPDATE.autocast((*tensors, *options))), dropout_mask)
    elif inplace:
        result = UPDATE.call_in_place(*tensors, *options)
    elif dropout_mask is not None:
        result = DROPOUT.call(*tensors, dropout_mask, *options)[0]
    elif torch.is_grad_enabled() and reads_aux_outputs(*tensors):
        result = TRAINING.call(*tensors, *options)[0]
    else:
        result = UPDATE.call(*tensors, *options)
    return result
