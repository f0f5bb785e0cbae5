"""Each way is timed in two fresh processes: one with empty caches, and one after it."""

import json
import os
import subprocess
import sys
import tempfile

from cudakern.bench.case import Case
from cudakern.bench.figures import largest, summary
from cudakern.bench.jit import first_call
from cudakern.bench.speed import Row
from cudakern.bench.suite import Suite

_COLUMNS = ("first_call_ms", "from_cache_ms")


def row(case: Case, device: str = "cuda") -> Row:
    command = [sys.executable, "-m", first_call.__name__, case.label, device]
    times, verdicts = [], []
    with tempfile.TemporaryDirectory() as folder:
        # NVRTC has a cache of its own, in the driver's folder.
        caches = ("CUDAKERN_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
        settings = os.environ | dict.fromkeys(caches, folder)
        for _ in _COLUMNS:
            run = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
            if run.returncode:
                raise RuntimeError(run.stderr[-4000:])
            milliseconds, is_right = json.loads(run.stdout.splitlines()[-1])
            times.append(milliseconds)
            verdicts.append(is_right)
    columns = dict(zip(_COLUMNS, times, strict=True))
    return {"case": case.label, **columns, "accurate": all(verdicts)}


def _suite(about: str, *ways: str) -> Suite:
    cases = [
        Case(way, *first_call.WAYS[way], first_call.make_inputs, (), measure=row, is_one_call=False)
        for way in ways
    ]
    longest = summary(**{f"longest_{name}": largest(name) for name in _COLUMNS})
    return Suite(about, cases, summarise=longest, plotted=_COLUMNS[0])


SUITES = {
    "runtime": _suite("from source to a first result", "pointwise", "compile_kernels"),
    "runtime-load-inline": _suite("the same by PyTorch's load_inline", "load_inline"),
}
