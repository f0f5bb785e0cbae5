"""Compares `generated/` with what it should hold, and brings it up to date."""

import difflib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Change:
    path: Path
    old: str | None
    """None if the file is missing."""
    new: str | None
    """None if no template makes the file."""

    @property
    def kind(self) -> str:
        return "missing" if self.old is None else "extra" if self.new is None else "stale"

    def diff(self, label: str) -> str:
        old, new = ((text or "").splitlines(keepends=True) for text in (self.old, self.new))
        lines = difflib.unified_diff(old, new, f"{label} (on disk)", f"{label} (from templates)")
        return "".join(line if line.endswith("\n") else line + "\n" for line in lines)

    def apply(self) -> None:
        if self.new is None:
            self.path.unlink()
            if not any(self.path.parent.iterdir()):
                self.path.parent.rmdir()
        else:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(self.new.encode())


def changes(generated: Path, files: dict[str, str]) -> list[Change]:
    """What differs, by path. Bytes are compared, so changed line endings count."""
    wanted = {generated / name: text for name, text in files.items()}
    found = {
        path: path.read_bytes().decode(errors="replace")
        for path in generated.rglob("*")
        if path.is_file()
    }
    return [
        Change(path, found.get(path), wanted.get(path))
        for path in sorted(wanted.keys() | found.keys())
        if found.get(path) != wanted.get(path)
    ]
