"""Each page's Python runs, from top to bottom, and its benchmark commands name real cases."""

import importlib.util
import shlex
import shutil
import textwrap

import pytest

from cudakern.bench.suites import suite_for
from tests.docs.pages import PAGES, code_blocks
from tests.fixtures.processes import run_python

# What a page takes the reader to have at hand.
GIVEN = {
    "api.md": "images, weight = np.ones((1, 3, 8, 8), 'f'), torch.randn(4, 3, 3, 3).cuda()",
    "cnns.md": "x = torch.randn(2, 64, 8, 8); conv, norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)",
    "models.md": """
        model = nn.Identity()
        x, mask = torch.randn(1, 9, 9, 128).cuda(), torch.ones(1, 9, 9).cuda()
    """,
    "own-kernels.md": "x, phase = torch.randn(2, 100).cuda()",
    "small-ops.md": "model = lambda x: x.flatten(1)[:, :1000]",
    "several-gpus.md": """
        from tests.trimul.oracle import random_call
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        ranks, n, c = 1, 9, 32
        weights = random_call("cuda", n=n, c=c, batch=(1,))
        own_rows, mask = weights.pop("x"), weights.pop("mask")
    """,
}
IMPORTS = "import os, numpy as np, torch, cudakern, cudakern as ck; from torch import nn"


def can_run(block, device):
    if "cupy" in block:
        return device == "cuda" and importlib.util.find_spec("cupy")
    if "load_inline(" in block:
        return device == "cuda" and shutil.which("nvcc") and shutil.which("ninja")
    return True


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page, "python")])
def test_the_python_runs(device, page):
    blocks = [each for each in code_blocks(page, "python") if can_run(each, device)]
    given = [IMPORTS, textwrap.dedent(GIVEN[page])] if page in GIVEN else []
    program = "\n".join([*given, *blocks])
    for package in ("timm", "transformers"):
        if package in program:
            pytest.importorskip(package)
            program = f"import tests.fixtures.cpu_torchvision\n{program}"
    if device == "cpu":
        program = program.replace('"cuda"', '"cpu"').replace(".cuda()", ".cpu()")
    assert run_python(f"{program}\nprint('the end')").endswith("the end\n")


def test_the_benchmark_commands_name_real_suites_and_shapes():
    lines = (line for page in PAGES for x in code_blocks(page, "sh") for line in x.splitlines())
    commands = [line.partition("-m cudakern ")[2] for line in lines]
    commands = [each for each in commands if each.startswith(("bench ", "tune "))]
    assert commands
    for command in commands:
        assert suite_for(shlex.split(command.partition(" --")[0], comments=True)[1:]).cases
