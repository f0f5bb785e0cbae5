import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

from cudakern import native
from cudakern.bench.accuracy import check_case
from cudakern.bench.suite import Suite
from cudakern.bench.suites import SUITES, suite_for
from cudakern.cli import main
from cudakern.selection import cache, shipped
from cudakern.selection.choice import Choice
from cudakern.selection.query import Key

TINY = "cnn:timm/test_resnet,b8,r32"


def test_a_model_has_both_layouts_and_both_modes_unless_it_names_one():
    assert [case.label for case in suite_for(["CNN:timm/resnet50,train"]).cases] == [
        "cnn:timm/resnet50,b64,r224,nhwc,train",
        "cnn:timm/resnet50,b64,r224,nchw,train",
    ]
    assert len(suite_for([TINY]).cases) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [("cnn:resnet50", "start with a library"), ("cnn:timm/resnet50,b0", "the batch must be")],
)
def test_mistakes_get_one_line(capsys, text, message):
    assert main(["bench", text]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "text",
    [
        f"{TINY},nhwc,infer",
        f"{TINY},nchw,train",
        "cnn:torchvision/mobilenet_v3_small,b8,r48,nhwc,train",
        "cnn:transformers/mobilenet_v2,b8,r48,nchw,infer",
    ],
)
def test_the_check_sees_a_fault_in_the_first_layer(text, device):
    (case,) = suite_for([text]).cases
    pytest.importorskip(*case.packages)
    inputs = case.make_inputs(device)
    assert check_case(case, inputs)["accurate"]
    first = next(inputs.accelerated.parameters()).data
    first.copy_(first.flip(3))
    assert not check_case(case, inputs)["accurate"]


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("cnn-resnet50", "training_loop_against_eager"),
        ("cnn-resnet50-compile", "inference_against_compiled"),
        ("cnn-mobilenets", "lowest_loop_ratio"),
    ],
)
def test_a_suites_summary(any_gpu, monkeypatch, tmp_path, name, figure):
    pytest.importorskip("timm")
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: compile_with(model, backend="eager"))
    cases = suite_for([f"{TINY},nhwc" + ",compile" * name.endswith("compile")]).cases
    monkeypatch.setitem(SUITES, name, dataclasses.replace(SUITES[name], cases=cases))
    assert main(["bench", name, "--each", str(tmp_path)]) == 0
    assert json.loads((tmp_path / f"{name}.json").read_text())["summary"][figure] > 0


def test_tune_ships_what_a_models_step_measured(pretend_gpu, monkeypatch, tmp_path):
    keys = [Key("conv", "a GPU", problem) for problem in ("forward", "backward", "stale")]

    def step():
        for key, mode in zip(keys, ("full", "full", "auto"), strict=True):
            cache.memory.put(key, cache.Entry(Choice("winner"), mode, "measured"))

    case = dataclasses.replace(suite_for([TINY]).cases[0], ours=step, make_inputs=lambda _: ())
    monkeypatch.setitem(SUITES, "model", Suite("a model", [case]))
    monkeypatch.setattr(native, "build", lambda: SimpleNamespace(starter=False))
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "tables")
    assert main(["tune", "model", "--ship"]) == 0
    assert [shipped.load(key) for key in keys] == [Choice("winner"), Choice("winner"), None]
