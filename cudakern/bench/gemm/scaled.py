"""`scaled_mm`'s cases. The peer is `torch._scaled_mm`, or for int8 `torch._int_mm` and scaling."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern import compat
from cudakern.bench import slices
from cudakern.bench.case import Case, Inputs, Part, Stage
from cudakern.bench.gemm.operands import BYTE_RATE, BYTES, matrix
from cudakern.bench.words import Words
from cudakern.ops.gemm.scaled_mm import scaled_mm

GRAMMAR = f"scaled:MxNxK[,{'|'.join(BYTES)}][,tensorwise][,bias][,fast]"

_MIN_INT8_ROWS = 17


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

    def make_inputs(device: str) -> Inputs:
        a = matrix((m, k), "n", dtype, device)
        b = matrix((k, n), "t", dtype if dtype == torch.int8 else BYTES["e4m3"], device)
        unit = k**-0.25 / (73 if dtype == torch.int8 else 1)  # so that the results are near 1
        shapes = [(), ()] if is_tensorwise else [(m, 1), (1, n)]
        scales = (torch.rand(shape, device=device).add_(0.5).mul_(unit) for shape in shapes)
        return a, b, *scales, matrix((n,), "n", torch.bfloat16, device) if has_bias else None

    def peer(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> Tensor:
        """PyTorch has one kernel for it only with fp8 on a GPU."""
        if a.is_cuda and a.is_floating_point():
            return compat.scaled_mm(
                a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16, use_fast_accum=fast
            )
        sums = a.float() @ b.float() if a.is_floating_point() else int_mm(a, b)
        return scaled_sums(sums, scale_a, scale_b, bias).bfloat16()

    def exact(a: Tensor, b: Tensor, scale_a: Tensor, *rest: Any) -> Part:
        rows = slices.rows(a)
        sums = a.float()[rows].double() @ b.double()
        return rows, scaled_sums(sums, scale_a.expand(m, 1)[rows], *rest)

    ours, stages = partial(scaled_mm, fast_accumulation=fast), (stage(m, n, k),)
    return Case(words.label, ours, peer, make_inputs, stages, rate=BYTE_RATE, exact=exact)


def stage(m: int, n: int, k: int) -> Stage:
    return Stage(2 * m * n * k, (m + n) * k + 2 * m * n)


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """`torch._int_mm` refuses few rows, so its users pad them."""
    if len(a) >= _MIN_INT8_ROWS:
        return compat.int_mm(a, b)
    return compat.int_mm(F.pad(a, (0, 0, 0, 32 - len(a))), b)[: len(a)]


def scaled_sums(sums: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> Tensor:
    y = sums * scale_a * scale_b
    return y if bias is None else y + bias
