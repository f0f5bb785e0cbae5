"""Rewrites the docs' tables and plots from the results in docs/results/.

A page asks for one with a comment, and gets it between that and `<!-- end -->`:

    <!-- summary gemm.svg
    h100/gemm
    h100/conv  A label, in the place of the suite's own
    -->

`summary` has a line for each suite, and a plot if one is named. `rows` has all their rows, `losses`
those on which the peer is faster, and `versions` what they were measured on.
"""

import argparse
import json
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

Row = dict[str, Any]

_BLOCK = re.compile(r"(<!-- (\w+) ?(\S*)\n(.*?)-->\n).*?<!-- end -->", re.DOTALL)
_HEADINGS = {
    "us": "Ours, {unit}",
    "peer_us": "Peer, {unit}",
    "floor_us": "Floor, {unit}",
    "ratio": "Ratio",
    "cublaslt_fused_ratio": "Against cuBLASLt's fused form",
    "cudnn_fused_ratio": "Against cuDNN's fused form",
    "compiled_ratio": "Against `torch.compile`",
    "loop_ratio": "In loop time",
    "loop_compiled_ratio": "The same against `torch.compile`",
    "share_of_copy": "Share of a copy's bandwidth",
    "host_us": "Our host time, {unit}",
    "memory": "Our memory",
    "peer_memory": "Peer's memory",
    "share_of_peer": "Share of the peer's memory",
}
_UNITS = {"s": 1e6, "ms": 1e3, "µs": 1}
_VERSIONS = {"torch": "PyTorch", "nvcc": "nvcc", "cudnn": "cuDNN", "cuequivariance_torch": "cuEq"}
_WIN, _LOSS = "#2a78b5", "#d1603d"


class Result(NamedTuple):
    label: str
    link: str
    fields: dict[str, Any]

    @property
    def ratios(self) -> list[float]:
        return [row["ratio"] for row in self.fields["rows"] if "ratio" in row]


def summary(results: Sequence[Result]) -> list[str]:
    return _table(
        ["Suite", "What", "Rows", "Geometric mean", "Lowest"],
        [
            [x.link, x.label, len(x.ratios), statistics.geometric_mean(x.ratios), min(x.ratios)]
            for x in results
        ],
    )


def rows(results: Sequence[Result]) -> list[str]:
    found = [row for each in results for row in each.fields["rows"]]
    return [f"From {', '.join(each.link for each in results)}:", "", *_rows_table(found)]


def losses(results: Sequence[Result]) -> list[str]:
    found = [row for each in results for row in each.fields["rows"] if row["ratio"] < 1]
    return _rows_table(sorted(found, key=lambda row: row["ratio"])) if found else ["None."]


def versions(results: Sequence[Result]) -> list[str]:
    groups = defaultdict(list)
    for each in results:
        fields = each.fields
        ran = [row.get("variant", "") for row in fields["rows"]]
        ops = [op for op in fields["digests"] if any(name.startswith(op) for name in ran)]
        digests = [f"{op} `{fields['digests'][op]}`" for op in ops or fields["digests"]]
        packages = [f"{word} {fields[key]}" for key, word in _VERSIONS.items() if key in fields]
        groups[fields["gpu"], fields["date"], ", ".join(packages), ", ".join(digests)].append(each)
    return _table(
        ["Card", "Date", "Versions", "Kernels' digest", "Suites"],
        [[*key, ", ".join(each.link for each in group)] for key, group in groups.items()],
    )


def draw(path: Path, results: Sequence[Result]) -> None:
    """A strip for each suite, with a dot for each row and a bar at their geometric mean."""
    figure = Figure(figsize=(8.5, 0.9 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    for place, each in enumerate(results):
        spread = [place + (index * 0.618 % 1 - 0.5) / 2 for index in range(len(each.ratios))]
        colours = [_WIN if ratio >= 1 else _LOSS for ratio in each.ratios]
        axes.scatter(each.ratios, spread, s=14, c=colours, alpha=0.75, linewidths=0)
        mean = statistics.geometric_mean(each.ratios)
        axes.plot([mean, mean], [place - 0.36, place + 0.36], color="black", linewidth=2)
    everything = [1, *(ratio for each in results for ratio in each.ratios)]
    ticks = [0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 10, 15]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(min(everything) / 1.1, max(everything) * 1.1)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(results)), [each.label.replace("`", "") for each in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    cards = " and ".join(dict.fromkeys(each.fields["gpu"] for each in results))
    figure.supxlabel(f"Peer's time / ours, on {cards}. A bar is a geometric mean.", fontsize=10)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cudakern"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


_KINDS = {each.__name__: each for each in (summary, rows, losses, versions)}


def published(page: Path, docs: Path, on_plot: Callable[[Path, list[Result]], None]) -> str:
    """The page's text, with each block made again."""

    def block(match: re.Match[str]) -> str:
        comment, kind, plot, names = match.groups()
        if kind not in _KINDS:
            raise ValueError(f"{page.name} asks for {kind!r}; there are {', '.join(_KINDS)}")
        results = [each for line in names.splitlines() for each in _results(line, page, docs)]
        lines = _KINDS[kind](results)
        if plot:
            on_plot(path := docs / "plots" / plot, results)
            lines = [f"![Each row's ratio]({os.path.relpath(path, page.parent)})", "", *lines]
        return comment + "\n".join(["", *lines, "", "<!-- end -->"])

    return _BLOCK.sub(block, page.read_text())


def _results(line: str, page: Path, docs: Path) -> Iterable[Result]:
    """A name may hold a *."""
    pattern, _, label = line.partition(" ")
    if not (paths := sorted(docs.glob(f"results/{pattern}.json"))):
        raise ValueError(f"{page.name} asks for {pattern}, and docs/results has no such file")
    for path in paths:
        if "rows" in (fields := json.loads(path.read_text())):
            name = f"{path.parent.name}/{path.stem}"
            link = f"[`{name}`]({os.path.relpath(path, page.parent)})"
            yield Result(label.strip() or fields["suite"], link, fields)


def _rows_table(found: Sequence[Row]) -> list[str]:
    columns = [key for key in _HEADINGS if any(row.get(key) is not None for row in found)]
    least = min(row.get("us", 1) for row in found)
    unit = next((name for name, size in _UNITS.items() if least >= size), "µs")

    def cell(row: Row, key: str) -> object:
        is_time = "{unit}" in _HEADINGS[key] and row.get(key) is not None
        return row[key] / _UNITS[unit] if is_time else row.get(key)

    lines = [[f"`{row['case']}`", *(cell(row, key) for key in columns)] for row in found]
    return _table(["Case", *(_HEADINGS[key].format(unit=unit) for key in columns)], lines)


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
    docs, on_plot = options.root / "docs", (lambda *_: None) if options.check else draw
    try:
        pages = [options.root / "README.md", *sorted(docs.glob("*.md"))]
        texts = {page: published(page, docs, on_plot) for page in pages}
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
