import dataclasses
import json
import re
import sys

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.bench import packages, report, speed
from cudakern.bench.accuracy import check_case, judge
from cudakern.bench.gemm import dense
from cudakern.bench.suites import DEMO, SUITES, suite_for, suites_named
from cudakern.bench.trimul import cases, eager, layer
from cudakern.bench.trimul.shape import Shape
from cudakern.cli import main
from cudakern.selection import devices, selector, shipped
from tests.fixtures.variants import needs_wgmma, prefers_gpu
from tests.trimul import oracle as trimul_oracle


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@prefers_gpu
def test_info(capsys, cache_dir):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert str(cache_dir) in printed and native.build().digests["matmul"] in printed
    assert ("registers" if torch.cuda.is_available() else "No CUDA GPU") in printed


def test_variants(capsys):
    assert main(["variants", "linear"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert names == [variant.name for variant in ck.variants("linear")]


@needs_wgmma
def test_the_demo_without_a_gpu(no_gpu, capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "No CUDA GPU" in printed and "An H100 would choose" in printed
    assert len(re.findall(r"^\d.* matmul_wgmma_sm90", printed, re.MULTILINE)) == len(DEMO["matmul"])
    assert printed.count(" trimul_") == len(DEMO["trimul"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench", "needs a CUDA GPU"),
        ("tune 8x8x8", "needs a CUDA GPU"),
        ("bench gem", "no suite is named 'gem'; there are gemm"),
        ("tune 8x8", "'8x8' is not a shape: the sizes must be 3 numbers"),
        ("tune 0x8x8", "from 1 up, not '0x8x8'; write MxNxK"),
        ("tune 8x8x8,nn,tn", "is not a shape"),
        ("tune 8x8x8,int4", "is not a shape"),
        ("tune trimul:701,128/128,incoming,fp16", "needs a CUDA GPU"),
        ("tune trimul:0", "'trimul:0' is not a shape; write trimul:[Bx]N"),
        ("tune trimul:64,fp16,tf32", "is not a shape"),
        ("tune trimul:64,sideways", "is not a shape"),
        ("bench trimul:64,hidden,cueq", "cuEquivariance has no hidden gate"),
        ("bench fft* --each .", "no suite is named 'fft*'"),
        ("bench trimul --each no/such", "cannot write no/such/trimul.json"),
        ("bench trimul --each . --json rows.json", "takes no --json"),
        ("bench --json no/such/folder.json", "cannot write no/such/folder.json"),
        ("bench --plot chart.txt", "must end in .png"),
        ("variants fft", "op is 'fft'"),
    ],
)
def test_mistakes_get_one_line(no_gpu, capsys, command, message):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("text", "strides"),
    [("2x3x5", [(5, 1), (5, 1)]), ("2X3x5, NN", [(5, 1), (3, 1)]), ("2x3x5,tn", [(1, 2), (3, 1)])],
)
def test_shapes_and_layouts(text, strides):
    case = dense.case(text)
    inputs = case.make_inputs("cpu")
    assert [each.stride() for each in inputs] == strides
    assert (case.ours(*inputs).shape, case.flops, case.moved_bytes) == ((2, 3), 60, 62)


def test_trimul_shapes():
    (case,) = suite_for(["TriMul:3x5, 16/8,mixed,hidden,bias"]).cases
    x, mask, *weights = case.make_inputs("cpu")
    assert (x.shape, x.dtype, mask.shape) == ((3, 5, 5, 16), torch.bfloat16, (3, 5, 5))
    assert {each.dtype for each in weights} == {torch.float32} and weights[-2].shape == (8, 16)


def test_trimuls_floor_is_that_of_three_kernels():
    size = 1024 * 1024 * 128 * 2  # of x, and of each of a, b and t
    floor = speed.floor(cases.case("trimul:1024"), devices.described("H100"))
    assert floor == pytest.approx(1e6 * (6 * size / 3.0e12 + 1024 * size / 790e12), rel=0.01)


@pytest.mark.parametrize("flags", ["", ",incoming,bias", ",hidden,residual,nomask", ",gpumode"])
def test_trimuls_eager_peer_and_its_sampled_rows_follow_the_formula(monkeypatch, flags):
    monkeypatch.setattr(eager, "_BLOCK_ELEMENTS", 1000)
    shape, rows = Shape.parse(f"trimul:2x11,16/8{flags}"), torch.tensor([0, 4, 10])
    inputs = shape.make_inputs("cpu")
    call = dict(zip(["x", "mask", *trimul_oracle.PARAMETERS], inputs, strict=True))
    exact = trimul_oracle.exact(call | shape.options | {"direction": shape.direction})
    wide = [None if each is None else each.double() for each in inputs]
    torch.testing.assert_close(eager.update(shape, *wide), exact)
    torch.testing.assert_close(eager.rows_of_update(shape, rows, inputs, True), exact[:, rows])


@pytest.mark.parametrize(
    "case",
    [
        *(cases.case(f"trimul:12,32,{words}") for words in ("mixed", "autocast", "gpumode,cauchy")),
        cases.against_ours_without("inplace", "trimul:60,16,incoming,residual"),
        cases.against_neighbour("trimul:15,32", "trimul:16,32"),
    ],
    ids=lambda case: case.label,
)
def test_trimuls_cases_on_the_cpu(case):
    inputs = case.make_inputs("cpu")
    with case.global_state("cpu"):
        assert check_case(case, inputs)["accurate"]
        assert case.peer(*inputs).dtype == case.ours(*inputs).dtype
    assert not torch.backends.cuda.matmul.allow_tf32


def test_the_benchmarked_layer_makes_our_plain_call():
    pytest.importorskip("transformers")
    case = layer.case("trimul:12,32,incoming,bias")
    inputs = case.make_inputs("cpu")
    with case.global_state("cpu"):
        assert torch.equal(case.ours(*inputs), case.peer(*inputs))


def test_a_pattern_names_suites():
    assert list(suites_named(["trimul-gpu*", "host"])) == [
        "trimul-gpumode",
        "trimul-gpumode-tolerance",
        "host",
    ]


def test_a_missing_peer_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", None)
    with pytest.raises(RuntimeError, match="pip install cuequivariance-torch"):
        packages.versions(SUITES["trimul"].packages)


def test_the_accuracy_rule_can_fail():
    exact = torch.randn(64, 64, dtype=torch.float64)
    rounded, one_off, not_finite = (exact.bfloat16() for _ in range(3))
    one_off[0, 0] += 0.1
    not_finite[0, 0] = torch.nan
    verdicts = [
        judge(x, rounded, exact).accurate for x in (rounded, rounded * 1.01, one_off, not_finite)
    ]
    assert verdicts == [True, False, False, False]


def test_table_and_plot(tmp_path):
    rows = [{"case": "8x8x8", "ratio": 0.9, "floor_us": None, "accurate": False, "noise": 0.1}]
    assert report.table(rows) == "case   ratio  floor_us  accurate\n8x8x8  0.900         -  NO"
    report.write_plot(tmp_path / "plot.svg", "a title", rows, "ratio")
    assert "8x8x8" in (tmp_path / "plot.svg").read_text()


@pytest.mark.gpu
def test_the_demo(capsys):
    assert main(["demo"]) == 0
    assert capsys.readouterr().out.count(" yes ") == sum(
        len(cases) for op, cases in DEMO.items() if op in native.build().digests
    )


@pytest.mark.gpu
def test_bench_writes_its_files(tmp_path):
    data, plot = tmp_path / "rows.json", tmp_path / "rows.png"
    assert main(["bench", "512x520x512", "--json", str(data), "--plot", str(plot)]) == 0
    result = json.loads(data.read_text())
    assert result["gpu"] == torch.cuda.get_device_name()
    assert result["digests"] == native.build().digests
    assert result["rows"][0]["accurate"] and plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "source"), [([], "cache"), (["--ship"], "shipped")])
