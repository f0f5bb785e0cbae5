"""The calls that are drawn from real models."""

import json

from cudakern.bench import survey
from tests.fixtures.processes import ROOT


def labels(name):
    return [case.label for case in survey.SUITES[name].cases]


def test_there_are_240_and_all_differ():
    found = [label for name in survey.SUITES for label in labels(name)]
    assert len(found) == len(set(found)) == 240


def test_the_published_rows_are_the_drawn_ones():
    paths = sorted(ROOT.glob("docs/results/*/survey-*.json"))
    assert paths
    for path in paths:
        rows = json.loads(path.read_text())["rows"]
        assert [row["case"] for row in rows] == labels(path.stem), path
