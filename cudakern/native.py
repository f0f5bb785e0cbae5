"""The compiled extension: what it holds, and what to tell a user when it cannot serve a call."""

import ctypes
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
_OLDEST, _HOPPER = 80, 90
_FIRST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA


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

    @property
    def cuda(self) -> tuple[int, int]:
        major, minor, *_ = self.nvcc.split(".")
        return int(major), int(minor)

    def has_machine_code(self, capability: int) -> bool:
        return any(capability // 10 * 10 <= built <= capability for built, _ in self.architectures)

    def needs_ptx(self, capability: int) -> bool:
        """Whether such a GPU runs this build only once its driver has compiled the PTX."""
        return self.runs_on(capability) and not self.has_machine_code(capability)

    def runs_on(self, capability: int) -> bool:
        has_ptx = any(ptx and built <= capability for built, ptx in self.architectures)
        return has_ptx or self.has_machine_code(capability)

    def changed_sources(self, checkout: Path) -> list[str]:
        """The files that differ from those compiled. An installed package has none to compare."""
        if not (checkout / "generated" / "manifest.json").is_file():
            return []
        return [name for name, built in self.sources.items() if digest(checkout / name) != built]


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
    require_gpu(gpu, capability)
    record = build()
    if op not in record.digests:
        ops = ",".join(sorted([*record.digests, op]))
        raise RuntimeError(
            f"cudakern was built without {op}. Run {rebuild_command(f'CUDAKERN_OPS={ops}')}."
        )


def require_gpu(gpu: str, capability: int) -> None:
    """Raise unless this build has code for this GPU."""
    if capability < _OLDEST:
        raise RuntimeError(
            f"{gpu} has compute capability {capability / 10}, and cudakern needs 8.0 (Ampere) or "
            "later. Use PyTorch's own ops on this GPU."
        )
    if not build().runs_on(capability):
        raise RuntimeError(
            f"cudakern was built for compute capability {build().targets}, and {gpu} has "
            f"{capability / 10}. Run {_rebuild_for(capability)}."
        )


def require_driver() -> None:
    """Raise if this machine has a driver, and it is too old for this build."""
    driver, (major, minor) = driver_version(), build().cuda
    if driver and driver[0] < major:
        remedy = "Update the driver"
        if major in _FIRST_DRIVER:
            remedy += f" to {_FIRST_DRIVER[major]} or later"
        if driver[0] in _FIRST_DRIVER:
            remedy += f", or run {rebuild_command(f'CUDA_HOME=<a CUDA {driver[0]} toolkit>')}"
        raise RuntimeError(
            f"cudakern was built with CUDA {major}.{minor}, and the driver supports only CUDA "
            f"{driver[0]}.{driver[1]}. {remedy}."
        )


def require_ptx_compiler(gpu: str, capability: int) -> None:
    """Raise if this GPU needs the PTX and its driver is older, which machine code would allow."""
    driver, (major, minor) = driver_version(), build().cuda
    if driver and driver < (major, minor) and build().needs_ptx(capability):
        raise RuntimeError(
            f"cudakern has only CUDA {major}.{minor}'s PTX for {gpu}, and the driver compiles PTX "
            f"only up to CUDA {driver[0]}.{driver[1]}. Update the driver, or run "
            f"{_rebuild_for(capability)}."
        )


def shortfall(capability: int) -> str:
    """What to say if such a GPU runs this build without the variants made for it; else empty."""
    if capability != _HOPPER or not build().needs_ptx(capability):
        return ""
    return f"Hopper's faster variants are not in this build. Run {_rebuild_for(capability)}."


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None with no driver. It starts no context."""
    try:
        ask = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion
    except (OSError, AttributeError):
        return None
    number = ctypes.c_int()
    failed = ask(ctypes.byref(number))
    return None if failed else divmod(number.value // 10, 100)


def rebuild_command(setting: str = "") -> str:
    prefix = f"{setting} " if setting else ""
    if (CHECKOUT / "generated" / "manifest.json").is_file():
        return f"`{prefix}python setup.py build_ext --inplace` in {CHECKOUT}"
    return f"`{prefix}pip install .` in a clone of cudakern"


def _rebuild_for(capability: int) -> str:
    """The present architectures stay, since the machine may have those GPUs too."""
    return rebuild_command(f'CUDAKERN_ARCHS="{build().targets} {capability / 10}"')


def digest(path: Path | str) -> str | None:
    """Of a file's contents. None if it cannot be read."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None
