"""Which files a request compiles, with which flags, and what each depends on."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder import CSRC, GENERATED, ROOT, BuildError
from builder.request import Request

FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-Xptxas=-v",
    "-Xfatbin=-compress-all",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing,-Wall,-Wno-psabi",
)
# Their sources are part of every build, like the core's.
SKELETONS = (CSRC / "pairwise", CSRC / "sm80", CSRC / "sm90")


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: tuple[str, ...]
    op: str | None = None
    """None for the core and the skeletons, which the families share."""
    tuned: bool = False
    outside_headers: str = ""
    """The versions of any headers that it takes from elsewhere than CUDA and CUTLASS."""
    include_dirs: tuple[str, ...] = ()

    def inputs(self) -> set[Path]:
        """The source, and the project's headers that it includes, directly or not."""
        found, pending = {self.source}, [self.source]
        while pending:
            for name in re.findall(rb'^#\s*include "(.+?)"', pending.pop().read_bytes(), re.M):
                if (header := CSRC / name.decode()).is_file() and header not in found:
                    found.add(header)
                    pending.append(header)
        return found


def manifest() -> list[dict[str, Any]]:
    return list(json.loads((GENERATED / "manifest.json").read_text())["files"])


def known_ops() -> dict[str, list[str]]:
    """Each family, with the others that must be built along with it."""
    return dict(json.loads((GENERATED / "manifest.json").read_text())["needs"])


def portable_flags(request: Request) -> tuple[str, ...]:
    flags = list(FLAGS)
    for target in request.architectures:
        virtual = f"compute_{target.capability}"
        flags.append(f"-gencode=arch={virtual},code=sm_{target.capability}")
        if target.ptx:
            flags.append(f"-gencode=arch={virtual},code={virtual}")
    return tuple(flags)


def kernel_units(request: Request) -> list[Unit]:
    """The generated files, each family's hand-written sources, the core and the skeletons."""
    flags = {"portable": portable_flags(request)}
    for target in request.architectures:  # the "a" targets have wgmma and setmaxnreg
        code = f"-gencode=arch=compute_{target.capability}a,code=sm_{target.capability}a"
        flags[f"sm{target.capability}"] = (*FLAGS, code)

    def unit_of(source: Path, architecture: str, op: str | None, tuned: bool = False) -> Unit:
        return Unit(source, flags[architecture] if source.suffix == ".cu" else FLAGS, op, tuned)

    units = [
        unit_of(GENERATED / entry["path"], entry["architecture"], entry["op"], entry["tuned"])
        for entry in manifest()
        if entry["op"] in request.ops
        and entry["architecture"] in flags
        and (entry["starter"] or not request.starter)
    ]
    for folder in (*(CSRC / op for op in request.ops), CSRC / "core", *SKELETONS):
        op = folder.name if folder.name in request.ops else None
        sources = *sorted(folder.glob("*.cu")), *sorted(folder.glob("*.cpp"))
        units += [unit_of(source, "portable", op) for source in sources]
    return [*units, Unit(GENERATED / "registry.cpp", FLAGS)]


def check_traits(op: str) -> None:
    """The registry's symbol is weak, so a family without it would link, and read as not built."""
    sources = *(CSRC / op).glob("*.cu"), *(CSRC / op).glob("*.cpp")
    texts = (source.read_text(encoding="utf-8") for source in sources)
    if not any(f"namespace cudakern::{op} " in text and "Traits traits(" in text for text in texts):
        raise BuildError(
            f"No .cpp or .cu file in cudakern/csrc/{op} defines `Traits traits(const Problem&)` "
            f"in `namespace cudakern::{op}`. See docs/adding-a-kernel.md."
        )


def file_digests(paths: Iterable[Path]) -> dict[str, str]:
    """SHA-256 by path from the root. cudakern/native.py checks these against the disk."""
    return {
        path.relative_to(ROOT).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(paths)
    }


def family_digest(units: Collection[Unit], op: str) -> str:
    """Changes when this family's built code does, and not when another family's does."""
    inputs = {path for unit in units if unit.op == op for path in unit.inputs()}
    stems = {path.with_suffix("") for path in inputs if path.parent in SKELETONS}
    shared = [unit for unit in units if unit.source.with_suffix("") in stems]
    inputs = inputs.union(*(unit.inputs() for unit in shared))
    return hashlib.sha256(json.dumps(file_digests(inputs)).encode()).hexdigest()[:16]
