"""The benchmarks' training steps of the four ops, on the CPU."""

import pytest

from cudakern.bench import accuracy
from cudakern.bench.pairwise import cases


@pytest.mark.parametrize("kind", ["attention", "attention-layer", "transition", "pair-bias"])
def test_a_step_is_checked_against_float64(kind):
    case = cases.case(f"{kind}:12,train")
    verdict = accuracy.judge(*case.sample(*case.make_inputs("cpu"))[:3])
    assert verdict.accurate and verdict.error > 0
