"""Reading and writing tuning files, which other processes share and anything may have damaged."""

import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_MOST_BYTES = 16 << 20


def read(path: Path) -> dict[str, Any] | None:
    """The file's fields, or None unless it is whole and of this version."""
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return None
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and fields.get("version") == FORMAT_VERSION else None


def write(path: Path, fields: dict[str, Any]) -> None:
    """Replace the file in one step, so that no reader sees a part of it. Raises `OSError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_text(json.dumps({"version": FORMAT_VERSION, **fields}, indent=1) + "\n")
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
