import json

import pytest

from tests.fixtures.processes import run_python
from tests.fixtures.variants import prefers_gpu


@prefers_gpu
def test_the_esmfold2_example(tmp_path):
    arguments = ["--residues", "21", "--layers", "1", "--json", str(tmp_path / "figures.json")]
    printed = run_python(f"""
        import runpy, sys, tests.fixtures.cpu_torchvision
        sys.argv[1:] = {arguments}
        runpy.run_path("examples/esmfold2_pair_stack.py", run_name="__main__")
    """)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert "ms after" in printed and figures["accurate"] and 0 < figures["difference"] < 0.02


@prefers_gpu
@pytest.mark.parametrize("model", ["esmfold2", pytest.param("boltz", marks=pytest.mark.models)])
def test_the_training_example(tmp_path, model):
    if model == "boltz":
        pytest.importorskip("boltz")
    run_python(f"""
        import runpy, sys, tests.fixtures.cpu_torchvision
        sys.argv[1:] = ["--model", {model!r}, "--json", {str(tmp_path / "figures.json")!r}]
        runpy.run_path("examples/pair_stack_training.py", run_name="__main__")
    """)
    figures = json.loads((tmp_path / "figures.json").read_text())
    first, last = figures["first_and_last_loss"]
    assert figures["accurate"] and last <= first / 2
