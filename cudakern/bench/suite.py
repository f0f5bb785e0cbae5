"""A list of cases, with how each is measured and how the rows are summed up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from cudakern.bench import speed
from cudakern.bench.case import Case
from cudakern.bench.figures import SPEED, summary
from cudakern.bench.speed import Row

_SPEED_SUMMARY = summary(**SPEED)


@dataclass(frozen=True)
class Suite:
    about: str
    cases: Sequence[Case]
    measure: Callable[[Case], Row] | None = None
    """None leaves it to each case."""
    summarise: Callable[[Sequence[Row]], Row] = _SPEED_SUMMARY
    plotted: str = "ratio"
    """The column that `--plot` draws."""

    @property
    def packages(self) -> list[str]:
        return list(dict.fromkeys(name for case in self.cases for name in case.packages))

    def row(self, case: Case) -> Row:
        try:
            with case.global_state("cuda"):
                return (self.measure or case.measure or speed.device_row)(case)
        finally:
            torch.cuda.empty_cache()  # a graph's private pool serves no later case


def texts(prefix: str, shapes: str, suffixes: str = "") -> list[str]:
    """Each shape with each suffix. Both are separated by spaces, and a suffix may be empty."""
    return [prefix + shape + suffix for suffix in suffixes.split(" ") for shape in shapes.split()]
