"""List the variants in this build."""

import argparse

from cudakern import native
from cudakern.selection.registry import variants


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", help="only those that run this op, such as linear")


def run(options: argparse.Namespace) -> int:
    native.build()
    listed = variants(options.op)
    width = max((len(variant.name) for variant in listed), default=0)
    layout = f"{{:{width}}}  {{:8}}  {{:8}}  {{:11}}  {{:8}}  {{:>6}}  {{:>6}}  {{}}"
    print(layout.format("name", "op", "runs on", "tile", "schedule", "stages", "KiB", "dtypes"))
    for each in listed:
        tile = "x".join(map(str, each.tile))
        dtypes = ",".join(str(dtype).removeprefix("torch.") for dtype in each.dtypes)
        shape = tile, each.schedule, each.stages, each.shared_bytes >> 10
        print(layout.format(each.name, each.op, each.architecture, *shape, dtypes))
    return 0
