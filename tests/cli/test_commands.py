import json

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.bench import gemm, report
from cudakern.bench.accuracy import judge
from cudakern.cli import main
from cudakern.selection import selector, shipped
from tests.oracle import needs_wgmma


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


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
    assert printed.count("matmul_wgmma_sm90") == len(gemm.DEMO)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench", "needs a CUDA GPU"),
        ("tune 8x8x8", "needs a CUDA GPU"),
        ("bench gem", "no suite is named 'gem'; there are gemm"),
        ("tune 8x8", "'8x8' is not a shape; write MxNxK"),
        ("tune 0x8x8", "sizes from 1 up"),
        ("tune 8x8x8,nn,tn", "is not a shape"),
        ("tune 8x8x8,int8", "is not a shape"),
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
    case = gemm.case(text)
    inputs = case.make_inputs("cpu")
    assert [each.stride() for each in inputs] == strides
    assert (case.ours(*inputs).shape, case.flops, case.moved_bytes) == ((2, 3), 60, 62)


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
    assert capsys.readouterr().out.count(" yes ") == len(gemm.DEMO)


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
    if flags and native.build().starter:
        pytest.skip("--ship needs every variant")
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "tables")
    assert main(["tune", "200x264x328,nn", *flags]) == 0
    selector.forget()
    assert ck.explain(ck.matmul, *gemm.case("200x264x328,nn").make_inputs("cuda")).source == source
