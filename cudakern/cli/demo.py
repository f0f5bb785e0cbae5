"""Run each op family, check it, and show the variant and the speed-up."""

import argparse

import torch

from cudakern import native
from cudakern.bench import report, speed
from cudakern.bench.accuracy import check_case
from cudakern.bench.suites import DEMO, DEMO_ON_CPU
from cudakern.ops.explain import explain


def run(_: argparse.Namespace) -> int:
    torch.manual_seed(0)
    rows = _on_gpu() if torch.cuda.is_available() else _without_gpu()
    if native.LOAD_ERROR is None and native.build().starter:
        print("\nThis is the starter set of variants. CUDAKERN_VARIANTS=all builds the rest.")
    return 0 if all(row["accurate"] for row in rows) else 1


def _on_gpu() -> list[speed.Row]:
    print(f"{torch.cuda.get_device_name()}. The ratio is PyTorch's time over ours.\n")
    rows = [speed.device_row(case) for case in DEMO]
    print(report.table(rows))
    return rows


def _without_gpu() -> list[speed.Row]:
    print("No CUDA GPU was found, so no kernel runs and nothing is timed.")
    print("CPU tensors run the plain-PyTorch references, checked here against float64:\n")
    rows = [
        {"case": case.label, **check_case(case, case.make_inputs("cpu"))._asdict()}
        for case in DEMO_ON_CPU
    ]
    print(report.table(rows))
    try:
        choices = [(case, explain(case.ours, *case.make_inputs("meta"))) for case in DEMO]
    except RuntimeError as error:
        print(f"\nThis build cannot tell what an H100 would choose: {error}")
        return rows
    print("\nAn H100 would choose:\n")
    print(
        report.table([{"case": c.label, "variant": f"{e.chosen} ({e.source})"} for c, e in choices])
    )
    return rows
