"""What `bench` and `tune` both take: suites and shapes, and a GPU to run them on."""

import argparse

import torch

from cudakern import native
from cudakern.bench.gemm import SHAPE_GRAMMAR
from cudakern.bench.suites import SUITES, Suite, suite_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        default=["gemm"],
        metavar="suite|shape",
        help=f"suites, or shapes as {SHAPE_GRAMMAR} (default: gemm)",
    )
    parser.epilog = "suites:\n" + "\n".join(f"  {n:15}{s.about}" for n, s in SUITES.items())


def read(options: argparse.Namespace) -> Suite:
    return suite_for(options.cases)


def require_gpu(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"{options.command} needs a CUDA GPU, and PyTorch finds none")
    native.build()
