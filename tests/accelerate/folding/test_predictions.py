"""The real models' whole forward passes, before and after `accelerate`."""

import copy
import json

import pytest
import torch

import cudakern as ck
from cudakern.bench.prediction.programs import PROGRAMS
from tests.accelerate.folding.models import assert_same, real
from tests.fixtures.processes import run_python
from tests.fixtures.variants import prefers_gpu

pytestmark = pytest.mark.models


@pytest.fixture(scope="module", params=PROGRAMS)
def built(request):
    real(request.param)
    torch.manual_seed(0)
    return PROGRAMS[request.param], PROGRAMS[request.param].build(depth=2)


@pytest.mark.parametrize("samples", [1, 2])
def test_a_prediction_matches_the_models_own(built, samples):
    program, own = built
    features, counts = program.features(11, 5, "cpu"), {"passes": 2, "steps": 4, "samples": samples}
    expected = program.predict(own, features, False, **counts)
    found = program.predict(ck.accelerate(copy.deepcopy(own)), features, True, **counts)
    assert [each.shape for each in found] == [(11, 384), (11, 11, 128), (samples, 88, 3)]
    for name, ours, theirs in zip(found._fields, found, expected, strict=True):
        assert_same(ours, theirs, name)


def test_a_prediction_depends_on_its_seeds_alone(built):
    program, model = built

    def coordinates(features, seed):
        return program.predict(model, features, False, passes=1, steps=2, seed=seed).coordinates

    features = program.features(6, 3, "cpu")
    before, first = copy.deepcopy(features), coordinates(features, 0)
    torch.testing.assert_close(features, before, rtol=0, atol=0)
    assert torch.equal(first, coordinates(program.features(6, 3, "cpu"), 0))
    assert not torch.equal(first, coordinates(features, 1))
    assert not torch.equal(first, coordinates(program.features(6, 3, "cpu", seed=1), 0))


def test_building_leaves_no_stand_in_or_setting_behind():
    for name in PROGRAMS:
        real(name)
    printed = run_python("""
        import logging, sys, torch
        from unittest import mock
        from cudakern.bench.prediction.programs import PROGRAMS
        models = [each.build(depth=1) for each in PROGRAMS.values()]
        print([name for name, x in sys.modules.items() if isinstance(x, mock.Mock)])
        print(torch.backends.cuda.matmul.allow_tf32, logging.root.level, logging.root.handlers)
        print(all(x.all() for model in models for x in model.parameters() if x.dim() == 1))
    """)
    assert printed.split() == ["[]", "False", "30", "[]", "True"]


@prefers_gpu
def test_the_example(tmp_path):
    real("boltz")
    arguments = ["--residues", "12", "--sequences", "4", "--passes", "1", "--steps", "4"]
    arguments += ["--blocks", "1", "--json", str(tmp_path / "figures.json")]
    printed = run_python(f"""
        import runpy, sys
        sys.argv[1:] = {arguments}
        runpy.run_path("examples/boltz_prediction.py", run_name="__main__")
    """)
    differences = json.loads((tmp_path / "figures.json").read_text())["differences"]
    assert "s after" in printed and differences.keys() == {"s", "z", "coordinates"}
    assert 0 < max(differences.values()) < (0.05 if torch.cuda.is_available() else 1e-4)
