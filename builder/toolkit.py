"""Finds nvcc, the host compiler and CUTLASS, and tries them before the long build starts."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from builder import BuildError

OLDEST_NVCC = (12, 3)
INSTALL_REQUIREMENTS = "pip install -r requirements/build.txt"


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: str
    cudart: Path
    """The static library."""
    host_compiler: str
    host_version: str
    cutlass: Path
    cutlass_version: str

    @property
    def identity(self) -> str:
        """What an object file depends on. It holds no path, since pip's change with each build."""
        machine = f"{platform.machine()} {' '.join(platform.libc_ver())}"
        return f"{self.version} {self.host_version} {self.cutlass_version} {machine}"

    @property
    def command(self) -> list[str]:
        return [str(self.nvcc), "-ccbin", self.host_compiler, "-isystem", str(self.cutlass)]


def find_toolkit() -> Toolkit:
    nvcc = _find_nvcc()
    release = re.search(r"V((\d+)\.(\d+)\.\d+)", _output(str(nvcc), "--version"))
    if not release or (int(release[2]), int(release[3])) < OLDEST_NVCC:
        raise BuildError(
            f"{nvcc} is not from CUDA {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or later. Point CUDA_HOME "
            "at a newer toolkit, or unset it to use the one among the build requirements."
        )
    host = shutil.which(os.environ.get("CXX") or "g++")
    if not host:
        raise BuildError("nvcc needs a C++ compiler. Install g++, or name one in CXX.")
    cutlass = _installed_file("nvidia-cutlass", "cutlass_library/source/include")
    if not cutlass:
        raise BuildError(f"CUTLASS's headers are missing. Run `{INSTALL_REQUIREMENTS}`.")
    return Toolkit(
        nvcc,
        release[1],
        _find_cudart(nvcc),
        host,
        _output(host, "--version").partition("\n")[0],
        cutlass,
        importlib.metadata.version("nvidia-cutlass"),
    )


def try_toolkit(toolkit: Toolkit, flags: list[str]) -> None:
    """Compile an empty kernel, so that a toolkit unfit for this system fails in seconds."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text("#include <cmath>\n__global__ void probe() {}\n")
        command = [*toolkit.command, *flags, "-c", str(source), "-o", f"{source}.o"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        output = (result.stdout + result.stderr).strip()
        raise BuildError(
            f"{output[-1500:]}\n\nCUDA {toolkit.version} ({toolkit.nvcc}) cannot compile an empty "
            f"kernel here. {remedy(output)}"
        )


def remedy(compiler_output: str) -> str:
    if "exception specification" in compiler_output:
        needed = "13.2" if "rsqrt" in compiler_output else "13.0"
        return f"Its headers clash with this glibc: set CUDA_HOME to CUDA {needed} or later."
    if re.search("unsupported (GNU|clang) version", compiler_output):
        return "The host compiler is too new for it: name an older one in CXX, such as g++-13."
    if "Unsupported gpu architecture" in compiler_output:
        return "It does not know a requested GPU: change CUDAKERN_ARCHS, or CUDA_HOME."
    return "Set CUDA_HOME to a complete toolkit, or unset it to use the build requirements' one."


def _find_nvcc() -> Path:
    if home := os.environ.get("CUDA_HOME"):
        if not (named := Path(home, "bin", "nvcc")).is_file():
            raise BuildError(f"CUDA_HOME is {home}, which has no bin/nvcc. Correct it or unset it.")
        return named
    if wheel := _installed_file("nvidia-cuda-nvcc", "nvidia/cu13/bin/nvcc"):
        return wheel
    if system := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        return Path(system)
    raise BuildError(
        f"nvcc was not found. Run `{INSTALL_REQUIREMENTS}`, or set CUDA_HOME, or set "
        "CUDAKERN_ARCHS=none for an install without kernels."
    )


def _find_cudart(nvcc: Path) -> Path:
    """nvcc may be a link or a script, so ask it where its toolkit is."""
    trace = _output(str(nvcc), "--dryrun", "-c", "nothing.cu")
    tops = [*re.findall(r"^#\$ TOP=(.+)$", trace, re.MULTILINE), nvcc.parent.parent]
    for top in tops:
        for folder in ("lib64", "lib", f"lib/{platform.machine()}-linux-gnu"):
            if (library := Path(top, folder, "libcudart_static.a")).is_file():
                return library.resolve()
    raise BuildError(f"The toolkit of {nvcc} has no libcudart_static.a. Install its cudart.")


def _installed_file(distribution: str, path: str) -> Path | None:
    try:
        found = Path(str(importlib.metadata.distribution(distribution).locate_file(path)))
    except importlib.metadata.PackageNotFoundError:
        return None
    return found if found.exists() else None


def _output(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run: {error}") from error
    return result.stdout + result.stderr
