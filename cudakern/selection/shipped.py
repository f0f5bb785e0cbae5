"""The tables that come with the package: one file for each op and GPU.

They hold names, not indices, and no digest is compared, so they stay usable when a tile is added.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from cudakern.selection import files
from cudakern.selection.choice import Choice
from cudakern.selection.query import Key

FOLDER = Path(__file__).resolve().parent / "tables"


def load(key: Key) -> Choice | None:
    with contextlib.suppress(ValueError):
        return Choice.parse(_choices(_path_of(key)).get(key.problem))
    return None


def rewrite(choices: Mapping[Key, Choice]) -> list[Path]:
    """Put these choices into their tables, and keep the tables' other entries."""
    tables: dict[Path, dict[Key, Choice]] = defaultdict(dict)
    for key, choice in choices.items():
        tables[_path_of(key)][key] = choice
    for path, new in tables.items():
        entries = _choices(path) | {key.problem: str(choice) for key, choice in new.items()}
        op, gpu, _ = next(iter(new))
        files.write(path, {"op": op, "gpu": gpu, "choices": dict(sorted(entries.items()))})
    _choices.cache_clear()
    return list(tables)


def _path_of(key: Key) -> Path:
    return FOLDER / f"{key.op}-{re.sub('[^a-z0-9]+', '-', key.gpu.lower())}.json"


@functools.lru_cache(maxsize=64)
def _choices(path: Path) -> dict[str, object]:
    choices = (files.read(path) or {}).get("choices")
    return choices if isinstance(choices, dict) else {}
