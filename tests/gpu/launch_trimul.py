"""Launches trimul's variants down each of their paths: a program to run under compute-sanitizer.

    python -m tests.gpu.launch_trimul [PART PARTS]

With PART, it runs every PARTS-th variant from that one on.
"""

import functools
import sys

import torch

import cudakern as ck
from tests.fixtures.calls import assert_accurate, tensors_of
from tests.fixtures.variants import runs_here
from tests.gpu.initcheck import plainly_stored_products
from tests.trimul.oracle import eager, exact, random_call, run
from tests.trimul.variants import VARIANTS, choice_of, settings_of, widths_of

# N, the batch, which widths, the rest of the call, and the arguments of a tensor-core variant.
CALLS = [
    (16, (), "full", {"residual": True}, "transpose=0 cached=2"),
    (11, (2,), "ragged", {"direction": "incoming", "gate": "hidden"}, "transpose=1"),
    (5, (3,), "ragged", {"mask": None, "p_in_bias": None, "norm_out_weight": None}, ""),
    # Rows of a and b so faint that fp16 makes them again.
    (9, (2,), "ragged", {"mask": 0.125 ** (torch.arange(9.0)[:, None] % 5)}, ""),
    # Two blocks in place, the first with more tiles of pixels than an H100 has SMs.
    (131, (), "narrow", {"inplace": True, "residual": True}, ""),
]


@functools.cache
def problem(index, setting, widths):
    """A call on the CPU, with PyTorch's result and the exact one."""
    n, batch, _, keywords, _ = CALLS[index]
    call = random_call("cpu", setting, n, *widths, batch, **keywords)
    return call, eager(call), exact(call)


def launch(variant, index):
    *_, kind, _, arguments = CALLS[index]
    settings = settings_of(variant)
    widths = dict(zip(("full", "ragged"), widths_of(variant), strict=True)).get(kind, (16, 8))
    call, pytorchs, truth = problem(index, settings[index % len(settings)], widths)
    call = call | {name: each.cuda() for name, each in tensors_of(call).items()}
    name = choice_of(variant, arguments)
    with ck.tuning("off"), plainly_stored_products(), ck.force(name):
        assert_accurate(run(call).cpu(), pytorchs, truth, f"{name} {CALLS[index]}")


def main(part=0, parts=1):
    torch.manual_seed(0)
    for variant in VARIANTS[part::parts]:
        if runs_here(variant):
            for index in range(len(CALLS)):
                launch(variant, index)
            print(f"{variant.name}: {len(CALLS)} calls right", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
