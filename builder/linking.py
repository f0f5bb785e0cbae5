"""What the extension and the C library share: bring the objects up to date, and link them."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from builder import BuildError
from builder.driver import check_driver
from builder.objects import Compiled, ObjectCache
from builder.request import Request
from builder.toolkit import Toolkit, try_toolkit
from builder.units import Unit, check_traits, kernel_units, portable_flags


def compile_kernels(
    request: Request, toolkit: Toolkit, interface: Sequence[Unit], scratch: Path
) -> list[Compiled]:
    """The objects of the kernels, the core, and the units through which callers reach them."""
    check_driver(toolkit.version, request)
    for op in request.ops:
        check_traits(op)
    print(f"cudakern: building {request}, with CUDA {toolkit.version} ({toolkit.nvcc})", flush=True)
    if request.starter:
        print("cudakern: CUDAKERN_VARIANTS=all builds the rest, for full speed", flush=True)

    cache = ObjectCache(toolkit, fallback=scratch / "objects")
    # The interface is first, so that a compiler that cannot read its outside headers fails early.
    targets = [cache.find(unit) for unit in (*interface, *kernel_units(request))]
    missing = [target for target in targets if not cache.holds(target)]
    print(f"cudakern: {len(missing)} of {len(targets)} files to compile into {cache.folder}")
    if missing:
        try_toolkit(toolkit, list(portable_flags(request)))
    cache.compile(missing)
    cache.prune()
    return targets


def link(
    toolkit: Toolkit,
    targets: Sequence[Compiled],
    record: Path,
    output: Path,
    exported: str,
    flags: Sequence[str] = (),
) -> None:
    """cudart is static and hidden, so it cannot clash with the caller's. libcuda is not linked."""
    output.parent.mkdir(parents=True, exist_ok=True)
    exports = record.with_name("exports.map")
    exports.write_text(f"{{ global: {exported}; local: *; }};\n")
    partial = output.with_suffix(".partial")
    command = [
        *(toolkit.host_compiler, "-shared", "-fPIC", "-s", f"-Wl,--version-script={exports}"),
        *flags,
        *(str(path) for path in (record, *(target.object for target in targets), toolkit.cudart)),
        *("-ldl", "-lrt", "-lpthread", "-o", str(partial)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"linking failed:\n{result.stderr}")
    os.replace(partial, output)
