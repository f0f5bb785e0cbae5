"""Compiles `cudakern/csrc/` and `generated/`: `cudakern._C` for `setup.py`, and the C library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "cudakern" / "csrc"
GENERATED = ROOT / "generated"


class BuildError(Exception):
    """A build that cannot go on. The message says what to do."""
