"""Compiles units in parallel, through a cache that is keyed by content.

The cache lies outside the checkout, so it serves rebuilds, other clones and pip's temporary copies.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from builder import CSRC, BuildError
from builder.toolkit import Toolkit
from builder.units import Unit

BYTES_PER_JOB = 2 << 30
KEEP_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Compiled:
    unit: Unit
    object: Path

    @property
    def log(self) -> Path:
        """What nvcc printed, ptxas's report included."""
        return self.object.with_suffix(".log")


class ObjectCache:
    def __init__(self, toolkit: Toolkit, fallback: Path) -> None:
        self.toolkit = toolkit
        self.folder = _cache_folder(fallback)

    def find(self, unit: Unit) -> Compiled:
        """Where the unit's object is, or will be."""
        key = hashlib.sha256(
            f"{self.toolkit.identity} {unit.flags} {unit.outside_headers}".encode()
        )
        for path in (unit.source, *sorted(unit.inputs() - {unit.source})):
            key.update(hashlib.sha256(path.read_bytes()).digest())
        return Compiled(unit, self.folder / f"{unit.source.stem}-{key.hexdigest()[:24]}.o")

    def holds(self, target: Compiled) -> bool:
        """Also marks the object as used, which keeps it from `prune`."""
        try:
            os.utime(target.object)
            os.utime(target.log)
        except OSError:
            return False
        return True

    def compile(self, targets: list[Compiled]) -> None:
        if not targets:
            return
        pool = ThreadPoolExecutor(job_count())
        try:
            jobs = {pool.submit(self._compile, target): target for target in targets}
            for done, job in enumerate(as_completed(jobs), start=1):
                name = jobs[job].unit.source.name
                print(f"[{done}/{len(jobs)}] {name} ({job.result():.0f} s)", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def prune(self) -> None:
        """Delete what no build has used for a month."""
        for path in (*self.folder.glob("*-*.o"), *self.folder.glob("*-*.log")):
            with contextlib.suppress(OSError):  # another build may be pruning too
                if path.stat().st_mtime < time.time() - KEEP_SECONDS:
                    path.unlink()

    def _compile(self, target: Compiled) -> float:
        start, unit = time.monotonic(), target.unit
        includes = [f"-I{CSRC}", *(f"-isystem={folder}" for folder in unit.include_dirs)]
        # Renamed into place, so that an interrupted or concurrent build sees no half of a file.
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            output, log = Path(folder, "unit.o"), Path(folder, "unit.log")
            command = [*self.toolkit.command, *unit.flags, *includes, "-c", str(unit.source)]
            result = subprocess.run(
                [*command, "-o", str(output)], capture_output=True, text=True, check=False
            )
            text = result.stdout + result.stderr
            if result.returncode:
                hint = "\nMemory may have run out: lower MAX_JOBS." if "Killed" in text else ""
                raise BuildError(f"{unit.source} did not compile:\n{text[:20000]}{hint}")
            if self.find(unit) != target:
                raise BuildError(f"{unit.source} or a header changed meanwhile. Build again.")
            if "warning" in text:
                print(text, flush=True)
            log.write_text(text)
            shutil.move(log, target.log)
            shutil.move(output, target.object)
        return time.monotonic() - start


def job_count() -> int:
    """MAX_JOBS, or as many compilers as there are cores and memory for."""
    if text := os.environ.get("MAX_JOBS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise BuildError(f"MAX_JOBS is {text!r}; it takes a whole number from 1 up")
        return int(text)
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // BYTES_PER_JOB))


def _free_memory() -> int:
    """What the system has available, or a container's limit if that is less."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields.get("MemAvailable", fields["MemFree"]).split()[0]) * 1024]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def _cache_folder(fallback: Path) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("CUDAKERN_BUILD_CACHE") or Path(home, "cudakern", "objects"))
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        print(f"cudakern: cannot write to {folder}, so objects are kept in {fallback}")
        folder = fallback
        folder.mkdir(parents=True, exist_ok=True)
    return folder
