"""Runs the fuzzer's first cases, and shows that it finds faults that are injected."""

import ctypes
import json
import subprocess
import sys

import pytest
import torch

import cudakern as ck
from cudakern import compat
from cudakern.ops.activation import ACTIVATIONS
from cudakern.selection.registry import FAMILIES
from tests.conv import implementations
from tests.fixtures.processes import ROOT
from tests.fuzz import __main__ as fuzzer
from tests.fuzz import case, instrumentation, non_finite, repeats, values, workers
from tests.fuzz.draw import Draw
from tests.trimul import oracle as trimul_oracle

CASES = 40


def test_each_family_has_its_functions_fuzzed():
    due = {name for family in FAMILIES.values() for name in family.functions}
    # One function draws the cases of all the convolutions.
    assert due - set(FAMILIES["conv"].functions) | {"conv"} <= set(case.OPS)


@pytest.mark.parametrize("op", case.OPS)
def test_the_first_cases(device, op):
    for number in range(CASES):
        name = f"{op}:{number}"
        try:
            case.run(name, device)
        except AssertionError as error:
            raise AssertionError(f"{case.command_for(name, device)}\n  {error}") from error


def corrupt_last_element(result):
    """Makes the last element wrong by a quarter of the largest."""
    first = (result[0] if isinstance(result, tuple) else result).clone()
    wide = first.double()
    if first.dtype == torch.bool:
        wide = 1 - wide
    else:
        wide[(-1,) * wide.dim()] += 1 + wide.abs().max() / 4
    first.copy_(wide)
    return (first, *result[1:]) if isinstance(result, tuple) else first


@pytest.mark.parametrize("op", case.OPS)
def test_one_wrong_element_is_found(op):
    is_found = []
    for number in range(CASES):
        trial = case.OPS[op](Draw(f"{op}:{number}", "cpu"))
        with trial.tf32_flags():
            result = trial.call(**trial.tensors)
            if (result[0] if isinstance(result, tuple) else result).numel():
                try:
                    trial.check(corrupt_last_element(result), {})
                except AssertionError:
                    is_found.append(True)
                else:
                    is_found.append(False)
    # An expanded input can leave a norm nothing but rounding to amplify, and any result is right.
    assert sum(is_found) >= 0.9 * len(is_found) > 0


def test_most_cases_are_structured():
    draws = {name: Draw(name, "cpu") for name in map(case.name_of, range(200))}
    for name, draw in draws.items():
        case.OPS[name.partition(":")[0]](draw)
    assert sum(bool(draw.notes) for draw in draws.values()) > len(draws) / 2


def assert_found(op, kind, monkeypatch, match):
    """Among the op's first cases, if all have this kind of structure."""

    def choose_kind(draw, *_):
        draw.kind = kind
        return kind

    monkeypatch.setattr(values, "choose_kind", choose_kind)
    with pytest.raises(case.FailedError, match=match):
        for number in range(CASES):
            case.run(f"{op}:{number}", "cpu")


def test_a_norm_folded_into_rounded_weights_is_found(monkeypatch):
    def folding(call):
        gain, bias = call.get("norm_in_weight", 1), call.get("norm_in_bias")
        rounded = {}
        if bias is not None and call.get("autocast"):
            weight = call["p_in_weight"]
            folded = (weight * gain).to(call["autocast"]) / gain
            rest = call.get("p_in_bias", 0) + (weight - folded) @ bias
            rounded = {"p_in_weight": folded, "p_in_bias": rest}
        return run(call | rounded)

    run = trimul_oracle.run
    monkeypatch.setattr(trimul_oracle, "run", folding)
    assert_found("trimul", "cancelling", monkeypatch, "the result: L2 error")


@pytest.mark.parametrize("op", ["trimul", "gated_linear"])
def test_a_sigmoid_with_a_small_absolute_error_is_found(op, monkeypatch):
    def sigmoid(x):
        return torch.sigmoid(x) + 5e-6 * (x.dtype != torch.float64)

    monkeypatch.setattr(torch.Tensor, "sigmoid", sigmoid)
    monkeypatch.setitem(ACTIVATIONS, "sigmoid", sigmoid)
    assert_found(op, "closed", monkeypatch, "times the bound")


