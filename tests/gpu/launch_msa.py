"""Launches the MSA module's ops: a program to run under compute-sanitizer."""

import torch

import cudakern as ck
from tests.fixtures.calls import assert_accurate, tensors_of
from tests.gpu.initcheck import plainly_stored_products
from tests.msa.oracle import OPS, eager, exact, random_call, run

CALLS = [
    ("autocast-bf16", {"depth": 16, "n": 24, "batch": ()}, 1),
    ("fp16", {"h": 3, "c": 50}, 3),
    ("ieee", {"h": 8, "batch": (1,)}, 2),
    ("fp64", {"h": 5, "batch": ()}, 4),
]


def main():
    torch.manual_seed(0)
    for variant in ck.variants("msa"):
        for op in OPS:
            for setting, sizes, bands in CALLS:
                call = random_call(op, "cpu", setting, **sizes)
                on_gpu = call | {name: each.cuda() for name, each in tensors_of(call).items()}
                forced = ck.force(f"{variant.name} bands={bands}")
                with ck.tuning("off"), plainly_stored_products(), forced:
                    result = run(on_gpu).cpu()
                assert_accurate(result, eager(call), exact(call), f"{op} {setting}")
        print(f"{variant.name}: all calls right", flush=True)


if __name__ == "__main__":
    main()
