"""Rewrites the docs' tables and plots from the results in docs/results/.

A page asks for one with a comment, and gets it between that and `<!-- end -->`:

    <!-- summary gemm.svg
    gemm
    conv:wgrad  A label, in the place of the suite's own  A note, for the kinds that show one
    -->

The first line has one of `_KINDS`, and the name of a plot if one is wanted. Each further line names
a suite, whichever card's folder holds it, or several with a *. An expression after a colon keeps
only the cases that it matches. Two spaces separate the fields.
"""

import argparse
import json
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]

_BLOCK = re.compile(r"(<!-- (\w+) ?(\S*)\n(.*?)-->\n).*?<!-- end -->", re.DOTALL)
_UNITS = {"s": 1e6, "ms": 1e3, "µs": 1}
_VERSIONS = {"torch": "PyTorch", "nvcc": "nvcc", "cudnn": "cuDNN", "cuequivariance_torch": "cuEq"}
_WIN, _DRAW, _LOSS = "#2a78b5", "#9a9a9a", "#d1603d"
_MARGIN = 0.05
"""A ratio this close to 1 is a draw: a row moves as much from run to run."""


class Result(NamedTuple):
    """The rows of one file that a line asks for."""

    suite: str
    path: str
    """From the page."""
    label: str
    note: str
    rows: list[Row]
    fields: dict[str, Any]

    @property
    def link(self) -> str:
        return f"[{self.label}]({self.path})"

    @property
    def card(self) -> str:
        return str(self.fields["gpu"].removeprefix("NVIDIA ").split()[0])

    @property
    def clock(self) -> str:
        """Device time, unless the suite's description says otherwise."""
        return "wall" if re.search(r"wall time|\bloop\b", self.fields["suite"]) else "device"

    @property
    def ratios(self) -> list[float]:
        return [row["ratio"] for row in self.rows]


def summary(results: Sequence[Result]) -> list[str]:
    return _table(
        ["Suite", "Time", "Card", "Rows", "Geometric mean", "Lowest"],
        [
            [
                x.link,
                x.clock,
                x.card,
                len(x.rows),
                statistics.geometric_mean(x.ratios),
                min(x.ratios),
            ]
            for x in results
        ],
    )


def gains(results: Sequence[Result]) -> list[str]:
    """The range of each line's ratios, beside its note."""
    return _table(
        ["Workload", f"Speed-up in {_conditions(results)}", "Why"],
        [[x.link, _span(x.ratios), x.note] for x in results],
    )


def memory(results: Sequence[Result]) -> list[str]:
    def share(row: Row) -> float:
        return float(row.get("share_of_peer") or row["memory"] / row["peer_memory"])

    return _table(
        ["Suite", "Our peak memory over the peer's"],
        [[x.link, _span(map(share, x.rows))] for x in results],
    )


def bandwidth(results: Sequence[Result]) -> list[str]:
    return _table(
        ["Cases", "Share of a copy's bandwidth", f"Ratio in {_conditions(results)}"],
        [[x.link, _span(row["share_of_copy"] for row in x.rows), _span(x.ratios)] for x in results],
    )


def rows(results: Sequence[Result]) -> list[str]:
    return _rows_table([(each, row) for each in results for row in each.rows])


def losses(results: Sequence[Result]) -> list[str]:
    """The rows on which the peer is faster, worst first. Near draws are folded away."""
    found = [(each, row) for each in results for row in each.rows if "ratio" in row]
    lost = sorted((x for x in found if x[1]["ratio"] < 1), key=lambda x: x[1]["ratio"])
    clear = [x for x in lost if x[1]["ratio"] < 1 - _MARGIN]
    lines = [f"{len(clear)} of {len(found)} rows lose by more than {_MARGIN:.0%}."]
    if clear:
        lines += ["", *_rows_table(clear)]
    if near := lost[len(clear) :]:
        title = f"<details><summary>{len(near)} more lose by less.</summary>"
        lines += ["", title, "", *_rows_table(near), "", "</details>"]
    return lines


def versions(results: Sequence[Result]) -> list[str]:
    cards = defaultdict(list)
    for each in results:
        cards[each.fields["gpu"]].append(each.fields)

    def line(gpu: str, files: Sequence[Row]) -> list[object]:
        dates = sorted({each["date"] for each in files})
        packages = [
            f"{word} {' and '.join(sorted(found))}"
            for key, word in _VERSIONS.items()
            if (found := {str(each[key]) for each in files if key in each})
        ]
        when = " to ".join(dict.fromkeys((dates[0], dates[-1])))
        return [gpu, len(files), when, ", ".join(packages)]

    return _table(["Card", "Suites", "Measured", "With"], [line(*x) for x in cards.items()])


def bars(results: Sequence[Result]) -> list[str]:
    """Only a plot, with a bar for each line."""
    for each in results:
        if len(each.rows) != 1:
            raise ValueError(f"a bar needs one row, and {each.label!r} has {len(each.rows)}")
    return []


_KINDS = {x.__name__: x for x in (summary, gains, memory, bandwidth, rows, losses, versions, bars)}


