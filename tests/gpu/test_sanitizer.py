import shutil
import subprocess
import sys

import pytest

from tests.gpu import trimul_grad_table
from tests.gpu.trimul_table import VARIANTS
from tests.oracle import ROOT, runs_here

pytestmark = pytest.mark.gpu

CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}


def sanitized(tool, program, *arguments):
    """What the program printed, if the tool found nothing."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit, on PATH")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command = [*sanitizer, sys.executable, "-m", f"tests.gpu.{program}", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    is_clean = result.returncode == 0 and CLEAN[tool] in result.stdout
    assert is_clean, result.stdout[:5000] + result.stdout[5000:][-2000:] + result.stderr[-5000:]
    return result.stdout


@pytest.mark.parametrize("part", range(4))
def test_memcheck_is_clean_on_every_matmul_variant(part):
    assert "matmul_tile: " in sanitized("memcheck", "launch_all", str(part), "4")


@pytest.mark.parametrize("part", range(4))
def test_racecheck_is_clean_on_the_sm80_matmul_variants(part):
    assert "matmul_mma_sm80_" in sanitized("racecheck", "launch_all", str(part), "4", "sm80")


@pytest.mark.parametrize("tool", CLEAN)
@pytest.mark.parametrize(
    "kind", sorted({(each.architecture, each.schedule) for each in VARIANTS}), ids="-".join
)
def test_every_trimul_variant_is_clean(tool, kind):
    variants = [each for each in VARIANTS if (each.architecture, each.schedule) == kind]
    if not runs_here(variants[0]):
        pytest.skip("needs a Hopper GPU")
    printed = sanitized(tool, "launch_trimul", *(variant.name for variant in variants))
    assert all(f"{variant.name}: " in printed for variant in variants)


@pytest.mark.parametrize("tool", CLEAN)
@pytest.mark.parametrize("variant", trimul_grad_table.VARIANTS, ids=lambda variant: variant.name)
def test_every_trimul_grad_variant_is_clean(tool, variant):
    if not runs_here(variant):
        pytest.skip("needs a Hopper GPU")
    assert f"{variant.name}: " in sanitized(tool, "launch_trimul_grad", variant.name)


@pytest.mark.parametrize("tool", CLEAN)
@pytest.mark.parametrize("part", range(4))
def test_the_conv_norm_and_pool_kernels_are_clean(tool, part):
    printed = sanitized(tool, "launch_conv", str(part), "4")
    assert "batch_norm_sweep: " in printed and "conv_" in printed
