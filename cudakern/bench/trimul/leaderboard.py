"""The GPU MODE leaderboard's score and tolerance."""

import statistics
from collections.abc import Sequence

from cudakern.bench import accuracy, speed
from cudakern.bench.case import Case
from cudakern.bench.speed import Row

_TOLERANCE = 2e-2  # both rtol and atol


def summary(rows: Sequence[Row]) -> Row:
    figures = {"geometric_mean_us": statistics.geometric_mean(row["us"] for row in rows)}
    if all(row["floor_us"] for row in rows):
        floor = statistics.geometric_mean(row["floor_us"] for row in rows)
        figures |= {"floor_us": floor, "times_the_floor": figures["geometric_mean_us"] / floor}
    return figures | speed.summary(rows)


def tolerance_row(case: Case) -> Row:
    """It is accurate if both the accuracy rule and the leaderboard's tolerance hold."""
    inputs = case.make_inputs("cuda")
    samples = case.samples(inputs)
    allowed = samples.exact.abs().add_(1).mul_(_TOLERANCE)
    share = (samples.ours - samples.exact).abs_().div_(allowed).max().item()
    del allowed
    columns = accuracy.columns(samples)
    columns |= {"share_of_tolerance": share, "accurate": columns["accurate"] and share <= 1}
    return {"case": case.label, **columns, **speed.choice(case, inputs)}


def tolerance_summary(rows: Sequence[Row]) -> Row:
    return {"largest_share_of_tolerance": max(row["share_of_tolerance"] for row in rows)}
