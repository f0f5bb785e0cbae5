"""Launches the stages of trimul's backward pass: a program to run under compute-sanitizer."""

import sys

import torch

import cudakern as ck
from tests.fixtures.variants import runs_here
from tests.gpu import initcheck
from tests.trimul.backward_variants import VARIANTS, BackwardVariant
from tests.trimul.stage_oracle import STAGES, Stage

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


def launch(tested, setting, sizes, kind, keywords, bands):
    widths = tested.widths.get(kind, (16, 24))
    setting = tested.setting(setting)
    stages = [Stage.random(name, "cpu", setting, sizes, *widths, **keywords) for name in STAGES]
    forced = tested.forced(arguments=f"bands={bands}" if tested.has_bands else "")
    with ck.tuning("off"), initcheck.plainly_stored_products(), forced:
        results = [stage.to(tested.device).run() for stage in stages]
    for stage, found in zip(stages, results, strict=True):
        stage.assert_right({name: each.cpu() for name, each in found.items()})


def main(part=0, parts=1):
    torch.manual_seed(0)
    for variant in VARIANTS[part::parts]:
        if runs_here(variant):
            tested = BackwardVariant(variant)
            calls = CALLS if tested.is_fused else CALLS + COMPOSED_CALLS
            if initcheck.IS_ON and variant.schedule == "sliced":
                calls = calls[:-1]  # too narrow to split, so plain loads would read what TMA stored
            for call in calls:
                launch(tested, *call)
            print(f"{variant.name}: {len(calls) * len(STAGES)} calls right", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