def draw(path: Path, kind: str, results: Sequence[Result]) -> None:
    paint, height = (_draw_bars, 0.25) if kind == "bars" else (_draw_strips, 0.34)
    figure = Figure(figsize=(8.5, 0.7 + height * len(results)), layout="constrained")
    axes = figure.subplots()
    figure.supxlabel(paint(axes, results), fontsize=10)
    axes.axvline(1, color="black", linewidth=0.8)
    is_mixed = len({each.clock for each in results}) > 1
    labels = [x.label.replace("`", "") + f" ({x.clock})" * is_mixed for x in results]
    axes.set_yticks(range(len(results)), labels)
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cudakern"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_bars(axes: Axes, results: Sequence[Result]) -> str:
    """Each ratio with its two times. Returns the caption."""
    found = [each.rows[0] for each in results]
    ratios = [row["ratio"] for row in found]
    axes.barh(range(len(found)), ratios, height=0.72, color=[_colour(x) for x in ratios])
    for place, row in enumerate(found):
        text = f"  {row['ratio']:.2f}    {_time(row['peer_us'])} → {_time(row['us'])}"
        axes.text(max(row["ratio"], 1), place, text, va="center", fontsize=9)
    axes.set_xlim(0, 1.5 * max(*ratios, 1))
    axes.set_xticks(range(int(max(*ratios, 1)) + 2))
    return f"Speed-up of whole programs in {_conditions(results)}"


def _draw_strips(axes: Axes, results: Sequence[Result]) -> str:
    """A dot for each row, and a bar at each line's geometric mean. Returns the caption."""
    for place, each in enumerate(results):
        spread = [place + (index * 0.618 % 1 - 0.5) / 2 for index in range(len(each.rows))]
        colours = [_colour(ratio) for ratio in each.ratios]
        axes.scatter(each.ratios, spread, s=14, c=colours, alpha=0.8, linewidths=0)
        mean = statistics.geometric_mean(each.ratios)
        axes.plot([mean, mean], [place - 0.36, place + 0.36], color="black", linewidth=2)
    everything = [1, *(ratio for each in results for ratio in each.ratios)]
    ticks = [0.25, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 4, 6, 10, 15]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(min(everything) / 1.1, max(everything) * 1.1)
    return f"Speed-up in {_conditions(results)}. A dot is a row, and a bar their geometric mean."


def published(page: Path, docs: Path, draws: bool) -> str:
    """The page's text, with each block made again."""

    def block(match: re.Match[str]) -> str:
        comment, kind, plot, names = match.groups()
        if kind not in _KINDS:
            raise ValueError(f"{page.name} asks for {kind!r}; there are {', '.join(_KINDS)}")
        results = [each for line in names.splitlines() for each in _results(line, page, docs)]
        parts = ["\n".join(_KINDS[kind](results))]
        if plot:
            path = docs / "plots" / plot
            text = f"Speed-ups in {_conditions(results)}"
            parts.insert(0, f"![{text}]({os.path.relpath(path, page.parent)})")
            if draws:
                draw(path, kind, results)
        return comment + "\n" + "\n\n".join([*filter(None, parts), "<!-- end -->"])

    return _BLOCK.sub(block, page.read_text())


def _results(line: str, page: Path, docs: Path) -> list[Result]:
    request, label, note = [*line.split("  ", 2), "", ""][:3]
    pattern, _, cases = request.partition(":")
    found: dict[str, Result] = {}
    for path in sorted(docs.glob(f"results/*/{pattern}.json")):
        if "rows" not in (fields := json.loads(path.read_text())):
            continue  # a check's
        if path.stem in found:
            older = min(docs.glob(f"results/*/{path.name}"), key=_date)
            raise ValueError(f"{path.stem} has a file for two cards; delete the older, {older}")
        if not (kept := [row for row in fields["rows"] if re.search(cases, row["case"])]):
            raise ValueError(f"{page.name} asks for {request}, and {path.name} has no such case")
        link = os.path.relpath(path, page.parent)
        found[path.stem] = Result(path.stem, link, label or fields["suite"], note, kept, fields)
    if not found:
        raise ValueError(f"{page.name} asks for {pattern}, and docs/results has no such file")
    return list(found.values())


def _date(path: Path) -> str:
    return str(json.loads(path.read_text())["date"])


def _conditions(results: Sequence[Result]) -> str:
    clocks = " or ".join(sorted({each.clock for each in results}))
    return f"{clocks} time, {' and '.join(sorted({each.card for each in results}))}"


def _colour(ratio: float) -> str:
    return _DRAW if abs(ratio - 1) <= _MARGIN else _WIN if ratio > 1 else _LOSS


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(_cell(float(x)) for x in (ordered[0], ordered[-1])))


def _time(microseconds: float) -> str:
    unit = next((name for name, size in _UNITS.items() if microseconds >= size), "µs")
    return f"{_cell(microseconds / _UNITS[unit])} {unit}"


def _rows_table(found: Sequence[tuple[Result, Row]]) -> list[str]:
    return _table(
        ["Case", "Suite", "Time", "Ours", "Peer", "Ratio"],
        [
            [
                f"`{row['case']}`",
                f"[{each.suite}]({each.path})",
                each.clock,
                _time(row["us"]),
                _time(row["peer_us"]),
                row["ratio"],
            ]
            for each, row in found
        ],
    )


def _table(headings: Sequence[str], lines: Sequence[Sequence[object]]) -> list[str]:
    rule = "|".join("---" if isinstance(cell, str) else "--:" for cell in lines[0])
    head, *body = (f"| {' | '.join(map(_cell, line))} |" for line in (headings, *lines))
    return [head, f"|{rule}|", *body]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "" if value is None else str(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--check", action="store_true", help="only say which tables are stale")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parent.parent)
    options = parser.parse_args()
    docs, draws = options.root / "docs", not options.check
    try:
        pages = [options.root / "README.md", *sorted(docs.glob("*.md"))]
        texts = {page: published(page, docs, draws) for page in pages}
    except ValueError as error:
        parser.error(str(error))
    stale = [page for page, text in texts.items() if text != page.read_text()]
    for page in stale:
        if options.check:
            print(f"{page.name} differs from the results. Run `make docs`.")
        else:
            page.write_text(texts[page])
    return options.check and bool(stale)


if __name__ == "__main__":
    sys.exit(main())
