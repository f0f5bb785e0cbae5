"""The benchmarks of triangle attention, the transition, `pair_bias` and whole blocks."""

import pytest
import torch

import cudakern as ck
from cudakern.bench import packages, speed
from cudakern.bench.accuracy import check_case, judge
from cudakern.bench.pairwise import blocks, cases, eager
from cudakern.bench.pairwise.models import MODELS
from cudakern.bench.pairwise.shape import Shape
from cudakern.bench.parsing import parse
from cudakern.cli import main
from cudakern.selection import devices, selector
from tests.accelerate.folding.models import real
from tests.pairwise import oracle

each_text = pytest.mark.parametrize(
    "text",
    [
        "attention:19,d8,strided,bias16",
        "attention:19,autocast,padded",
        "attention-layer:19,c32,h2,nomask,tf32",
        "attention-layer:19,c32,ending,residual,inplace,autocast",
        "transition:19,c32,e2,relu,fp16",
        "transition:19,c32,residual,mixed",
        "pair-bias:19,c32,h3",
    ],
)


@each_text
def test_the_eager_peer_and_its_sampled_rows_follow_the_formula(monkeypatch, text):
    monkeypatch.setattr(eager, "_BLOCK_ROWS", 7)
    shape, rows = Shape.parse(text), torch.tensor([0, 4, 18])
    tensors = shape.make_tensors("cpu")
    op = cases.case(text).bind(*tensors.values()).func.__name__
    exact = oracle.exact({"op": op} | tensors | shape.options)
    wide = {name: x if name == "mask" else x.double() for name, x in tensors.items()}
    torch.testing.assert_close(eager.result(shape, wide), exact)
    sampled = eager.some_rows(shape, tensors, rows, exact=True)
    torch.testing.assert_close(sampled, eager.rows_of(shape, exact, rows))


@each_text
def test_cases_on_the_cpu(text):
    case = cases.case(text)
    inputs = case.make_inputs("cpu")
    with case.global_state("cpu"):
        assert check_case(case, inputs)["accurate"]
        assert case.peer(*inputs).dtype == case.ours(*inputs).dtype


@pytest.mark.parametrize(
    ("text", "microseconds"),
    [("attention:384", 60), ("attention-layer:384", 148), ("transition:384", 73)],
)
def test_floors(text, microseconds):
    floor = speed.floor(cases.case(text), devices.described("H100"))
    assert floor == pytest.approx(microseconds, rel=0.02)


@pytest.mark.parametrize(
    "text", ["attention:0", "attention:8,c64", "transition:8,cueq", "pairformer:alphafold,8"]
)
def test_a_wrong_text_is_answered_with_its_grammar(text):
    with pytest.raises(ValueError, match=f"is not a shape.*write {text.partition(':')[0]}:"):
        parse(text)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "esmfold2" else pytest.mark.models) for x in MODELS]
)
def test_blocks_on_the_cpu(name):
    """The CPU has no TF32, so there OpenFold3's own result is the exact one."""
    real(package := MODELS[name].package)
    assert packages.versions([package])[package]
    case = blocks.case(f"pairformer:{name},9")
    with case.global_state("cpu"):
        verdict = judge(*(samples := case.samples(case.make_inputs("cpu")))[:3])
    assert samples.exact.any() and (verdict.accurate or verdict.error < 1e-5)


@pytest.mark.gpu
def test_tune_stores_the_layers_parts():
    assert main(["tune", "attention-layer:75"]) == 0
    selector.forget()
    case = cases.case("attention-layer:75")
    assert {each.source for each in case.ask(ck.explain, case.make_inputs("cuda")).parts} == {
        "cache"
    }


@pytest.mark.parametrize("kind", ["attention", "attention-layer", "transition", "pair-bias"])
def test_a_training_step_is_checked_against_float64(kind):
    case = cases.case(f"{kind}:12,train")
    verdict = judge(*case.sample(*case.make_inputs("cpu"))[:3])
    assert verdict.accurate and verdict.error > 0
