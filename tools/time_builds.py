"""Times `pip wheel` on the last commit, with no compiled objects, and weighs the wheel."""

import argparse
import datetime
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILDS = [("starter", "9.0"), ("all", "9.0"), ("all", "all")]
"""CUDAKERN_VARIANTS and CUDAKERN_ARCHS."""


def measure(variants: str, archs: str, jobs: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as work:
        subprocess.run(["git", "clone", "--quiet", ROOT, f"{work}/source"], check=True)
        settings = {
            "CUDAKERN_ARCHS": archs,
            "CUDAKERN_BUILD_CACHE": f"{work}/objects",
            "CUDAKERN_OPS": "all",
            "CUDAKERN_VARIANTS": variants,
            "MAX_JOBS": str(jobs),
        }
        command = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", "./source"]
        start = time.monotonic()
        built = subprocess.run(
            command,
            cwd=work,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=False,
        )
        minutes, log = (time.monotonic() - start) / 60, built.stdout + built.stderr
        if built.returncode:
            sys.exit(log)
        (wheel,) = Path(work).glob("*.whl")
        return {
            "variants": variants,
            "archs": archs,
            "cuda": re.findall(r"with CUDA (\S+)", log)[0],
            "minutes": round(minutes, 1),
            "wheel_mb": round(wheel.stat().st_size / 1e6, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="compilers at once")
    parser.add_argument("--json", type=Path, default=ROOT / "docs/results/builds.json", metavar="F")
    options = parser.parse_args()
    builds = []
    for variants, archs in BUILDS:
        builds.append(measure(variants, archs, options.jobs))
        print(builds[-1], flush=True)
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    record = {
        "date": str(datetime.date.today()),
        "cpu": processors[0] if processors else platform.machine(),
        "jobs": options.jobs,
        "builds": builds,
    }
    options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
