"""The figures that sum up a suite's rows."""

import re
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from cudakern.bench.speed import Row

Figure = Callable[[Sequence[Row]], float | None]


def summary(**figures: Figure) -> Callable[[Sequence[Row]], Row]:
    """Makes these figures, less any for which the rows have no data."""
    return lambda rows: {
        name: value for name, figure in figures.items() if (value := figure(rows)) is not None
    }


def reduced(
    reduce: Callable[[list[float]], float], column: str = "ratio", where: str = ""
) -> Figure:
    """Of the rows whose case matches the expression `where`, if each has a value in the column."""

    def figure(rows: Sequence[Row]) -> float | None:
        matching = [row for row in rows if re.search(where, row["case"])]
        if not matching or any(row.get(column) is None for row in matching):
            return None
        return reduce([row[column] for row in matching])

    return figure


mean = partial(reduced, statistics.geometric_mean)
lowest = partial(reduced, min)
largest = partial(reduced, max)

SPEED = {"geometric_mean": mean(), "lowest_ratio": lowest(), "largest_noise": largest("noise")}
