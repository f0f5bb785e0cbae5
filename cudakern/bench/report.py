"""Writes a benchmark's rows as a table, as JSON and as a plot."""

import datetime
import json
import platform
from collections.abc import Sequence
from pathlib import Path

import torch

from cudakern import __version__, native
from cudakern.bench.speed import Row

# The columns that a table shows, with their formats. The JSON has them all.
_FORMATS = {
    "case": "",
    "us": ".1f",
    "peer_us": ".1f",
    "ratio": ".3f",
    "cublaslt_fused_ratio": ".3f",
    "cudnn_fused_ratio": ".3f",
    "compiled_ratio": ".3f",
    "loop_us": ".1f",
    "loop_peer_us": ".1f",
    "loop_ratio": ".3f",
    "loop_compiled_ratio": ".3f",
    "floor_us": ".1f",
    "copy_gb_per_s": ".0f",
    "share_of_copy": ".3f",
    "host_us": ".1f",
    "memory": ".2f",
    "peer_memory": ".2f",
    "mib": ".0f",
    "share_of_peer": ".3f",
    "share_of_whole": ".3f",
    "error": ".1e",
    "share_of_tolerance": ".2f",
    "accurate": "",
    "variant": "",
    "best_us": ".1f",
    "auto_over_best": ".3f",
    "model_over_best": ".3f",
    "first_call_ms": ".0f",
    "from_cache_ms": ".0f",
    "allowed_ms": ".0f",
    "auto": "",
}


def provenance() -> Row:
    """What a result was measured on."""
    build, ordinal = native.build(), torch.cuda.current_device()
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": torch.cuda.get_device_name(ordinal),
        "driver_cuda": native.core.device_properties(ordinal)["driver_version"],
        "cudakern": __version__,
        "digests": build.digests,
        "variants": "starter" if build.starter else "all",
        "architectures": build.targets,
        "nvcc": build.nvcc,
        "cutlass": build.cutlass,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
        "python": platform.python_version(),
    }


def table(rows: Sequence[Row]) -> str:
    columns = [name for name in _FORMATS if any(name in row for row in rows)]
    lines = [columns, *([_cell(name, row.get(name)) for name in columns] for row in rows)]
    layout = "  ".join(
        f"{{:{'>' if _FORMATS[name] else '<'}{max(len(line[i]) for line in lines)}}}"
        for i, name in enumerate(columns)
    )
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def write_json(path: Path, about: str, rows: Sequence[Row], summary: Row, versions: Row) -> None:
    """One row per line, so that a new run reads well as a diff."""
    facts = {"suite": about, **provenance(), **versions, "summary": _rounded(summary)}
    head = json.dumps(facts, indent=1)
    body = ",\n".join(f"  {json.dumps(_rounded(row))}" for row in rows)
    path.write_text(f'{head[:-2]},\n "rows": [\n{body}\n ]\n}}\n')


def write_plot(path: Path, title: str, rows: Sequence[Row], column: str) -> None:
    """Bars that start from 1, where we equal the peer or the best variant."""
    from matplotlib.figure import Figure  # noqa: PLC0415  # an optional dependency

    figure = Figure(figsize=(8, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), [row[column] - 1 for row in rows], left=1)
    axes.bar_label(bars, [f"{row[column]:.2f}" for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.15, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel("peer's time / ours" if column == "ratio" else column.replace("_", " "))
    axes.set_title(title, fontsize=10)
    figure.savefig(path)


def _cell(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return "-" if value is None else format(value, _FORMATS[name])


def _rounded(row: Row) -> Row:
    return {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in row.items()}
