"""A short run of the fuzzer, and proof that it finds what it looks for."""

import ctypes
import subprocess
import sys

import pytest
import torch

import cudakern as ck
from cudakern.selection.registry import FAMILIES
from tests.fuzz import case, rig, workers
from tests.fuzz.draw import Draw
from tests.oracle import ROOT

CASES = 40


def test_each_family_has_its_functions_fuzzed():
    due = {name for family in FAMILIES.values() for name in family.functions}
    # One drawer serves all the convolutions.
    assert due - set(FAMILIES["conv"].functions) | {"conv"} <= set(case.OPS)


@pytest.mark.parametrize("op", case.OPS)
def test_the_first_cases(device, op):
    for number in range(CASES):
        name = f"{op}:{number}"
        try:
            case.run(name, device)
        except AssertionError as error:
            raise AssertionError(f"{case.command_for(name, device)}\n  {error}") from error


def spoil(result):
    """Its last element is off by a quarter of the largest."""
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
    verdicts = []
    for number in range(CASES):
        trial = case.OPS[op](Draw(f"{op}:{number}", "cpu"))
        with trial.switches():
            result = trial.call(**trial.tensors)
            if (result[0] if isinstance(result, tuple) else result).numel():
                try:
                    trial.check(spoil(result), {})
                except AssertionError:
                    verdicts.append(True)
                else:
                    verdicts.append(False)
    # An expanded input can leave a norm nothing but rounding to amplify, and any result is right.
    assert sum(verdicts) >= 0.9 * len(verdicts) > 0


def test_a_write_beside_an_input_is_found(monkeypatch):
    function = ck.polynomial_activation

    def scribbling(x, coefficients):
        x.data.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
        return function(x, coefficients)

    monkeypatch.setattr(ck, "polynomial_activation", scribbling)
    with pytest.raises(AssertionError, match="an input has changed"):
        case.run("polynomial_activation:1", "cpu")


def test_a_write_beside_an_output_is_found():
    with pytest.raises(AssertionError, match="outside an allocation"), rig.fenced():
        out = torch.empty_strided((3, 2), (2, 1), dtype=torch.float32, device="cpu")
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


def test_the_line_that_a_failure_prints_runs_that_case():
    _, *arguments = case.command_for("linear:7", "cpu").split()
    printed = subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)
    assert printed.splitlines() == [*map(str, case.run("linear:7", "cpu")), "right"]
