import shutil
import subprocess
import sys

import pytest

from tests.oracle import ROOT


@pytest.mark.gpu
def test_memcheck_is_clean_on_every_variant():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit, on PATH")
    sanitizer = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"]
    program = [sys.executable, "-m", "tests.gpu.launch_all"]
    result = subprocess.run(
        sanitizer + program, cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    assert "matmul_tile: " in result.stdout and "ERROR SUMMARY: 0 errors" in result.stdout
