"""The cases of `quantize_rows`, and of the W8A8 layer that feeds its result to `scaled_mm`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cudakern.bench import bandwidth, slices
from cudakern.bench.case import Case, Inputs, Samples, Stage
from cudakern.bench.gemm import scaled
from cudakern.bench.gemm.operands import BYTE_RATE, BYTES, matrix
from cudakern.bench.words import Words
from cudakern.nn.w8a8 import W8A8Linear
from cudakern.ops.gemm.quantize import quantize_rows
from cudakern.ops.gemm.reference import LARGEST
from cudakern.ops.gemm.scaled_mm import scaled_mm

GRAMMAR = f"quantize:MxK[,{'|'.join(BYTES)}]"
LAYER_GRAMMAR = "w8a8:MxNxK[,int8|e4m3][,bias]"


def case(text: str) -> Case:
    """For text such as "quantize:4096x14336,e4m3": bf16 to that dtype, by default int8.

    The peer is the same formula in eager PyTorch, and the error is that of the rows restored.
    """
    words = Words(text, GRAMMAR)
    (m, k), dtype = words.sizes("sizes", {2}), BYTES[words.one_of(BYTES) or "int8"]
    words.finish()

    def sample(x: Tensor) -> Samples:
        rows, found = slices.rows(x), (quantize_rows(x, dtype), _eager_quantize(x, dtype))
        ours, peers = (values.float()[rows] * scales[rows] for values, scales in found)
        return Samples(ours, peers, slices.widened(x, 0, rows))

    return Case(
        words.label,
        lambda x: quantize_rows(x, dtype)[0],
        lambda x: _eager_quantize(x, dtype)[0],
        lambda device: (matrix((m, k), "n", torch.bfloat16, device),),
        (_quantising(m, k),),
        bind=lambda x: partial(quantize_rows, x, dtype),
        sample=sample,
        measure=bandwidth.share_row,
    )


def layer_case(text: str) -> Case:
    """For text such as "w8a8:32x4096x4096,e4m3". The peer is `F.linear` in bf16.

    The accuracy rule is against the same quantisation in eager PyTorch.
    """
    words = Words(text, LAYER_GRAMMAR)
    m, n, k = words.sizes("sizes", {3})
    dtype, has_bias = BYTES[words.one_of(["int8", "e4m3"]) or "int8"], words.flag("bias")
    words.finish()

    def make_inputs(device: str) -> Inputs:
        original = nn.Linear(k, n, has_bias, device, torch.bfloat16).requires_grad_(False)
        x = matrix((m, k), "n", torch.bfloat16, device)
        return x, original.weight, original.bias, W8A8Linear.from_linear(original, dtype)

    def operands(quantize: Callable[..., Any], x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        (a, scale_a), (b, scale_b) = quantize(x, dtype), quantize(weight, dtype)
        return a, b.T, scale_a, scale_b.T

    def bind(x: Tensor, weight: Tensor, bias: Tensor | None, _: nn.Module) -> partial[Tensor]:
        a, b, scale_a, scale_b = operands(quantize_rows, x, weight)
        return partial(scaled_mm, a, b, scale_a, scale_b, bias)

    def sample(x: Tensor, weight: Tensor, bias: Tensor | None, layer: nn.Module) -> Samples:
        rows = slices.rows(x)
        a, b, scale_a, scale_b = operands(_eager_quantize, x[rows], weight)
        quantised = scaled.scaled_sums(a.float() @ b.float(), scale_a, scale_b, bias).to(x.dtype)
        exact = F.linear(*map(slices.widened, (x[rows], weight, bias)))
        return Samples(layer(x)[rows], quantised, exact, F.linear(x, weight, bias)[rows])

    return Case(
        words.label,
        lambda x, weight, bias, layer: layer(x),
        lambda x, weight, bias, _: F.linear(x, weight, bias),
        make_inputs,
        (_quantising(m, k), scaled.stage(m, n, k)),
        rate=BYTE_RATE,
        bind=bind,
        sample=sample,
    )


def _quantising(m: int, k: int) -> Stage:
    return Stage(0, m * (3 * k + 4))


def _eager_quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).float() / LARGEST[dtype]
    values = x / scales
    return (values if dtype.is_floating_point else values.round()).to(dtype), scales
