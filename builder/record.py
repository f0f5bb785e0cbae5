"""The description of a build that the extension carries: see cudakern/native.py."""

import json
import re

from builder import GENERATED
from builder.objects import Compiled
from builder.request import Request
from builder.toolkit import Toolkit
from builder.units import family_digest, file_digests


def ptxas_report(log: str) -> dict[str, int]:
    """The worst of a file's kernels, from the output of `ptxas -v`.

    A portable kernel's spills on Hopper do not count, since Hopper prefers its own, for sm_90a.
    """
    kernels = log.split("Compiling entry function")
    preferred = "".join(each for each in kernels if "for 'sm_90'" not in each)

    def most(pattern: str, text: str = preferred) -> int:
        return max(map(int, re.findall(pattern, text)), default=0)

    return {
        "registers": most(r"Used (\d+) registers", log),
        "spill_bytes": most(r"(\d+) bytes spill"),
        "stack_bytes": most(r"(\d+) bytes stack frame"),
        # ptxas says this when it serialises wgmma or ignores setmaxnreg.
        "slowdowns": log.count("Potential Performance Loss"),
    }


def record_source(request: Request, toolkit: Toolkit, compiled: list[Compiled]) -> str:
    """A C++ file that defines `build_record()`."""
    units = [each.unit for each in compiled]
    inputs = {GENERATED / "manifest.json"}.union(*(unit.inputs() for unit in units))
    record = {
        "architectures": [[target.capability, target.ptx] for target in request.architectures],
        "starter": request.starter,
        "nvcc": toolkit.version,
        "cutlass": toolkit.cutlass_version,
        "digests": {op: family_digest(units, op) for op in request.ops},
        "sources": file_digests(inputs),
        "tuned_kernels": {
            each.unit.source.name: ptxas_report(each.log.read_text())
            for each in compiled
            if each.unit.tuned
        },
    }
    return (
        "namespace cudakern {\n"
        f'const char* build_record() {{ return R"json({json.dumps(record)})json"; }}\n'
        "}\n"
    )
