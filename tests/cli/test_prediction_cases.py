"""The benchmarks of whole predictions and of Boltz's MSA module."""

from unittest import mock

import pytest
import torch

from cudakern.bench import packages
from cudakern.bench.accuracy import judge
from cudakern.bench.parsing import parse
from cudakern.bench.prediction import cases, check, longest
from cudakern.bench.prediction.programs import PROGRAMS
from cudakern.bench.prediction.shape import Shape
from cudakern.bench.words import Words
from cudakern.cli import main
from tests.accelerate.folding.models import real

SMALL = "p1,s3,m4,b2"


@pytest.fixture
def no_gpu(monkeypatch):
    """Rows run on the CPU, where they allocate 1 MiB beside the weights."""
    cuda = {
        "synchronize": None,
        "reset_peak_memory_stats": None,
        "memory_allocated": 0,
        "max_memory_allocated": 2**20,
        "mem_get_info": (0, 100 * 10**9),
        "set_per_process_memory_fraction": None,
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))


def row_on_cpu(text):
    real(text.partition(":")[2].partition(",")[0])
    (case,) = parse(text)
    return case.measure(case, device="cpu")


def test_a_label_sets_the_counts():
    def shape(text):
        return Shape.parse(Words(text, cases.GRAMMAR))

    assert shape("prediction:boltz,400") == ("boltz", 400, 4, 200, 1, 1024, None)
    assert shape("prediction:protenix,9,b2,m7,d5,s20,p1") == ("protenix", 9, 1, 20, 5, 7, 2)


@pytest.mark.parametrize(
    "text",
    [
        "prediction:alphafold,8",
        "prediction:boltz",
        "prediction:boltz,8,s1",
        "prediction:boltz,8,first,l2",
        "longest:protenix,800",
        "msa-module:8,p2",
    ],
)
def test_a_wrong_text_is_answered_with_its_grammar(text):
    with pytest.raises(ValueError, match=f"is not a shape.*write {text.partition(':')[0]}:"):
        parse(text)


def test_float64_holds_through_casts_and_writes_in_place():
    x = torch.ones(1)
    with check.InFloat64():
        total = torch.zeros(1)
        total += (x + 2**-40).float().to(dtype=torch.float32)
    assert total.item() == 1 + 2**-40


@pytest.mark.models
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_row_on_the_cpu(no_gpu, name):
    row = row_on_cpu(f"prediction:{name},9,{SMALL},d2,l2")
    assert row["ratio"] == row["peer_us"] / row["us"] and row["noise"] > 0
    assert 0 < row["sampling_us"] < row["us"] and 0 < row["peer_sampling_us"] < row["peer_us"]
    assert row["mib"] > 1 and row["share_of_peer"] == 1
    for part in ("s", "z", "denoiser"):
        assert 0 < row[f"{part}_error"] < 1e-5 and 0 < row[f"{part}_eager_error"] < 1e-5


@pytest.mark.models
@pytest.mark.parametrize("part", ["trunk", "denoiser"])
def test_a_wrong_result_fails_the_row(no_gpu, part):
    real("boltz")
    text = f"prediction:boltz,{8 if part == 'trunk' else 7},{SMALL}"  # checks are kept by shape
    ours, _ = Shape.parse(Words(text, cases.GRAMMAR)).models("cpu")

    def spoil(module, arguments, result):
        return 1.01 * result if part == "denoiser" else (1.01 * result[0], result[1])

    with ours.get_submodule(getattr(PROGRAMS["boltz"], part)).register_forward_hook(spoil):
        row = row_on_cpu(text)
    assert not row["accurate"] and row["error"] == pytest.approx(0.01, rel=0.01)


@pytest.mark.models
@pytest.mark.parametrize(("word", "runs"), [("first", 1), ("l1", 2), ("l2", 3)])
def test_each_of_our_runs_is_a_new_protein(no_gpu, monkeypatch, word, runs):
    predict, proteins = Shape.predict, []

    def record(shape, model, features, kernels, *rest):
        proteins.extend([features["msa"].flatten().tolist()] * kernels)
        return predict(shape, model, features, kernels, *rest)

    monkeypatch.setattr(Shape, "predict", record)
    row_on_cpu(f"prediction:boltz,6,{SMALL},{word}")
    assert len(proteins) == len({*map(tuple, proteins)}) == runs


@pytest.mark.models
def test_the_longest_protein(no_gpu, monkeypatch):
    predict = Shape.predict

    def with_little_memory(shape, model, features, kernels):
        assert len(model.pairformer_module.layers) == 2
        if shape.n > (13 if kernels else 6):
            raise torch.OutOfMemoryError
        return predict(shape, model, features, kernels)

    monkeypatch.setattr(Shape, "predict", with_little_memory)
    row = row_on_cpu("longest:boltz,21,r3,m4,b3,g50")
    assert (row["longest"], row["peer_longest"], row["ratio"]) == (12, 6, 2)
    *_, (limited,), (lifted,) = (
        x.args for x in torch.cuda.set_per_process_memory_fraction.mock_calls
    )
    assert limited == pytest.approx(0.5, abs=0.01) and lifted == 1
    for model in Shape.parse(Words("boltz,9,b3", longest.GRAMMAR)).models("cpu"):
        assert len(model.pairformer_module.layers) == model.msa_module.msa_blocks == 3


@pytest.mark.models
@pytest.mark.parametrize("text", [f"prediction:boltz,9,{SMALL}", "msa-module:9,m5,b2"])
def test_a_cases_contenders_agree(text):
    real("boltz")
    (case,) = parse(text)
    inputs = case.make_inputs("cpu")
    ours, peers = case.ours(*inputs), case.peer(*inputs)
    assert 0 < (ours - peers).norm() < 1e-4 * peers.norm()
    assert 0 < judge(*case.samples(inputs)[:3]).error < 1e-5


@pytest.mark.gpu
@pytest.mark.models
@pytest.mark.parametrize(
    "text", [*(f"prediction:{name},120,p1,s6,m64,b2" for name in PROGRAMS), "msa-module:120,m64,b2"]
)
def test_a_row_is_accurate_on_a_gpu(text):
    for package in parse(text)[0].packages:
        real(package)
    assert main(["bench", text]) == 0


def test_a_stand_in_cannot_be_used_after_the_import(tmp_path, monkeypatch):
    (tmp_path / "made_up_model.py").write_text("from absent_library import compute")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(packages._UNUSED, "made_up_model", ("absent_library",))
    module = packages.imported("made_up_model")
    with pytest.raises(AttributeError, match=r"absent_library\.compute"):
        module.compute()
    with pytest.raises(ModuleNotFoundError):
        packages.imported("absent_library")
