"""The suite and shape arguments of `bench` and `tune`, and the check for a GPU."""

import argparse

import torch

from cudakern import native
from cudakern.bench.parsing import PARSERS
from cudakern.bench.suites import SUITES
from cudakern.selection import devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        default=["gemm"],
        metavar="suite|shape",
        help="suites, in whose names * stands for any text, or shapes (default: gemm)",
    )
    width = max(map(len, SUITES))
    suites = [f"  {name:{width}}  {suite.about}" for name, suite in SUITES.items()]
    parser.epilog = "\n".join(["shapes:", *(f"  {each}" for each in PARSERS), "suites:", *suites])


def require_gpu(options: argparse.Namespace) -> None:
    if native.LOAD_ERROR is None:
        native.require_driver()  # PyTorch may find no GPU for the same reason
    if not torch.cuda.is_available():
        raise RuntimeError(f"{options.command} needs a CUDA GPU, and PyTorch finds none")
    current_gpu()


def current_gpu() -> devices.Device:
    """Raises if it cannot run this build."""
    device = devices.present(torch.cuda.current_device())
    native.require_gpu(device.name, device.capability)
    return device
