"""The core's autotuning on scripted times, and the ranking that it starts from."""

import math
from types import SimpleNamespace

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.bench.gemm import dense
from cudakern.selection import autotune
from cudakern.selection.choice import Choice
from cudakern.selection.query import Candidate


@pytest.fixture
def auto():
    return autotune.EFFORTS["auto"]


def ranking(microseconds):
    return [
        Candidate(microseconds * (1 + i / 1000), Choice.of(f"v{i // 10}", {"split": i}))
        for i in range(100)
    ]


class Script:
    """A timer and a clock that only trials advance. A first launch takes `loading` longer."""

    def __init__(self, microseconds, loading=0):
        self.microseconds, self.loading = microseconds, loading
        self.seconds, self.calls = 0.0, []

    def trials(self, index):
        return sum(index in indices for indices, _ in self.calls)

    def timer(self, indices, launches):
        times = [self.microseconds[i] + (0 if self.trials(i) else self.loading) for i in indices]
        self.seconds += launches * sum(times) * 1e-6
        self.calls.append((indices, launches))
        return times

    def winner(self, effort, limit=math.inf):
        count = len(self.microseconds)
        return native.core.successive_halving(
            count, effort, self.timer, lambda: self.seconds, limit
        )


def test_the_shortlist_is_spread_over_variants_and_leaves_out_the_far_slower(auto):
    choices = autotune.shortlist(ranking(10), auto)
    assert len(choices) == auto.candidates and len({each.variant for each in choices}) >= 4
    fast, slow = Candidate(10, Choice("fast")), Candidate(500, Choice("slow"))
    assert autotune.shortlist([fast, slow], auto) == [fast.choice]
    assert autotune.shortlist([Candidate(0, fast.choice)], auto) == [fast.choice]


@pytest.mark.parametrize("microseconds", [3, 100, 1500, 3300, 100_000])
def test_the_fastest_wins_within_the_allowance_of_a_first_call(microseconds, auto):
    count = len(autotune.shortlist(ranking(microseconds), auto))
    script = Script([1.02 * microseconds] * (count - 1) + [microseconds])
    assert script.winner(auto) == count - 1
    assert script.seconds < max(0.06, 25 * microseconds * 1e-6)


def test_loading_a_kernel_does_not_count_against_it(auto):
    script = Script([12, 10])

    def timer(indices, launches):
        return script.timer(indices, launches) if launches > 1 else [12, 5000]

    assert native.core.successive_halving(2, auto, timer, lambda: 0.0) == 1


def test_rounds_alternate_in_direction_and_drop_ever_closer_candidates(auto):
    script = Script([108, 200, 100, 111, 101])
    assert script.winner(auto) == 2
    orders = [[0, 1, 2, 3, 4], [3, 0, 4, 2], [2, 4, 0], [4, 2], [2, 4], [4, 2], [2, 4]]
    assert script.calls == [(orders[0], 1), *((order, 2) for order in orders)]


def test_one_disturbed_trial_does_not_eliminate_the_fastest(auto):
    script = Script([101, 100])

    def timer(indices, launches):
        script.microseconds[1] = 900 if len(script.calls) == 3 else 100
        return script.timer(indices, launches)

    assert native.core.successive_halving(2, auto, timer, lambda: 0.0) == 1


@pytest.mark.parametrize("limit", [0.02, 0.1, 10])
def test_close_candidates_are_timed_again_under_a_limit(limit, auto):
    script = Script([20, 10.2, 10, 50], loading=3000)
    assert script.winner(auto, limit) == 2 and script.seconds <= limit
    assert script.trials(1) > 4 and script.trials(3) == 2


def test_a_limit_leaves_out_the_last_candidates(auto):
    script = Script([1000] * 7 + [900] + [1000] * 992)
    assert script.winner(auto, limit=0.1) == 7
    assert script.seconds <= 0.1 and script.trials(999) == 0


def test_the_first_candidate_stays_if_a_limit_allows_no_comparison(auto):
    script = Script([2e6, 1e6, 1e6])
    assert script.winner(auto, limit=0.1) == 0 and script.calls == [([0], 1)]
    script = Script([1000, 400_000, 10])
    assert script.winner(auto, limit=0.1) == 0 and script.calls == [([0], 1), ([1], 1)]
    script = Script([2, 1])
    assert script.winner(auto, limit=0) == 0 and not script.calls


def test_an_error_in_the_timer_reaches_the_caller(auto):
    def timer(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        native.core.successive_halving(2, auto, timer, lambda: 0.0)


@pytest.mark.parametrize("addresses", [(), (256, 512)])
def test_the_choice_of_the_fastest_plan_is_returned(query, auto, addresses, monkeypatch):
    fastest, loaded = autotune.shortlist(query.ranking, auto)[2], []

    class Stopwatch:
        scratch_bytes = 64

        def __init__(self, problem, device, plans, random_inputs):
            assert random_inputs == (not addresses) and fastest in plans

        def load(self, *arguments):
            loaded.append(arguments)

        def time(self, plans, launches):
            return [10 if plan == fastest else 20 for plan in plans]

    scratch = torch.empty(Stopwatch.scratch_bytes, dtype=torch.uint8)
    monkeypatch.setattr(native.core, "Stopwatch", Stopwatch)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: scratch)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=7))
    assert autotune.fastest(query, addresses, auto, lambda choice: choice) == fastest
    assert loaded == [(addresses, scratch.data_ptr(), 7)]


def test_the_ranking_is_by_estimate_then_name_then_arguments(query):
    assert len(query.ranking) > 1 and query.ranking == sorted(query.ranking)
    accepting = {choice.variant for _, choice in query.ranking}
    assert set(query.refusals) == {each.name for each in ck.variants("matmul")} - accepting


def test_a_fitted_estimate_is_the_price_of_its_counts(query):
    estimate, (name, arguments) = query.ranking[0]
    counts = native.core.counts(name, query.problem, query.device.handle, dict(arguments))
    prices = native.core.prices(name)
    slower = prices | {"launch": prices["launch"] + 1}
    assert native.core.price([counts], prices) == [estimate]
    assert native.core.price([counts], slower)[0] > estimate
    assert native.core.prices("matmul_tile") is None
    assert native.core.counts("matmul_tile", query.problem, query.device.handle, {}) is None


def modelled(shape):
    case = dense.case(shape)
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
