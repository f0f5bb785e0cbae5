"""tools/results.sh measures what is published, and the pages show all of it."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from cudakern.bench.suites import SUITES
from tests.docs.pages import PAGES, tokens
from tests.fixtures.processes import ROOT

FILES = [x for x in sorted(ROOT.glob("docs/results/*/*")) if x.stem not in ("fuzz", "sanitizers")]


def script(folder: Path, *parts: str) -> subprocess.CompletedProcess[str]:
    """Prints the commands, and runs none."""
    command = [str(ROOT / "tools/results.sh"), "card", *parts]
    environment = os.environ | {"PYTHON": "echo"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


def suites_of(folder: Path, *parts: str) -> list[str]:
    return " ".join(re.findall(r" bench (.*) --each", script(folder, *parts).stdout)).split()


def test_the_halves_run_each_suite_once(tmp_path: Path) -> None:
    names = suites_of(tmp_path)
    assert names == suites_of(tmp_path, "kernels") + suites_of(tmp_path, "models")
    assert len(names) == len(set(names)) and set(names) <= SUITES.keys()


def test_the_first_protein_comes_first(tmp_path: Path) -> None:
    assert suites_of(tmp_path, "models")[0] == "prediction-first"


def test_a_wrong_part_runs_nothing(tmp_path: Path) -> None:
    result = script(tmp_path, "kernels", "conv")
    assert result.returncode == 2 and not result.stdout and "kernels models checks" in result.stderr


def test_each_file_can_be_measured_again(tmp_path: Path) -> None:
    assert {path.stem for path in FILES} <= set(suites_of(tmp_path))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_is_summed_up_and_has_only_accurate_rows(path: Path) -> None:
    requests = "".join(
        token.content
        for page in PAGES.values()
        for token in tokens(page)
        if token.type == "html_block"
    )
    assert re.search(rf"^{path.stem}[: \n]", requests, re.MULTILINE)
    assert all(row.get("accurate", True) for row in json.loads(path.read_text())["rows"])


@pytest.mark.parametrize("suite", ["programs-cnn", "programs-transformer"])
def test_the_readme_leaves_out_no_program(suite: str) -> None:
    table = PAGES["README.md"].read_text().partition("<!-- gains\n")[2].partition("-->")[0]
    patterns = re.findall(rf"^{suite}:(\S+)", table, re.MULTILINE)
    for case in SUITES[suite].cases:
        assert sum(bool(re.search(each, case.label)) for each in patterns) == 1, case.label
