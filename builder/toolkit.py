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
# glibc's declarations, C++17, and CCCL, which some toolkits package apart.
_PROBE = """
#include <cmath>
#include <optional>
#include <cuda/std/version>
__global__ void probe() {}
"""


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
        quiet = "-Wno-deprecated-gpu-targets"  # CUDA 12.9 warns of its default, on .cpp files too
        # A quarter smaller. Not all of CUDA 12's drivers can read it.
        small = ["--compress-mode=size"] * (int(self.version.partition(".")[0]) >= 13)
        host = "-ccbin", self.host_compiler
        return [str(self.nvcc), quiet, *small, *host, "-isystem", str(self.cutlass)]


def find_toolkit() -> Toolkit:
    nvcc = _find_nvcc()
    release = re.search(r"V((\d+)\.(\d+)\.\d+)", _output(str(nvcc), "--version"))
    if not release or (int(release[2]), int(release[3])) < OLDEST_NVCC:
        raise BuildError(
            f"{nvcc} is not from CUDA {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or later. Point CUDA_HOME "
            "at a newer toolkit, or unset it to use the one among the build requirements."
        )
    host = _find_host_compiler()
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
        source.write_text(_PROBE)
        command = [*toolkit.command, *flags, "-c", str(source), "-o", f"{source}.o"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        output = (result.stdout + result.stderr).strip()
        first_error = re.search(r"(?:error|fatal)\b.*", output)
        raise BuildError(
            f"CUDA {toolkit.version} ({toolkit.nvcc}) cannot compile an empty kernel with "
            f"{toolkit.host_compiler}. {remedy(output)}\n"
            f"The compiler said: {first_error[0][:200] if first_error else output[-400:]}"
        )


def remedy(compiler_output: str) -> str:
    if "exception specification" in compiler_output:
        needed = "13.2" if "rsqrt" in compiler_output else "13.0"
        return (
            f"Its headers clash with this glibc: set CUDA_HOME to CUDA {needed} or later, or name "
            "in CXX a compiler that brings an older glibc, such as conda-forge's gxx_linux-64."
        )
    if newest := re.search(r"gcc versions later than (\d+)", compiler_output):
        return (
            f"That gcc is too new for it: install g++-{newest[1]} or older and name it in CXX, "
            "or set CUDA_HOME to a newer toolkit."
        )
    if "unsupported clang version" in compiler_output:
        return "It does not support that clang: name g++ in CXX."
    if re.search(r"cc1plus|optional: No such file|c\+\+17", compiler_output):
        return "That compiler has no C++17: install g++ 9 or later, and name it in CXX."
    if "Unsupported gpu architecture" in compiler_output:
        return (
            "It does not know a requested GPU: set CUDA_HOME to a newer toolkit, or change "
            "CUDAKERN_ARCHS. 9.0+PTX serves the GPUs that follow Hopper."
        )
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


def _find_host_compiler() -> str:
    named = os.environ.get("CXX")
    if found := shutil.which(named or "g++"):
        return found
    if named:
        raise BuildError(f"CXX is {named!r}, which is not a program. Correct it or unset it.")
    raise BuildError(
        "nvcc needs a C++ compiler, and g++ was not found. Install it (`apt install g++`, "
        "`dnf install gcc-c++`), or name another in CXX."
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
