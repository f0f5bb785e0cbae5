"""Run a whole Boltz-2 prediction before and after `accelerate`, with random weights.

make .venv/models
PYTHONPATH=.venv/models python examples/boltz_prediction.py [--residues N] [--steps N] [--json FILE]

The protein is made up, and nothing is downloaded. Boltz uses cuEquivariance if it is installed.
"""

import argparse
import importlib.util
import json
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

import cudakern as ck
from cudakern.bench import packages, report
from cudakern.bench.prediction.program import Prediction
from cudakern.bench.prediction.programs import PROGRAMS

BOLTZ = PROGRAMS["boltz"]
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
KERNELS = HAS_GPU and all(map(importlib.util.find_spec, packages.CUEQUIVARIANCE))


def second_protein(
    model: torch.nn.Module, options: argparse.Namespace
) -> tuple[Prediction, float, float | None]:
    """Its prediction, seconds and peak GiB. A short run on another protein comes first."""
    first, second = (BOLTZ.features(options.residues, options.sequences, DEVICE, x) for x in (0, 1))
    BOLTZ.predict(model, first, KERNELS, passes=1, steps=4)
    if HAS_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    found = BOLTZ.predict(model, second, KERNELS, passes=options.passes, steps=options.steps)
    if HAS_GPU:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() / 2**30 if HAS_GPU else None
    return Prediction(*(each.float().cpu() for each in found)), seconds, peak


def difference(new: Tensor, old: Tensor) -> float:
    return float((new - old).norm() / old.norm())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--residues", type=int, default=400 if HAS_GPU else 16)
    parser.add_argument("--sequences", type=int, default=1024 if HAS_GPU else 8, help="in the MSA")
    parser.add_argument("--passes", type=int, default=4, help="through the trunk")
    parser.add_argument("--steps", type=int, default=200 if HAS_GPU else 4, help="of diffusion")
    parser.add_argument("--blocks", type=int, default=64 if HAS_GPU else 2, help="most in a stack")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args()
    sizes = {name: value for name, value in vars(options).items() if name != "json"}
    if min(sizes.values()) < 1 or options.steps < 2:
        parser.error("--steps must be 2 or more, and the other numbers 1 or more")

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = BOLTZ.build(options.blocks)
    old, old_seconds, old_peak = second_protein(model, options)
    new, new_seconds, new_peak = second_protein(ck.accelerate(model), options)
    differences = dict(zip(Prediction._fields, map(difference, new, old), strict=True))

    where = torch.cuda.get_device_name() if HAS_GPU else "the CPU, where no kernel of ours runs"
    print(f"Boltz-2, {options.residues} residues and {options.steps} steps, on {where}")
    print(f"Before `accelerate` it ran {'with' if KERNELS else 'without'} cuEquivariance")
    print(f"Time: {old_seconds:.2f} s before, {new_seconds:.2f} s after")
    if HAS_GPU:
        print(f"Peak memory: {old_peak:.1f} GiB before, {new_peak:.1f} GiB after")
    print("Relative difference:", ", ".join(f"{x:.1e} in {k}" for k, x in differences.items()))

    if options.json:
        figures = sizes | {"cuequivariance": KERNELS, "differences": differences}
        figures |= {"seconds_before_and_after": [old_seconds, new_seconds]}
        figures |= {"gib_before_and_after": [old_peak, new_peak]}
        provenance = report.provenance() if HAS_GPU else {}
        options.json.write_text(json.dumps(provenance | figures, indent=1) + "\n")
    return 0 if all(each.isfinite().all() for each in new) else 1


if __name__ == "__main__":
    sys.exit(main())
