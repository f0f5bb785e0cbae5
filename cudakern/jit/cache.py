"""The disk cache of compiled programs, with one file for each.

Finding the compiler takes longer than all else that a cached kernel needs. So a file's name leaves
the compiler and the headers out. The file lists them, and is a miss once one of them has changed.
"""

import base64
import hashlib
import json
import logging
import os
from pathlib import Path

from cudakern import native
from cudakern.jit import compiler, includes, toolchain
from cudakern.jit.program import Binary, Program
from cudakern.selection import files
from cudakern.selection.cache import folder

FORMAT_VERSION = 1

_log = logging.getLogger("cudakern")


def compiled(program: Program, capability: int) -> Binary:
    key = _digest([program, program.flags(capability), toolchain.search_inputs()])
    path = folder() / f"kernels-v{FORMAT_VERSION}" / f"{key[:32]}.json"
    if binary := _load(path, key):
        return binary
    # These are read first, so that an edit during the compilation invalidates the entry.
    headers = includes.digests(program)
    installed = {str(marker): _stamp(str(marker)) for marker in toolchain.find().markers}
    binary = compiler.compile_program(program, capability)
    if headers is not None:
        entry = binary._asdict() | {"key": key, "installed": installed, "headers": headers}
        entry["cubin"] = base64.b64encode(binary.cubin).decode()
        try:
            files.write(path, {"checksum": _digest(entry), "entry": entry})
        except OSError as error:
            _log.info("a compiled kernel lasts only for this process: %s", error)
    return binary


def _load(path: Path, key: str) -> Binary | None:
    """The driver trusts a cubin, and a damaged one could crash it; hence the checksum."""
    fields = files.read(path) or {}
    entry = fields.get("entry")
    if not isinstance(entry, dict) or entry.get("key") != key:
        return None
    if fields.get("checksum") != _digest(entry):
        return None
    for group, read in (("installed", _stamp), ("headers", native.digest)):
        if any(read(name) != stored for name, stored in entry[group].items()):
            return None
    return Binary(base64.b64decode(entry["cubin"]), entry["symbols"], entry["signatures"])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _stamp(path: str) -> str | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}"
