"""Launches every matmul variant on every form: a program to run under compute-sanitizer.

    python -m tests.gpu.launch_matmul [PART PARTS]

With PART, it runs every PARTS-th call from that one on.
"""

import collections
import sys

import torch

from tests.fixtures.variants import runs_here
from tests.gemm.calls import Gated, Grouped, Linear, Pair, Plain, Scaled
from tests.gemm.variants import FP8, TYPED_VARIANTS

_GROUPS = (0, 1, 140, 140, 147, 290)

# Each with the arguments of a tensor-core variant.
CALLS = [
    (Plain((200, 72, 77), "tn", batch=(2,), out=None), "cluster_m=2 raster=1 swizzle=2"),
    (Plain((72, 40, 1024), "tt", batch=(2,), wide=True, out=None), "split=4 swap=1"),
    (Plain((67, 44, 64), "nn", wide=True, out=None), "cluster_n=4"),
    (Plain((67, 45, 61), "tn", aligned=False, wide=True, out=None), "split=1"),
    (Plain((200, 136, 300), "tn", out=None), "cluster_m=2 transpose=1"),
    (Plain((200, 136, 400), out=None), "cluster_m=2 split_terms=1"),
    (Linear((301, 264, 136), residual="aligned"), "narrow=1 swap=1"),
    (Plain((8, 16, 16), batch=(420,), out=None), "split=1"),  # over three tiles an SM
    (Linear((256, 256, 256), activation="gelu", residual="aligned", kept=True), "split=1"),
    (Linear((137, 264, 208), residual="aligned"), "cluster_m=2 cluster_n=2"),
    (Linear((137, 264, 200), "nn", activation="silu", residual="transposed", kept=True), "swap=1"),
    (Linear((5, 1001, 1032), residual="row"), "swap=1 cluster_m=4"),
    (Linear((35, 41, 1027), "nn", activation="gelu", residual="column", kept=True), "split=3"),
    (Linear((67, 131, 77), aligned=False, activation="silu", residual="unaligned"), "cluster_n=2"),
    (Linear((137, 72, 1032), activation="relu"), "cluster_k=3"),
    (Linear((137, 264, 1032), residual="aligned"), "cluster_k=2 cluster_n=2 split=2"),
    (Gated((137, 136, 208), kept=True), "cluster_m=2"),
    (Gated((37, 136, 1032)), "cluster_k=2"),
    (Gated((67, 45, 77), "tn", aligned=False, kept=True), "cluster_n=2"),
    (Pair((137, 72, 80), unbiased="gate", up="transposed"), "cluster_m=1"),
    (Pair((67, 45, 77), aligned=False, weights=(1, 2, 3, 4)), "cluster_m=1"),
    (Linear((40, 72, 80), weights=(1, 2)), "split=1"),
    (Scaled((256, 256, 256), bias=torch.bfloat16), "split=1"),
    (Scaled((137, 264, 208), b_dtype=FP8[1], bias=torch.float32), "cluster_m=2 cluster_n=2"),
    (Scaled((5, 1001, 1040), b_dtype=FP8[0], bias=torch.float16), "swap=1 cluster_m=4"),
    (Scaled((35, 41, 1027), "nn", scales="m", out_dtype=torch.float32), "split=3"),
    (Scaled((67, 131, 77), "tt", aligned=False, scales="n", out_dtype=torch.half), "cluster_n=2"),
    (Grouped((290, 136, 72), offsets=_GROUPS), "cluster_m=1"),
    (Grouped((430, 264, 136), "nn", offsets=_GROUPS), "cluster_m=2 swizzle=2"),
    (Grouped((301, 45, 77), "tn", aligned=False, offsets=_GROUPS), "cluster_n=2"),
    (Grouped((150, 72, 72), offsets=(-5, 9, 3, -(1 << 31), (1 << 31) - 1, 4, 900)), "cluster_m=2"),
]


def on_gpu(tensor):
    """A dense copy that ends where its allocation does. An unaligned tensor stays unaligned."""
    strides, offset = torch.empty_like(tensor).stride(), int(tensor.data_ptr() % 16 > 0)
    buffer = torch.empty(offset + tensor.numel(), dtype=tensor.dtype)
    buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
    return buffer.cuda().as_strided(tensor.shape, strides, offset)


def main(part=0, parts=1):
    torch.manual_seed(0)
    choices = collections.defaultdict(list)
    runnable = [each for each in TYPED_VARIANTS if runs_here(each.variant)]
    for call, arguments in CALLS[part::parts]:
        for tested in runnable:
            if type(call) in tested.forms:
                choices[tested.fit(call)] += tested.choices(call, [arguments])
    faults = [line for call, each in choices.items() for line in call.faults(each, "cpu", on_gpu)]
    if faults:
        sys.exit("\n".join(faults))
    counts = collections.Counter(name.split()[0] for each in choices.values() for name in each)
    for name, count in sorted(counts.items()):
        print(f"{name}: {count} calls right")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
