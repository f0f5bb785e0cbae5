"""Time a suite beside its peer, and check its results."""

import argparse
import importlib.util
import os
from pathlib import Path

import torch
from tqdm import tqdm

from cudakern.bench import report
from cudakern.cli import workload

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="F", help="write the rows and versions to F")
    parser.add_argument("--plot", type=Path, metavar="F", help="draw them in F: .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    suite = workload.read(options)
    _check_outputs(options)  # before the run, whose results a bad path would lose
    workload.require_gpu(options)

    torch.manual_seed(0)
    rows = []
    for case in tqdm(suite.cases, unit="case", leave=False, disable=None):
        rows.append(suite.measure(case))
        torch.cuda.empty_cache()  # a graph's private pool serves no later case
    summary = suite.summarise(rows)
    title = f"{torch.cuda.get_device_name()}: {suite.about}"
    print(title, report.table(rows), sep="\n")
    print(", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in summary.items()))
    if options.json:
        report.write_json(options.json, suite.about, rows, summary)
    if options.plot:
        report.write_plot(options.plot, title, rows, suite.plotted)
    return 0 if all(row.get("accurate", True) for row in rows) else 1


def _check_outputs(options: argparse.Namespace) -> None:
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise ValueError(f"cannot write {path}; name a file in a writable folder")
    if options.plot and options.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot is {options.plot}; it must end in {', '.join(_PLOT_SUFFIXES)}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise RuntimeError("--plot needs matplotlib. Run `pip install matplotlib`.")
