"""`grouped_mm`'s cases: the forward pass or one gradient. The peer is `torch._grouped_mm`."""

import itertools
import random

import torch
from torch import Tensor

from cudakern import compat
from cudakern.bench import slices
from cudakern.bench.case import Case, Inputs, Part, Stage
from cudakern.bench.gemm.operands import HALVES, matrix
from cudakern.bench.words import Words
from cudakern.ops.gemm.grouped_mm import grouped_mm, grouped_weight_grad

GRAMMAR = f"grouped:TxNxK[,gGROUPS][,nt|nn][,{'|'.join(HALVES)}][,even][,dgrad|wgrad]"

_SPREAD = 16
"""The most by which two groups' shares of the rows differ."""


def case(text: str) -> Case:
    """The case for text such as "grouped:16384x2048x1408,g64,wgrad".

    T rows are shared among experts that take K features to N. The defaults are 8 uneven groups,
    bf16, and nt: weights stored as [G, N, K]. "dgrad" is the rows' gradient, and "wgrad" the
    weights'.
    """
    words = Words(text, GRAMMAR)
    (t, n, k), (count,) = words.sizes("sizes", {3}), words.option("groups", [8])
    letter, dtype = (words.one_of(["nt", "nn"]) or "nt")[1], HALVES[words.one_of(HALVES) or "bf16"]
    is_even, gradient = words.flag("even"), words.one_of(["dgrad", "wgrad"])
    words.finish()
    if count > 1 << 16 or t >= 1 << 31:
        raise words.error("it may have up to 65536 groups, and under 2^31 rows")
    ends = group_ends(t, count, is_even)
    groups = [slice(*each) for each in itertools.pairwise([0, *ends])]

    def make_inputs(device: str) -> Inputs:
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        if gradient == "wgrad":  # it has the weights' layout
            widths = (n, k) if letter == "t" else (k, n)
            return *(matrix((t, each), "n", dtype, device) for each in widths), offsets
        b = matrix((count, k, n), letter, dtype, device)
        b = b.mT if gradient else b
        return matrix((t, b.shape[1]), "n", dtype, device), b, offsets

    def exact(a: Tensor, b: Tensor, _: Tensor) -> Part:
        columns = slices.channels(b.shape[-1], b.device)
        b = slices.widened(b, -1, columns)
        if gradient == "wgrad":
            return (..., columns), torch.stack([a[rows].double().T @ b[rows] for rows in groups])
        products = [a[rows].double() @ each for rows, each in zip(groups, b, strict=True)]
        return (..., columns), torch.cat(products)

    def peer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
        if compat.grouped_mm is None:
            raise RuntimeError(f"the peer is torch._grouped_mm, which {torch.__version__} lacks")
        return compat.grouped_mm(a.T if gradient == "wgrad" else a, b, offsets)

    ours = grouped_weight_grad if gradient == "wgrad" else grouped_mm
    weights = count if gradient == "wgrad" else sum(each.stop > each.start for each in groups)
    moved = (t * (n + k) + weights * n * k) * dtype.itemsize
    return Case(words.label, ours, peer, make_inputs, (Stage(2 * t * n * k, moved),), exact=exact)


def group_ends(rows: int, count: int, is_even: bool = False) -> list[int]:
    """The same on every run, and not aligned to any tile."""
    draw = random.Random(0)
    shares = [1 if is_even else _SPREAD ** draw.random() for _ in range(count)]
    totals = list(itertools.accumulate(shares))
    return [round(rows * total / totals[-1]) for total in totals]
