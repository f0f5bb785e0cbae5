"""Launches the stages of trimul's backward pass: a program to run under compute-sanitizer.

    python -m tests.gpu.launch_trimul_grad [TEXT...]

With TEXT, it runs the trimul_grad variants whose names hold any. Inputs are made and results are
checked on the CPU, since the sanitizer makes PyTorch's kernels very slow. Each tensor is an
allocation of its own, with no padding, so an overrun shows.
"""

import json
import os
import sys

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

import cudakern as ck
from cudakern.bench.report import provenance
from tests.gpu.trimul_grad_table import VARIANTS, Subject
from tests.oracle import runs_here
from tests.trimul_stage_oracle import STAGES, Stage

# The setting, (B, R, N), which widths, the rest of the call, and the bands, where there are any.
CALLS = [
    ("bf16", (1, 16, 32), "full", {"residual": True}, 1),
    ("autocast-bf16", (2, 11, 21), "wide", {"residual": True}, 2),
    ("mixed", (3, 19, 5), "tall", {"mask": None, "wants_mask": False, "trains": False}, 1),
    # More pairs of tiles than an H100 has SMs.
    ("bf16", (1, 131, 135), "narrow", {}, 3),
]
# These take project and emit through their composed forms too.
COMPOSED_CALLS = [
    ("fp16", (2, 11, 21), "wide", {"residual": True, "gate": "hidden"}, 2),
    ("ieee", (1, 19, 35), "tall", {}, 1),
    ("fp64", (3, 19, 5), "full", {"residual": True}, 4),
]


def launch(subject, setting, sizes, kind, keywords, bands):
    widths = subject.widths.get(kind, (16, 24))
    stages = [Stage.random(name, "cpu", setting, sizes, *widths, **keywords) for name in STAGES]
    with ck.tuning("off"), subject.forced(arguments=f"bands={bands}" if subject.has_bands else ""):
        results = [stage.to(subject.device).run() for stage in stages]
    for stage, found in zip(stages, results, strict=True):
        stage.assert_right({name: each.cpu() for name, each in found.items()})


def main(texts):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the calls are small, and several of these programs may run at once
    print(json.dumps(provenance()))
    for variant in VARIANTS:
        is_named = not texts or any(text in variant.name for text in texts)
        if is_named and runs_here(variant):
            subject = Subject(variant)
            calls = CALLS if subject.is_fused else CALLS + COMPOSED_CALLS
            for call in calls:
                launch(subject, *call)
            print(f"{variant.name}: {len(calls) * len(STAGES)} calls right", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
