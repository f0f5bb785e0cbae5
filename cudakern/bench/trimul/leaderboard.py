"""The GPU MODE leaderboard's tolerance."""

from cudakern.bench import accuracy, speed
from cudakern.bench.case import Case
from cudakern.bench.speed import Row

_TOLERANCE = 2e-2  # both rtol and atol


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
