"""The whole build: choose, compile, link."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from builder import CSRC, BuildError
from builder.driver import check_driver
from builder.objects import Compiled, ObjectCache
from builder.record import record_source
from builder.request import read_request
from builder.toolkit import INSTALL_REQUIREMENTS, Toolkit, find_toolkit, try_toolkit
from builder.units import FLAGS, Unit, kernel_units, known_ops, portable_flags


def build_extension(output: Path, scratch: Path) -> None:
    request = read_request(known_ops())
    toolkit = find_toolkit()
    check_driver(toolkit.version, request)
    print(f"cudakern: building {request}, with CUDA {toolkit.version} ({toolkit.nvcc})", flush=True)
    if request.starter:
        print("cudakern: CUDAKERN_VARIANTS=all builds the rest, for full speed", flush=True)

    cache = ObjectCache(toolkit, fallback=scratch / "objects")
    # The binding is first, so that a compiler that cannot read Python's headers fails early.
    targets = [cache.find(unit) for unit in (_binding_unit(), *kernel_units(request))]
    missing = [target for target in targets if not cache.holds(target)]
    print(f"cudakern: {len(missing)} of {len(targets)} files to compile into {cache.folder}")
    if missing:
        try_toolkit(toolkit, list(portable_flags(request)))
    cache.compile(missing)
    cache.prune()

    scratch.mkdir(parents=True, exist_ok=True)
    record = scratch / "build_record.cpp"
    record.write_text(record_source(request, toolkit, targets))
    _link(toolkit, targets, record, output)


def _binding_unit() -> Unit:
    try:
        import pybind11  # noqa: PLC0415  # a CPU-only install does without it
    except ImportError as error:
        raise BuildError(f"pybind11 is missing. Run `{INSTALL_REQUIREMENTS}`.") from error
    python = sysconfig.get_paths()["include"]
    if not Path(python, "Python.h").is_file():
        raise BuildError(f"{python} has no Python.h. Install Python's headers (python3-dev).")
    abi = sysconfig.get_config_var("SOABI")
    return Unit(
        CSRC / "python" / "binding.cpp",
        FLAGS,
        outside_headers=f"pybind11 {pybind11.__version__}, Python {sys.version_info[:3]} {abi}",
        include_dirs=(pybind11.get_include(), python),
    )


def _link(toolkit: Toolkit, targets: list[Compiled], record: Path, output: Path) -> None:
    """cudart is static and hidden, so it cannot clash with PyTorch's. libcuda is not linked."""
    output.parent.mkdir(parents=True, exist_ok=True)
    exports = record.with_name("exports.map")
    exports.write_text("{ global: PyInit__C; local: *; };\n")
    partial = output.with_suffix(".partial")
    command = [
        *(toolkit.host_compiler, "-shared", "-fPIC", "-s", f"-Wl,--version-script={exports}"),
        *(str(path) for path in (record, *(target.object for target in targets), toolkit.cudart)),
        *("-ldl", "-lrt", "-lpthread", "-o", str(partial)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"linking failed:\n{result.stderr}")
    os.replace(partial, output)
