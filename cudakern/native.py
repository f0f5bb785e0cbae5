"""The compiled extension: what it holds, and what to tell a user when it cannot serve a call."""

import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

try:
    import cudakern._C as core
except ImportError as error:
    LOAD_ERROR: ImportError | None = error
else:
    LOAD_ERROR = None

__all__ = ["LOAD_ERROR", "Build", "build", "core", "rebuild_command", "require"]

CHECKOUT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Build:
    """What builder/record.py wrote into the extension."""

    architectures: list[tuple[int, bool]]
    """Each compute capability, as 90 for 9.0, and whether its PTX is embedded too."""
    starter: bool
    nvcc: str
    cutlass: str
    digests: dict[str, str]
    """For each op that was built, a digest of its sources."""
    sources: dict[str, str]
    tuned_kernels: dict[str, dict[str, int]]

    @property
    def targets(self) -> str:
        """The architectures, as CUDAKERN_ARCHS spells them."""
        return " ".join(f"{number / 10}{'+PTX' * ptx}" for number, ptx in self.architectures)

    def runs_on(self, capability: int) -> bool:
        return any(
            built <= capability and (ptx or built // 10 == capability // 10)
            for built, ptx in self.architectures
        )

    def changed_sources(self, checkout: Path) -> list[str]:
        """The files that differ from those compiled. An installed package has none to compare."""
        if not (checkout / "generated" / "manifest.json").is_file():
            return []
        return [name for name, digest in self.sources.items() if _digest(checkout / name) != digest]


@functools.cache
def build() -> Build:
    """The loaded extension's description. Raises if there is none, or if it is out of date."""
    if LOAD_ERROR is not None:
        raise RuntimeError(
            f"cudakern's kernels are not built for this Python ({LOAD_ERROR}). "
            f"Run {rebuild_command('CUDAKERN_ARCHS=all')}."
        )
    record = Build(**json.loads(core.build_record()))
    if changed := record.changed_sources(CHECKOUT):
        raise RuntimeError(
            f"cudakern's extension is older than its sources: {changed[0]} has changed. "
            f"Run {rebuild_command()}."
        )
    return record


def require(op: str, gpu: str, capability: int) -> None:
    """Raise unless this build has `op` for this GPU."""
    record = build()
    if op not in record.digests:
        ops = ",".join(sorted([*record.digests, op]))
        raise RuntimeError(
            f"cudakern was built without {op}. Run {rebuild_command(f'CUDAKERN_OPS={ops}')}."
        )
    if capability < 80:
        raise RuntimeError(
            f"{gpu} has compute capability {capability / 10}, and cudakern needs 8.0 or later."
        )
    if not record.runs_on(capability):
        raise RuntimeError(
            f"cudakern was built for compute capability {record.targets}, and {gpu} has "
            f"{capability / 10}. Run {rebuild_command(f'CUDAKERN_ARCHS={capability / 10}')}."
        )


def rebuild_command(setting: str = "") -> str:
    prefix = f"{setting} " if setting else ""
    if (CHECKOUT / "generated" / "manifest.json").is_file():
        return f"`{prefix}python setup.py build_ext --inplace` in {CHECKOUT}"
    return f"`{prefix}pip install .` in a clone of cudakern"


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
