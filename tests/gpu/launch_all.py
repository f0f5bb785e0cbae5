"""Launches every variant down each of its paths: a program to run under compute-sanitizer.

Inputs are made and results are checked on the CPU, since the sanitizer makes PyTorch's kernels
very slow. Each tensor is an allocation of its own, with no padding, so an overrun shows.
"""

import json
import os

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

import cudakern as ck
from cudakern.bench.report import provenance

# M, N, K, layout, batch, the rest of the call, and the arguments of a tensor-core variant.
CALLS = [
    (256, 256, 256, "nt", (), "bias", ""),
    (137, 264, 200, "nt", (), "bias", "cluster_m=2 cluster_n=2"),
    (200, 72, 77, "tn", (2,), "", "cluster_m=2 raster=1 swizzle=2"),
    (137, 264, 200, "nn", (), "bias", "swap=1"),
    (5, 1001, 1032, "nt", (), "bias", "swap=1 cluster_m=4"),
    (35, 41, 1027, "nn", (), "bias", "split=3 cluster_n=2"),
    (72, 40, 1024, "tt", (2,), "wide", "split=4 swap=1"),
    (67, 44, 64, "nn", (), "wide", "cluster_n=4"),
    (67, 45, 61, "tn", (), "wide", ""),
    (8, 16, 8, "nt", (420,), "", ""),  # over three tiles an SM
]


def matrix(batch, rows, columns, letter, dtype):
    """Small integers, so that every sum is exact in any order."""
    shape = (*batch, columns, rows) if letter == "t" else (*batch, rows, columns)
    values = torch.randint(-2, 3, shape).to(dtype)
    return values.mT if letter == "t" else values


def launch(variant, dtype, call):
    m, n, k, layout, batch, rest, arguments = call
    a, b = matrix(batch, m, k, layout[0], dtype), matrix(batch, k, n, layout[1], dtype)
    bias = matrix((), 1, n, "n", dtype)[0] * (rest == "bias")
    out_dtype = torch.float32 if rest == "wide" and dtype.itemsize == 2 else dtype
    name = f"{variant.name} {arguments}".strip() if variant.architecture == "sm90" else variant.name
    with ck.force(name):
        if rest == "bias":
            result = ck.linear(a.cuda(), b.T.cuda(), bias.cuda())
        else:
            result = ck.matmul(a.cuda(), b.cuda(), out_dtype=out_dtype)
    assert torch.equal(result.cpu(), (a.float() @ b.float() + bias).to(out_dtype)), (name, call)


def main():
    torch.manual_seed(0)
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    print(json.dumps(provenance()))
    for variant in ck.variants("matmul"):
        if is_hopper or variant.architecture == "portable":
            for dtype in variant.dtypes:
                for call in CALLS:
                    launch(variant, dtype, call)
            print(f"{variant.name}: {len(CALLS) * len(variant.dtypes)} calls right", flush=True)


if __name__ == "__main__":
    main()
