"""Run ESMFold2's pair stack before and after `accelerate`. Its weights are random.

pip install transformers
python examples/esmfold2_pair_stack.py [--residues N] [--layers L] [--json FILE]
"""

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers.models.esmfold2.configuration_esmfold2 import EsmFold2Config
from transformers.models.esmfold2.modeling_esmfold2 import EsmFold2PairUpdateStack

import cudakern as ck
from cudakern.bench import accuracy, report

CONFIG = EsmFold2Config()
HAS_GPU = torch.cuda.is_available()


def pair_stack(layers: int) -> torch.nn.Module:
    """With bf16 matrices and fp32 norms, as transformers loads the model."""
    stack: torch.nn.Module = EsmFold2PairUpdateStack(CONFIG, layers)
    for module in stack.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
            module.bfloat16()
        elif isinstance(module, torch.nn.LayerNorm):
            module.weight.normal_(1, 0.2)
            module.bias.normal_(0, 0.2)
    return stack.eval()


def milliseconds(run: Callable[[], Tensor]) -> float:
    trials = []
    for _ in range(5):
        if HAS_GPU:
            torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        if HAS_GPU:
            torch.cuda.synchronize()
        trials.append(time.perf_counter() - start)
    return 1e3 * statistics.median(trials)


def peak_mebibytes(run: Callable[[], Tensor]) -> float | None:
    """Beyond the inputs and weights. PyTorch counts only on a GPU."""
    if not HAS_GPU:
        return None
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - held) / 2**20


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--residues", type=int, default=701 if HAS_GPU else 24)
    parser.add_argument("--layers", type=int, default=8 if HAS_GPU else 2)
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args()
    n, width = options.residues, CONFIG.pairwise_hidden_size
    if min(n, options.layers) < 1:
        parser.error("--residues and --layers must be 1 or more")

    torch.manual_seed(0)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        before = pair_stack(options.layers)
        pairs = torch.randn(1, n, n, width, dtype=torch.bfloat16)
        is_residue = torch.arange(n) < n - n // 20  # the rest is padding
        mask = (is_residue[:, None] & is_residue)[None].float()

    after = ck.accelerate(copy.deepcopy(before), only="trimul")

    # The model's norms compute in fp32, so it cannot run in float64.
    exact = copy.deepcopy(before).float()(pairs.float(), mask).double()
    old, new = before(pairs, mask), after(pairs, mask)  # this first call also tunes
    verdict = accuracy.judge(new, old, exact)
    difference = ((new.float() - old.float()).norm() / old.float().norm()).item()
    runs = [lambda: before(pairs, mask), lambda: after(pairs, mask)]
    times, peaks = [milliseconds(run) for run in runs], [peak_mebibytes(run) for run in runs]

    where = torch.cuda.get_device_name() if HAS_GPU else "the CPU, where no kernel of ours runs"
    print(f"{options.layers} layers of width {width}, {n} residues, on {where}")
    print(f"Time: {times[0]:.1f} ms before, {times[1]:.1f} ms after")
    if HAS_GPU:
        print(f"Peak memory: {peaks[0]:.0f} MiB before, {peaks[1]:.0f} MiB after")
    print(f"Relative difference: {difference:.2e}")
    print(f"Error against fp32: {verdict.peer_error:.2e} before, {verdict.error:.2e} after")

    if options.json:
        figures = {"residues": n, "layers": options.layers, "difference": difference}
        figures |= {**verdict._asdict(), "ms_before_and_after": times}
        figures |= {"mib_before_and_after": peaks}
        provenance = report.provenance() if HAS_GPU else {}
        options.json.write_text(json.dumps(provenance | figures, indent=1) + "\n")
    return 0 if verdict.accurate else 1


if __name__ == "__main__":
    sys.exit(main())