def test_inputs_that_are_resolved_only_to_2_to_the_minus_136_are_found(monkeypatch):
    def coarse(a, b, **options):
        if a.dtype == torch.float32:
            a, b = (
                x + ((x.double() * 2.0**136).round() / 2.0**136 - x).detach().float()
                for x in (a, b)
            )
        return matmul(a, b, **options)

    matmul = ck.matmul
    monkeypatch.setattr(ck, "matmul", coarse)
    assert_found("matmul", "tiny", monkeypatch, "times the bound")


@pytest.mark.parametrize("fault", ["spreads", "is hidden"])
def test_an_infinity_that_spreads_to_other_groups_or_is_hidden_is_found(fault, monkeypatch):
    def faulty(layer, inputs):
        y = ours(layer, inputs)
        return y + (0 * y.detach()).sum(1, keepdim=True) if fault == "spreads" else y.nan_to_num()

    ours = implementations.ours
    monkeypatch.setattr(implementations, "ours", faulty)
    monkeypatch.setattr(non_finite, "SHARE", 1)
    match = r"[1-9]\d* not finite\)" if fault == "spreads" else "are finite"
    assert_found("depthwise", "gaussian", monkeypatch, match)


def test_a_write_beside_an_input_is_found(monkeypatch):
    function = ck.polynomial_activation

    def writing_out_of_bounds(x, coefficients):
        x.data.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
        return function(x, coefficients)

    monkeypatch.setattr(ck, "polynomial_activation", writing_out_of_bounds)
    with pytest.raises(AssertionError, match="an input has changed"):
        case.run("polynomial_activation:1", "cpu")


def test_a_write_beside_an_output_is_found():
    with (
        pytest.raises(AssertionError, match="outside an allocation"),
        instrumentation.guarded_allocations("cpu"),
    ):
        out = compat.empty_strided((3, 2), (2, 1), torch.float32)
        assert out.isnan().all()
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 1)


def test_a_crash_or_a_hang_costs_only_its_own_job(monkeypatch):
    monkeypatch.setattr(workers, "_HANG_SECONDS", 5)
    jobs = ["1", "__import__('os')._exit(3)", "1 / 0", "__import__('time').sleep(99)", "2"]
    assert [outcome[1:] for outcome in workers.outcomes(eval, jobs, 1)] == [
        (1, None),
        (None, "exit status 3"),
        (None, "division by zero"),
        (None, "no end after 5 s"),
        (2, None),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["add", "batch_norm", "depthwise", "transition"])
def test_a_case_that_writes_an_input_is_repeated_from_its_first_values(op):
    names = (f"{op}:{number}" for number in range(200))
    writing = (name for name in names if case.OPS[op](Draw(name, "cuda")).written)
    name, ran = next((name, ran) for name in writing if (ran := case.run(name, "cuda").ran))
    for choice in ran:
        repeats.repeat((name, choice.variant), 3)


def test_the_line_that_a_failure_prints_runs_that_case():
    _, *arguments = case.command_for("linear:7", "cpu").split()
    printed = subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)
    passed = case.run("linear:7", "cpu")
    assert printed.splitlines() == [*map(str, passed.ran), f"right ({passed.structure})"]


def test_a_run_prints_the_first_failure_of_a_kind_and_writes_them_all(
    monkeypatch, tmp_path, capsys
):
    def in_this_process(function, jobs, _):
        for job in jobs:
            try:
                yield job, function(job), None
            except case.FailedError as error:
                yield job, None, error.report

    monkeypatch.setattr(workers, "outcomes", in_this_process)
    monkeypatch.setattr(case, "name_of", lambda number: f"arange:{number}")
    monkeypatch.setattr(ck, "arange", lambda *_, **__: 1 / 0)
    arguments = ["--device", "cpu", "--cases", "5", "--json", str(tmp_path / "fuzz.json")]
    assert fuzzer.main(arguments)
    assert capsys.readouterr().out.count("ZeroDivisionError") == 1
    written = json.loads((tmp_path / "fuzz.json").read_text())
    assert written["failures_by_structure"] == {"arange (gaussian)": 5}
    assert written["failed"][4]["command"] == case.command_for("arange:4", "cpu")
    assert not fuzzer.main([*arguments, "--seconds", "0"])
