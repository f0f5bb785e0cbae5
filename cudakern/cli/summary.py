"""What `run` took over, in all of a program's processes."""

import contextlib
import json
import os
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import IO, NamedTuple

import torch

from cudakern.acceleration.folding.watch import watch

_WIDTH = 100


class Summary(NamedTuple):
    """A line for each layer, in a file that has no name and so ends with the process of `run`."""

    path: str
    """That process's descriptor, in /proc."""
    target: str
    """What the path links to. Once `run` has ended, or on another host, it may be another file."""

    @classmethod
    def in_file(cls, file: IO[bytes]) -> "Summary":
        path = f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"
        return cls(path, os.readlink(path))

    def watch(self) -> None:
        """Accelerate the layers that this process makes from now on, and count them."""
        watch(self._add)

    def _add(self, layer: torch.nn.Module, reason: str | None) -> None:
        kind = getattr(layer, "_original", type(layer))
        with contextlib.suppress(OSError):
            if os.readlink(self.path) == self.target:
                with open(self.path, "a") as file:
                    if not file.tell():  # runs are long
                        _print_status("found folding layers; a summary follows at the end")
                    file.write(json.dumps([os.getpid(), kind.__name__, reason]) + "\n")

    def show(self) -> None:
        records = [json.loads(line) for line in Path(self.path).read_text().splitlines()]
        if not records:
            _print_status("the program made no folding layer, so nothing was taken over")
        if taken := Counter(name for _, name, reason in records if not reason):
            processes = len({process for process, _, reason in records if not reason})
            where = f", in {processes} processes," if processes > 1 else ""
            _print_status(f"took over{where} {_listed(taken)}")
        for reason in dict.fromkeys(reason for *_, reason in records if reason):
            left = Counter(name for _, name, why in records if why == reason)
            _print_status(f"left {_listed(left)} to the model: {reason}")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count}\N{NO-BREAK SPACE}{name}" for name, count in counts.most_common())


def _print_status(text: str) -> None:
    if sys.stderr and not sys.stderr.closed:
        lines = textwrap.fill(f"cudakern: {text}", _WIDTH, subsequent_indent="  ")
        print(lines.replace("\N{NO-BREAK SPACE}", " "), file=sys.stderr, flush=True)
