"""`scaled_mm`'s cases. The peer is `torch._scaled_mm`, or for int8 `torch._int_mm` and scaling."""

from functools import partial
from typing import Any

import torch

from cudakern.bench import slices
from cudakern.bench.case import Case, Inputs, Samples, Stage
from cudakern.bench.gemm import eager
from cudakern.bench.gemm.operands import BYTE_RATE, BYTES, matrix
from cudakern.bench.words import Words
from cudakern.ops.gemm.scaled_mm import scaled_mm

GRAMMAR = f"scaled:MxNxK[,{'|'.join(BYTES)}][,tensorwise][,bias][,fast]"


def case(text: str) -> Case:
    """The case for text such as "scaled:4096x14336x4096,bias,fast". The result is bf16.

    The defaults are e4m3, and a scale for each row and column. With e5m2, B stays e4m3, since
    PyTorch does not multiply two of the former.
    """
    words = Words(text, GRAMMAR)
    m, n, k = words.sizes("sizes", {3})
    dtype = BYTES[words.one_of(BYTES) or "e4m3"]
    is_tensorwise, has_bias, fast = map(words.flag, ("tensorwise", "bias", "fast"))
    words.finish()
    if fast and dtype == torch.int8:
        raise words.error("only fp8 has a fast accumulation")
    ours, peer = partial(scaled_mm, fast_accumulation=fast), partial(eager.scaled_mm, fast=fast)

    def make_inputs(device: str) -> Inputs:
        a = matrix((m, k), "n", dtype, device)
        b = matrix((k, n), "t", dtype if dtype == torch.int8 else BYTES["e4m3"], device)
        unit = k**-0.25 / (73 if dtype == torch.int8 else 1)  # so that the results are near 1
        shapes = [(), ()] if is_tensorwise else [(m, 1), (1, n)]
        scales = (torch.rand(shape, device=device).add_(0.5).mul_(unit) for shape in shapes)
        return a, b, *scales, matrix((n,), "n", torch.bfloat16, device) if has_bias else None

    def sample(*inputs: Any) -> Samples:
        (a, b, scale_a, scale_b, bias), rows = inputs, slices.rows(inputs[0])
        sums = a.float()[rows].double() @ b.double()
        exact = eager.scaled_sums(sums, scale_a.expand(m, 1)[rows], scale_b, bias)
        return Samples(ours(*inputs)[rows], peer(*inputs)[rows], exact)

    return Case(
        words.label,
        ours,
        peer,
        make_inputs,
        (Stage(2 * m * n * k, (m + n) * k + 2 * m * n),),
        rate=BYTE_RATE,
        sample=sample,
    )
