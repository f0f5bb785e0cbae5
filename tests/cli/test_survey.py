"""The calls that are drawn from real models."""

import json

import pytest

from cudakern.bench import survey
from tests.fixtures.processes import ROOT


def labels(name):
    return [case.label for case in survey.SUITES[name].cases]


def test_there_are_240_and_all_differ():
    found = [label for name in survey.SUITES for label in labels(name)]
    assert len(found) == len(set(found)) == 240


@pytest.mark.parametrize("name", survey.SUITES)
def test_the_published_rows_are_the_drawn_ones(name):
    paths = sorted(ROOT.glob(f"docs/results/*/{name}.json"))
    assert paths
    for path in paths:
        assert [row["case"] for row in json.loads(path.read_text())["rows"]] == labels(name)
