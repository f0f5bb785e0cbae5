"""What this user has measured: in memory, and on disk as one small file a key."""

import contextlib
import hashlib
import logging
import os
from collections import OrderedDict
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from cudakern import native
from cudakern.selection import files
from cudakern.selection.choice import Choice
from cudakern.selection.query import Key

_log = logging.getLogger("cudakern")
_Value = TypeVar("_Value")


class Bounded(OrderedDict[object, _Value], Generic[_Value]):
    """A dictionary that drops its oldest entry when full. A hit costs no more than a dict's."""

    CAPACITY = 4096

    def put(self, key: object, value: _Value) -> None:
        self[key] = value
        if len(self) > self.CAPACITY:
            with contextlib.suppress(KeyError):  # another thread has just cleared it
                self.popitem(last=False)


class Entry(NamedTuple):
    choice: Choice
    mode: str
    """The tuning mode that found it: "auto" or "full"."""
    source: str
    """"measured" in this process, or read from the disk's "cache"."""


memory: Bounded[Entry] = Bounded()


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("CUDAKERN_CACHE_DIR") or f"{home}/cudakern"))


def path_of(key: Key) -> Path:
    """A family's digest names its folder, so a rebuild voids that family's entries alone."""
    name = hashlib.sha256(repr(tuple(key)).encode()).hexdigest()[:32]
    build = f"{key.op}-{native.build().digests[key.op]}"
    return folder() / f"tuning-v{files.FORMAT_VERSION}" / build / f"{name}.json"


def load(key: Key) -> Entry | None:
    if entry := memory.get(key):
        return entry
    fields = files.read(path_of(key))
    if not fields or any(fields.get(name) != value for name, value in _identity(key).items()):
        return None
    try:
        entry = Entry(Choice.parse(fields.get("choice")), str(fields.get("mode")), "cache")
    except ValueError:
        return None
    memory.put(key, entry)
    return entry


def store(key: Key, choice: Choice, mode: str) -> None:
    memory.put(key, Entry(choice, mode, "measured"))
    try:
        files.write(path_of(key), {**_identity(key), "choice": str(choice), "mode": mode})
    except OSError as error:
        _log.info("a tuning result lasts only for this process: %s", error)


def _identity(key: Key) -> dict[str, str]:
    return {**key._asdict(), "digest": native.build().digests[key.op]}
