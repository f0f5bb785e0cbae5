"""The compiled extension itself: its table, its code and its errors."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import cudakern as ck
from builder import units
from builder.request import read_request
from codegen.catalog import read_variants
from cudakern import native
from cudakern.selection import devices
from tests.fixtures.processes import ROOT, run_python
from tests.fixtures.tensors import meta


def test_the_table_is_the_templates_list():
    listed = read_variants(ROOT / "templates")
    rows = native.core.variants()
    assert [(r.name, tuple(r.tile), r.shared_bytes) for r in rows] == [
        (v.name, v.tile, v.shared_bytes) for v in listed
    ]
    build = native.build()
    for row, variant in zip(rows, listed, strict=True):
        fits = variant.architecture == "portable" or "9.0" in build.targets
        is_asked = variant.op in build.digests and (variant.starter or not build.starter)
        assert row.built == (fits and is_asked), row.name


def test_variants_by_op():
    assert ck.variants("linear") == ck.variants("matmul")
    tile = next(variant for variant in ck.variants() if variant.name == "matmul_tile")
    assert (tile.op, tile.architecture) == ("matmul", "portable") and torch.float64 in tile.dtypes
    with pytest.raises(ValueError, match=r"op is 'fft'.*matmul, linear"):
        ck.variants("fft")


def test_no_tuned_kernel_spills_or_serialises_its_wgmmas():
    reports = native.build().tuned_kernels
    built = {variant.name for variant in ck.variants()}
    listed = read_variants(ROOT / "templates")
    assert set(reports) == {f"{v.file_stem}.cu" for v in listed if v.tuned and v.name in built}
    for name, report in reports.items():
        assert report["registers"] > 0, name
        assert report["spill_bytes"] == report["stack_bytes"] == report["slowdowns"] == 0, name


def test_it_links_neither_torch_nor_cuda_and_exports_one_symbol():
    def tool(*command):
        return subprocess.check_output([*command, native.core.__file__], text=True)

    needed = re.findall(r"NEEDED.*\[(.+)\]", tool("readelf", "-d"))
    assert needed and not [name for name in needed if re.search("cuda|torch|c10", name)]
    assert tool("nm", "-D", "--defined-only").split()[2::3] == ["PyInit__C"]


def test_one_folder_includes_python_and_none_includes_torch():
    sources = [p for d in ("cudakern/csrc", "generated") for p in (ROOT / d).rglob("*.[ch]*")]

    def including(pattern):
        return [p for p in sources if re.search(f"#include .({pattern})", p.read_text())]

    assert {path.parent.name for path in including("pybind11|Python")} == {"python"}
    assert not including("torch|ATen|c10")


def test_the_skeletons_cost_models_are_in_any_build_and_in_their_users_digests(monkeypatch):
    settings = {"CUDAKERN_OPS": "matmul,max_pool", "CUDAKERN_ARCHS": "9.0"}
    request = read_request(units.known_ops(), settings)
    models = {units.CSRC / each for each in ("sm80/cost.cpp", "sm90/cost.cpp")}
    alone = units.kernel_units(dataclasses.replace(request, ops=("max_pool",)))
    assert models < {unit.source for unit in alone}

    def digests():
        return [
            units.family_digest(units.kernel_units(request), op) for op in ("matmul", "max_pool")
        ]

    matmul, max_pool = digests()
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"\n" * (path in models))
    assert digests()[0] != matmul and digests()[1] == max_pool


def test_the_stopwatch_fills_nothing_for_a_part_with_no_inputs():
    """Such as the norm, with no weight or bias, of a tensor that its convolution writes."""
    written = native.core.Tensor("float32", (8, 8), (8, 1), 16, True)
    problem, device = native.core.Problem([written, None], {}), devices.described("H100").handle
    watch = native.core.Stopwatch(problem, device, [], random_inputs=True)
    watch.load([], 256, 0)  # any launch would fail, on a described GPU
    assert watch.scratch_bytes == 8 * 8 * 4


def test_an_op_that_was_not_built(built_as):
    built_as(digests={"conv": "0"})
    with pytest.raises(RuntimeError, match=r"without matmul.*`CUDAKERN_OPS=conv,matmul p"):
        ck.explain(ck.matmul, meta(8, 8), meta(8, 8))


def test_a_gpu_that_it_was_not_built_for(built_as):
    built_as(architectures=[(86, False)])
    with pytest.raises(RuntimeError, match=r'8\.6, and NVIDIA H100.*CUDAKERN_ARCHS="8\.6 9\.0" p'):
        ck.explain(ck.matmul, meta(8, 8), meta(8, 8), gpu="H100")


def test_which_gpus_a_build_runs_on():
    build = dataclasses.replace(native.build(), architectures=[(86, False), (100, True)])
    assert [n for n in (80, 86, 89, 90, 100, 120) if build.runs_on(n)] == [86, 89, 100, 120]
    assert [n for n in (80, 86, 89, 90, 100, 103, 120) if build.needs_ptx(n)] == [120]


@pytest.fixture
def checkout(tmp_path):
    for folder in ("cudakern", "generated"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    if native.CHECKOUT != ROOT:  # the tests run against an installed package
        shutil.copytree(native.CHECKOUT / "cudakern", tmp_path / "cudakern", dirs_exist_ok=True)
    return tmp_path


def error_of_a_call_in(checkout):
    return run_python(f"""
        import sys
        sys.path.insert(0, {str(checkout)!r})
        import torch, cudakern as ck
        a = torch.ones(4, 4)
        assert ck.matmul(a, a).eq(4).all()
        try:
            if torch.cuda.is_available():
                ck.matmul(a.cuda(), a.cuda())
            ck.explain(ck.matmul, a, a)
        except RuntimeError as error:
            print(error)
    """)


def test_an_extension_older_than_generated(checkout):
    assert not native.build().changed_sources(checkout)
    with (checkout / "generated/registry.cpp").open("a") as file:
        file.write("\n")
    error = error_of_a_call_in(checkout)
    assert "generated/registry.cpp has changed" in error and "build_ext --inplace" in error


def test_an_install_without_kernels_runs_on_the_cpu(checkout):
    shutil.rmtree(checkout / "generated")
    for extension in checkout.rglob("_C*.so"):
        extension.write_bytes(b"")  # an editable install's finder would supply a missing one
    error = error_of_a_call_in(checkout)
    assert "kernels are not built" in error and "pip install ." in error
