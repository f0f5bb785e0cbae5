"""Runs compute-sanitizer's tools over every variant that this GPU can run.

The programs make their inputs and check their results on the CPU, since the tools slow every
kernel. Each tensor is an allocation of its own, with no padding, so an overrun shows.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cudakern as ck
from cudakern.bench.report import provenance
from tests.fixtures.processes import ROOT
from tests.fixtures.variants import runs_here
from tests.gpu import initcheck

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
_PARTS = 4
_FLAGS = {
    "memcheck": "--error-exitcode 1",
    "racecheck": "--error-exitcode 1",
    # Left to count a block's barriers itself, it overruns its table, and the launch fails.
    "synccheck": "--error-exitcode 1 --num-cuda-barriers 4096",
    # A result that TMA stored is copied to the host unchecked. initcheck.py reads all the reports.
    "initcheck": "--check-api-memory-access no --print-limit 0 --show-backtrace no",
}
_SETTINGS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}


class Outcome(NamedTuple):
    variants: set[str]
    """Those that the program ran, with right results."""
    fault: str
    padding: frozenset[str] = frozenset()
    """What initcheck saw loaded before it was written, and is known to be dropped."""


def programs():
    """Modules of tests.gpu with their arguments. Each prints "NAME: ... right" for a variant."""
    parts = [(str(part), str(_PARTS)) for part in range(_PARTS)]
    divided = ("conv", "matmul", "conv_repairs", "trimul", "trimul_grad")
    divided += ("pairwise", "pairwise_grad")
    return [
        *((f"launch_{name}",) for name in ("pointwise", "rows", "runtime", "msa")),
        *((f"launch_{name}", *part) for name in divided for part in parts),
    ]


def sanitized(tool, program, *arguments, timeout=None):
    sanitizer = ["compute-sanitizer", "--tool", tool, *_FLAGS[tool].split()]
    command = [*sanitizer, sys.executable, "-m", f"tests.gpu.{program}", *arguments]
    limit = ["timeout", "--kill-after=2", str(timeout)] if timeout else []
    environment = os.environ | _SETTINGS | {"SANITIZER_TOOL": tool}
    result = subprocess.run(
        [*limit, *command], cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    variants = set(re.findall(r"^(\w+): .*right$", result.stdout, re.MULTILINE))
    padding, others = initcheck.findings(program, result.stdout if tool == "initcheck" else "")
    is_clean = re.search("SUMMARY: 0 (errors|hazards)", result.stdout) or (padding and not others)
    if result.returncode == 0 and is_clean:
        return Outcome(variants, "", frozenset(padding))
    printed = result.stdout[:6000] + result.stdout[6000:][-2000:] + result.stderr[-3000:]
    return Outcome(set(), "\n".join([f"exit status {result.returncode}", *sorted(others), printed]))


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu.sanitize", description=__doc__)
    add = parser.add_argument
    add("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    add("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 16), metavar="N")
    add("--timeout", type=int, default=1800, metavar="SECONDS", help="for each program")
    add("--json", type=Path, metavar="F", help="write what each tool covered and found to F")
    options = parser.parse_args()
    if not shutil.which("compute-sanitizer"):
        parser.error("it needs compute-sanitizer, from the CUDA toolkit, on PATH")

    def run(tool, *program):
        start, outcome = time.monotonic(), sanitized(tool, *program, timeout=options.timeout)
        took = f"{time.monotonic() - start:.0f} s"
        print(tool, *program, f"({took}):", outcome.fault or "clean", flush=True)
        return outcome

    with ThreadPoolExecutor(options.processes) as pool:
        runs = {
            tool: {" ".join(each): pool.submit(run, tool, *each) for each in programs()}
            for tool in options.tools
        }
    due, tools = {each.name for each in ck.variants() if runs_here(each)}, {}
    for tool, futures in runs.items():
        clean = due & set().union(*(each.result().variants for each in futures.values()))
        failed = [name for name, each in futures.items() if each.result().fault]
        tools[tool] = {"clean": len(clean), "failed": failed, "not_shown": sorted(due - clean)}
        if padding := set().union(*(each.result().padding for each in futures.values())):
            tools[tool]["padding_loaded"] = sorted(padding)
    print(json.dumps(tools, indent=1))
    if options.json:
        options.json.write_text(json.dumps(provenance() | {"tools": tools}, indent=1) + "\n")
    return any(each["failed"] or each["not_shown"] for each in tools.values())


if __name__ == "__main__":
    sys.exit(main())
