import dataclasses
import json

import pytest

import cudakern as ck
from cudakern.bench import memory, packages, sharded, speed, timing
from cudakern.bench.accuracy import check_case
from cudakern.bench.suites import SUITES, suites_named
from cudakern.bench.trimul import cases
from cudakern.cli import main
from cudakern.selection import devices
from tests.trimul.oracle import PARAMETERS

SMALL = "trimul:24,64"


def is_accurate(case, inputs):
    with case.global_state(inputs[0].device.type), ck.tuning("off"):
        return check_case(case, inputs)["accurate"]


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("train", 9),
        ("train,autocast,bias,incoming", 13),
        ("train,autocast,residual,hidden,nomask", 9),
        ("train,fp16", 9),
        ("frozen", 1),
    ],
)
def test_a_step_gives_the_gradients_that_its_words_ask_for(device, words, count):
    case = cases.case(f"{SMALL},{words}")
    inputs = case.make_inputs(device)
    leaves = [(x.shape, x.dtype) for x in inputs if x is not None and x.requires_grad]
    with case.global_state(device), ck.tuning("off"):
        for step in (case.ours, case.peer):
            assert [(each.shape, each.dtype) for each in step(*inputs)] == leaves
        assert case.bind(*inputs)().dtype == inputs[-1].dtype
    assert len(leaves) == count and is_accurate(case, inputs)


@pytest.mark.parametrize("name", ["x", *PARAMETERS])
def test_the_check_sees_a_fault_in_any_gradient(name):
    index = ["x", "mask", *PARAMETERS].index(name)

    def faulty(*inputs):
        x, *rest = inputs = [each.clone() for each in inputs]
        inputs[index].register_hook(lambda grad: grad * 1.5)
        return ck.trimul(x, "outgoing", *rest)

    case = cases.case(f"{SMALL},train,autocast,bias", faulty)
    assert not is_accurate(case, case.make_inputs("cpu"))


def test_inplace_cannot_train(capsys):
    assert main(["bench", f"{SMALL},frozen,inplace"]) == 2
    assert "inplace has no backward pass" in capsys.readouterr().err


def test_the_floor_is_that_of_nine_kernels():
    size = 1024 * 1024 * 128 * 2  # of x, and of each of a, b and t
    floor = speed.floor(cases.case("trimul:1024,train"), devices.described("H100"))
    assert floor == pytest.approx(1e6 * (19 * size / 3.0e12 + 4 * 1024 * size / 790e12), rel=0.01)


@pytest.mark.gpu
def test_a_sharded_row_compares_a_rank_with_the_whole_call():
    row = sharded.row(cases.case("trimul:512,64,train"))
    assert row["accurate"] and 0.4 < row["share_of_whole"] < 1


@pytest.mark.parametrize(
    "name", [name for name in suites_named(["trimul-training*"]) if "sharded" not in name]
)
def test_a_suite_writes_its_rows(any_gpu, request, monkeypatch, tmp_path, name):
    """Our own call stands in for cuEquivariance's."""
    monkeypatch.setenv("CUDAKERN_TUNE", "off")
    monkeypatch.setattr(cases, "_cuequivariance", lambda: ck.trimul)
    monkeypatch.setattr(packages, "versions", lambda _: {})
    if is_pretended := "pretend_gpu" in request.fixturenames:
        monkeypatch.setattr(timing, "host_time", lambda *_: 1.0)
        monkeypatch.setattr(memory, "peak", lambda *_: 1.0)
    small = [cases.case(f"{SMALL},{'bf16' if is_pretended else 'autocast'},train,cueq")]
    monkeypatch.setitem(SUITES, name, dataclasses.replace(SUITES[name], cases=small))
    assert main(["bench", name, "--each", str(tmp_path)]) == 0
    (row,) = json.loads((tmp_path / f"{name}.json").read_text())["rows"]
    assert row[SUITES[name].plotted] > 0 and row["error"] == row["peer_error"] > 0
