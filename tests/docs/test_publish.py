"""tools/publish.py, on a manual of one page."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures.processes import ROOT

PAGE = """\
Before.
<!-- summary all.svg
*  All
-->
stale
<!-- end -->
Between.
<!-- losses
suite
-->
<!-- end -->
<!-- gains
suite:lost|near  Some  A reason.
-->
<!-- end -->
<!-- bars one.svg
suite:won  The best
-->
<!-- end -->
"""
LINK = "(docs/results/card/suite.json)"


def write_suite(folder: Path, date: str, about: str = "a suite") -> None:
    rows = [
        {"case": case, "us": us, "peer_us": us * ratio, "ratio": ratio}
        for case, us, ratio in [("won", 1234.5, 8.0), ("lost", 2.0, 0.5), ("near", 100.0, 0.98)]
    ]
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"suite": about, "gpu": "NVIDIA H100 80GB", "date": date, "rows": rows}
    (folder / "suite.json").write_text(json.dumps(fields))


@pytest.fixture
def root(tmp_path: Path) -> Path:
    write_suite(tmp_path / "docs/results/card", "2026-01-01")
    (tmp_path / "README.md").write_text(PAGE)
    return tmp_path


def publish(root: Path, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(ROOT / "tools/publish.py"), "--root", str(root), *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_writes_tables_and_plots_and_then_has_nothing_to_change(root: Path) -> None:
    assert publish(root, "--check").returncode == 1 and (root / "README.md").read_text() == PAGE
    assert publish(root).returncode == 0
    text = (root / "README.md").read_text()
    shown, _, folded = text.partition("<details>")
    assert f"| [All]{LINK} | device | H100 | 3 | 1.58 | 0.50 |" in shown
    assert f"| `lost` | [suite]{LINK} | device | 2.00 µs | 1.00 µs | 0.50 |" in shown
    assert "1 of 3 rows lose" in shown and "`near`" not in shown and "`near`" in folded
    assert f"| [Some]{LINK} | 0.50 to 0.98 | A reason. |" in text
    assert "Between." in text and "`won`" not in text and "stale" not in text
    assert "in device time, H100" in (root / "docs/plots/all.svg").read_text()
    assert "9.88 ms → 1.23 ms" in (root / "docs/plots/one.svg").read_text()
    assert publish(root, "--check").returncode == 0


def test_a_loop_is_wall_time(root: Path) -> None:
    write_suite(root / "docs/results/card", "2026-01-01", "a suite, loop time")
    assert publish(root).returncode == 0
    text = (root / "README.md").read_text()
    assert "Speed-up in wall time, H100" in text and "device" not in text


def test_it_names_the_older_of_two_files_of_a_suite(root: Path) -> None:
    write_suite(root / "docs/results/another", "2026-02-01")
    result = publish(root)
    assert result.returncode == 2 and result.stderr.endswith("card/suite.json\n")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("\nsuite\n", "\ngone\n", "no such file"),
        ("losses", "wins", "asks for 'wins'"),
        (":won", ":gone", "no such case"),
        (":won", "", "a bar needs one row"),
    ],
)
def test_a_wrong_request_changes_nothing(root: Path, old: str, new: str, words: str) -> None:
    (root / "README.md").write_text(PAGE.replace(old, new))
    result = publish(root)
    assert result.returncode == 2 and words in result.stderr
    assert (root / "README.md").read_text() == PAGE.replace(old, new)
