"""The calls that are drawn from real models."""

import json

from cudakern.bench import survey
from tests.fixtures.processes import ROOT

HEADLINE = {"survey-gemm", "survey-conv", "survey-trimul"}


def labels(name):
    return [case.label for case in survey.SUITES[name].cases]


def test_the_headline_suites_have_200_and_all_calls_differ():
    assert sum(len(labels(name)) for name in HEADLINE) == 200
    found = [label for name in survey.SUITES for label in labels(name)]
    assert len(found) == len(set(found)) == 240


def test_the_published_rows_are_the_drawn_ones():
    paths = sorted(ROOT.glob("docs/results/*/survey-*.json"))
    assert {path.stem for path in paths} == set(survey.SUITES)
    for path in paths:
        rows = json.loads(path.read_text())["rows"]
        assert [row["case"] for row in rows] == labels(path.stem), path
