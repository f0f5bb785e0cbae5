"""`run` changes the process for good, so each program gets a new one."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from cudakern.cli import main
from cudakern.cli.summary import Summary
from tests.accelerate.folding.blocks import BLOCKS
from tests.cli.summaries import taken_over
from tests.fixtures.processes import ROOT

MODEL = """
    import torch
    from tests.accelerate.folding import stand_ins

    class TriangleMultiplicationIncoming(stand_ins.BoltzIncoming):
        pass

    class WiderTriMul(TriangleMultiplicationIncoming):
        def __init__(self, c):
            super().__init__(2 * c)
            self.norm_out.eps = 0.5

    def build():
        return torch.nn.ModuleList([TriangleMultiplicationIncoming(8), torch.nn.Linear(8, 8)])

    def is_swapped(layer):
        return "cudakern" in repr(layer)
"""
LAYER = "TriangleMultiplicationIncoming"
NOTHING = "cudakern: the program made no folding layer, so nothing was taken over\n"
INTROSPECTION = """
    import sys
    import model

    if __name__ == "__main__":
        layer, linear = model.build()
        print(sys.argv, sys.path[0], __file__, __spec__ and __spec__.name, type(linear))
        print(vars(sys.modules["__main__"]) is globals(), sys.stdin.read())
        print("swapped:", model.is_swapped(layer), file=sys.stderr)
        sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    """Saves a program as bin/program.py, beside the model, and runs Python with these arguments."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "model.py").write_text(textwrap.dedent(MODEL))
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [str(tmp_path / "own"), str(ROOT), *map(os.path.abspath, inherited)]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "PATH": f"{folder}:{os.environ['PATH']}"}

    def run(program, *arguments):
        for name in ("program.py", "fold-it"):
            (folder / name).write_text(f"#!{sys.executable}\n{textwrap.dedent(program)}")
            (folder / name).chmod(0o755)
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=folder if "program" in arguments else tmp_path,
            env=os.environ | environment,
            input="from stdin",
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    return run


@pytest.fixture
def run(python):
    return lambda program: python(program, "-m", "cudakern", "run", "bin/program.py")


@pytest.mark.parametrize("target", ["bin/program.py", "-m program", "fold-it"])
def test_the_program_cannot_tell_except_by_its_layers(python, target, tmp_path):
    arguments = ["predict", "-m", "--help", "--", "two words"]
    plain = [str(tmp_path / "bin/fold-it")] if target == "fold-it" else target.split()
    expected = python(INTROSPECTION, *plain, *arguments)
    result = python(INTROSPECTION, "-m", "cudakern", "run", *target.split(), *arguments)
    assert (result.returncode, result.stdout) == (7, expected.stdout), result.stderr
    assert "swapped: False" in expected.stderr and "swapped: True" in result.stderr
    assert result.stderr.endswith(f"cudakern: took over 1 {LAYER}\n")


def test_layers_are_swapped_however_they_are_made(python, run):
    saving = "import torch, model; torch.save(model.build(), 'saved.pt')"
    assert python(saving, "bin/program.py").returncode == 0
    result = run("""
        import copy, threading, torch, model

        loaded = torch.load("saved.pt", weights_only=False)[0]
        layers = [loaded, copy.deepcopy(loaded)]
        thread = threading.Thread(target=lambda: layers.append(model.build()[0]))
        thread.start()
        thread.join()
        with torch.device("meta"):
            layers.append(model.TriangleMultiplicationIncoming(8))
        layers[-1].load_state_dict(loaded.state_dict(), assign=True)
        assert all(map(model.is_swapped, layers)) and not model.is_swapped(model.WiderTriMul(8))

        x, mask = torch.randn(1, 5, 5, 8), torch.ones(1, 5, 5)
        torch.testing.assert_close(layers[-1](x, mask), loaded.compute(x, mask, False))
        loaded.p_out.register_forward_hook(lambda *_: None)
        loaded(x, mask)
    """)
    assert result.returncode == 0, result.stderr
    assert result.stderr.splitlines()[-4:] == [
        "cudakern: found folding layers; a summary follows at the end",
        f"cudakern: took over 4 {LAYER}",
        "cudakern: left 1 WiderTriMul to the model: its two norms differ in eps",
        f"cudakern: left 1 {LAYER} to the model: since the swap, its p_out has hooks",
    ]


@pytest.mark.parametrize(("how", "count"), [("fork", 2), ("spawn", 3), ("forkserver", 3)])
def test_workers_of_multiprocessing(run, how, count):
    result = run(f"""
        import multiprocessing, model

        def child(given):
            print(model.is_swapped(given), model.is_swapped(model.build()), flush=True)
            model.WiderTriMul(8)

        if __name__ == "__main__":
            import torch
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            context = multiprocessing.get_context({how!r})
            process = context.Process(target=child, args=(model.build(),))
            process.start()
            process.join()
    """)
    assert result.stdout == "True True\n", result.stderr
    assert result.stderr.splitlines()[-2:] == [
        f"cudakern: took over, in 2 processes, {count} {LAYER}",
        "cudakern: left 1 WiderTriMul to the model: its two norms differ in eps",
    ]


def test_a_program_that_starts_itself_again_and_again(run, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    result = run("""
        import os, pathlib, subprocess, sys

        if len(sys.argv) == 2:
            import cudakern  # before PyTorch, and it has classes with such names
        if len(sys.argv) > 1:
            import model
            is_swapped, folder = model.is_swapped(model.build()), pathlib.Path(os.environ["TMPDIR"])
            # PyTorch 2.7 writes one as it is imported.
            pytorchs = {each.parent for each in folder.glob("*/_remote_module_*.py")}
            print(is_swapped, [*set(folder.iterdir()) - pytorchs], flush=True)
        if len(sys.argv) < 3:
            subprocess.run([sys.executable, *sys.argv, "again"], check=True)
    """)
    assert result.stdout == "True []\n" * 2, result.stderr
    assert result.stderr.endswith(f"cudakern: took over, in 2 processes, 2 {LAYER}\n")


@pytest.mark.parametrize("has_own", [False, True])
def test_other_children_cannot_tell(python, run, has_own, tmp_path):
    if has_own:
        (tmp_path / "own").mkdir()
        (tmp_path / "own/sitecustomize.py").write_text("print('customised', flush=True)")
    child = """if True:
        import sys
        print(sys.path, sys.modules.get("sitecustomize"), "torch" in sys.modules)
        import torch
        class Layer(torch.nn.Linear): pass
        print(Layer(2, 2), "cudakern" in sys.modules)
    """
    program = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    expected, result = python(program, "bin/program.py"), run(program)
    assert expected.stdout.count("False") == 2
    assert expected.stdout.count("customised") == 2 * has_own
    assert (result.stdout, result.stderr) == (expected.stdout, expected.stderr + NOTHING)


def test_a_child_of_fork_prints_no_summary(run):
    assert run("import os\nif os.fork(): os.wait()").stderr.count(NOTHING) == 1


def test_a_child_that_outlives_it_writes_to_no_other_file(tmp_path):
    with open(tmp_path / "first", "wb") as file:
        summary = Summary.in_file(file)
    summary._add(torch.nn.Identity(), None)
    with open(tmp_path / "second", "wb") as file:
        assert Summary.in_file(file).path == summary.path
        summary._add(torch.nn.Identity(), None)
    assert not (tmp_path / "second").read_text()


def test_an_exception_ends_it_as_it_would_end_python(python, run):
    program = "raise ValueError('no such protein')"
    expected, result = python(program, "bin/program.py"), run(program)
    assert result.returncode == expected.returncode == 1
    assert result.stderr == expected.stderr + NOTHING


def test_a_model_from_transformers(run, device):
    result = run(f"""
        import torch, tests.fixtures.cpu_torchvision
        from transformers.models.esmfold2 import modeling_esmfold2 as esm

        stack = esm.EsmFold2PairUpdateStack(esm.EsmFold2Config(), 2).to({device!r})
        with torch.no_grad(), torch.profiler.profile() as profiler:
            stack(torch.randn(1, 9, 9, 256, device={device!r}))
        assert "aten::einsum" not in [event.name for event in profiler.events()]
    """)
    assert result.returncode == 0, result.stderr
    assert taken_over(result.stderr) == {
        "EsmFold2TriangleMultiplicativeUpdate": 4,
        "EsmFold2Transition": 2,
        "EsmFold2PairUpdateLayer": 2,
    }
    assert "left" not in result.stderr


@pytest.mark.parametrize(
    "name",
    [
        "like-boltz",
        *(pytest.param(x, marks=pytest.mark.models) for x in ("boltz2", "protenix", "openfold3")),
    ],
)
def test_a_block_that_asks_for_cuequivariance_runs_without_it(run, name):
    block = BLOCKS[name]
    block.build()  # or skips
    result = run(f"""
        import copy, sys, torch, cudakern
        sys.modules["cuequivariance_torch"] = None
        from cudakern.bench.pairwise.models import randomised
        from tests.accelerate.folding import blocks, stand_ins

        class TriMulOutgoing(stand_ins.BoltzOutgoing): pass
        class TriMulIncoming(stand_ins.BoltzIncoming): pass
        stand_ins.BoltzOutgoing, stand_ins.BoltzIncoming = TriMulOutgoing, TriMulIncoming

        block = blocks.BLOCKS[{name!r}]
        model, inputs = randomised(block.build()), blocks.tensors(block, "cpu", 17)
        own = cudakern.restore(copy.deepcopy(model))
        with torch.no_grad():
            blocks.assert_all_same(model(*inputs, **block.kernels[0]), own(*inputs))
    """)
    assert result.returncode == 0 and "left" not in result.stderr, result.stderr
    for kind in ("TriangleAttention", "Transition", "AttentionPairBias", ("Block", "Layer")):
        assert any(each.endswith(kind) for each in taken_over(result.stderr)), kind


def test_a_lightning_checkpoint(run, tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")
    saved = {"pytorch-lightning_version": lightning.__version__, "hyper_parameters": {"depth": 3}}
    torch.save(saved | {"state_dict": {}}, tmp_path / "model.ckpt")
    result = run("""
        import pytorch_lightning, torch, model

        class Folder(pytorch_lightning.LightningModule):
            def __init__(self, depth):
                super().__init__()
                self.save_hyperparameters()
                self.blocks = torch.nn.ModuleList(model.build() for _ in range(depth))

        assert Folder.load_from_checkpoint("model.ckpt", strict=False).hparams.depth == 3
    """)
    assert result.returncode == 0 and taken_over(result.stderr) == {LAYER: 3}, result.stderr


def test_the_ranks_that_lightning_starts(run):
    pytest.importorskip("pytorch_lightning")
    result = run("""
        import pytorch_lightning, torch, model

        class Folder(pytorch_lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.block = model.build()

            def predict_step(self, batch):
                assert model.is_swapped(self.block)

        trainer = pytorch_lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", logger=False
        )
        trainer.predict(Folder(), torch.utils.data.DataLoader(range(2)))
    """)
    assert result.returncode == 0, result.stderr
    assert f"cudakern: took over, in 2 processes, 2 {LAYER}\n" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "run needs a script"),
        (["-m"], "run needs a script"),
        (["absent.py"], "absent.py is neither a file nor a command"),
        (["-m", "absent.main"], "has no module named absent.main"),
        (["shell"], "shell is not a Python program"),
        ([sys.executable, "script.py"], "is not a Python program"),
    ],
)
def test_refusals(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shell").write_text("#!/bin/sh\necho\n")
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
