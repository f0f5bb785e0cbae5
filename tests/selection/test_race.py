"""Who enters a race and who wins it, on made-up times; and the cost model's good sense."""

import pytest

import cudakern as ck
from cudakern.bench import gemm
from cudakern.selection import race
from cudakern.selection.choice import Choice
from cudakern.selection.query import Candidate

AUTO = race.EFFORTS["auto"]


def ranking(microseconds):
    return [
        Candidate(microseconds * (1 + i / 1000), Choice.of(f"v{i // 10}", {"split": i}))
        for i in range(100)
    ]


def test_entrants_are_spread_over_variants_and_leave_out_the_hopeless():
    field = race.entrants(ranking(10), AUTO)
    assert len(field) == AUTO.entrants and len({choice.variant for choice in field}) >= 4
    fast, slow = Candidate(10, Choice("fast")), Candidate(500, Choice("slow"))
    assert race.entrants([fast, slow], AUTO) == [fast.choice]


@pytest.mark.parametrize("microseconds", [3, 100, 1500, 3300, 100_000])
def test_the_fastest_wins_within_the_allowance_of_a_first_call(microseconds, monkeypatch):
    field, clock = race.entrants(ranking(microseconds), AUTO), [0.0]
    monkeypatch.setattr(race.time, "perf_counter", lambda: clock[0])

    def lap(choices, launches):
        times = [microseconds * (1 if choice == field[-1] else 1.02) for choice in choices]
        clock[0] += launches * sum(times) * 1e-6
        return times

    assert race.knockout(field, lap, AUTO) == field[-1]
    assert clock[0] < max(0.06, 25 * microseconds * 1e-6)


def test_loading_a_kernel_does_not_count_against_it():
    field, seen = [Choice("slow"), Choice("fast")], set()

    def lap(choices, launches):
        times = [{"slow": 12, "fast": 10 if c in seen else 5000}[c.variant] for c in choices]
        seen.update(choices)
        return times

    assert race.knockout(field, lap, AUTO) == Choice("fast")


def modelled(shape):
    case = gemm.case(shape)
    explanation = ck.explain(case.ours, *case.make_inputs("meta"))
    assert explanation.source == "model"
    return next(v for v in ck.variants() if v.name == explanation.chosen), explanation.arguments


def test_the_model_tells_kinds_of_problem_apart(tables):
    large, arguments = modelled("8192x8192x8192")
    assert large.tile[0] * large.tile[1] >= 128 * 128 and arguments["split"] == 1
    skinny, arguments = modelled("1x4096x4096")
    assert skinny.tile[1] <= 32
    assert modelled("256x256x65536")[1]["split"] >= 4
    assert modelled("4095x4097x4099")[0].architecture == "sm90"
    assert modelled("2048x2048x2048,fp64")[0].name == "matmul_tile"