def test_tune(tmp_path, monkeypatch, flags, source):
    if flags and (native.build().starter or native.shortfall(devices.present(0).capability)):
        pytest.skip("--ship needs every variant")
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "tables")
    assert main(["tune", "200x264x328,nn", *flags]) == 0
    selector.forget()
    assert ck.explain(ck.matmul, *dense.case("200x264x328,nn").make_inputs("cuda")).source == source


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "source"), [([], "cache"), (["--ship"], "shipped")])
def test_tune_stores_trimuls_contraction_too(tmp_path, monkeypatch, flags, source):
    if flags and (native.build().starter or native.shortfall(devices.present(0).capability)):
        pytest.skip("--ship needs every variant")
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "tables")
    assert main(["tune", "trimul:75,64,fp16", "trimul:150,64,inplace", *flags]) == 0
    selector.forget()
    case = cases.case("trimul:75,64,fp16")
    explanation = case.ask(ck.explain, case.make_inputs("cuda"))
    assert {each.source for each in (explanation, *explanation.parts)} == {source}


@pytest.mark.gpu
def test_bench_runs_each_suite_by_its_own_method(tmp_path, monkeypatch):
    columns = {"loop": "host_us", "inplace": "memory", "gpumode-tolerance": "share_of_tolerance"}
    for name in columns:
        small = dataclasses.replace(SUITES[f"trimul-{name}"], cases=[cases.case("trimul:75,tf32")])
        monkeypatch.setitem(SUITES, f"small-{name}", small)
    assert main(["bench", "small-*", "--each", str(tmp_path)]) == 0
    for name, column in columns.items():
        (row,) = json.loads((tmp_path / f"small-{name}.json").read_text())["rows"]
        assert row[column] > 0 and row["accurate"]
