"""From the environment's settings to files and flags."""

import re

import pytest

from builder import BuildError, request
from builder.request import read_request, wants_extension
from builder.units import check_traits, family_digest, kernel_units, known_ops
from tests.fixtures.processes import ROOT

OPS = {"conv": [], "matmul": [], "trimul": ["matmul"]}


def units_for(**settings):
    return {unit.source.name: unit for unit in kernel_units(read_request({"matmul": []}, settings))}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9.0", "9.0"),
        ("9.0a; 8.6+PTX", "8.6+PTX 9.0"),
        ("sm_90,80, 9.0+ptx", "8.0 9.0+PTX"),
        ("12.0", "12.0"),
        ("All", "8.0 9.0+PTX"),
    ],
)
def test_architectures(text, expected):
    found = read_request(OPS, {"CUDAKERN_ARCHS": text}).architectures
    assert " ".join(map(str, found)) == expected


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("8.6 7.5 8.6", "8.6+PTX"), ("12.0 8.9", "8.9 12.0+PTX"), ("", request.EVERY_SUPPORTED)],
)
def test_the_default_is_the_gpus_found_or_else_all(gpus, listed, expected):
    gpus(listed)
    assert " ".join(map(str, read_request(OPS, {}).architectures)) == expected


def test_a_machine_with_only_older_gpus_is_told_so(gpus):
    gpus("7.0 7.5")
    with pytest.raises(BuildError, match=r"has compute capability 7\.5, and cudakern needs 8\.0"):
        read_request(OPS, {})
    assert read_request(OPS, {"CUDAKERN_ARCHS": "all"}).architectures


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CUDAKERN_ARCHS", "hopper"),
        ("CUDAKERN_ARCHS", "7.5"),
        ("CUDAKERN_ARCHS", "9"),
        ("CUDAKERN_OPS", "fft"),
        ("CUDAKERN_VARIANTS", "some"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(BuildError, match=f"{name} (has|is) '{value}'; it takes"):
        read_request(OPS, {name: value})


def test_none_needs_no_extension():
    assert not wants_extension({"CUDAKERN_ARCHS": "None"}) and wants_extension({})


def test_ops_narrow_the_build():
    assert read_request(OPS, {"CUDAKERN_OPS": "conv"}).ops == ("conv",)
    units = kernel_units(read_request(OPS, {"CUDAKERN_OPS": "conv", "CUDAKERN_ARCHS": "9.0"}))
    assert {unit.op for unit in units} == {"conv", None}


def test_a_family_brings_those_that_it_hands_work_to():
    def built(ops):
        return read_request(known_ops(), {"CUDAKERN_OPS": ops}).ops

    assert built("trimul") == ("activation_grad", "matmul", "trimul", "trimul_grad")
    assert built("matmul") == ("activation_grad", "matmul")
    assert built("max_pool") == ("max_pool",)


def test_each_file_gets_its_own_architectures():
    for name, unit in units_for(CUDAKERN_ARCHS="8.6 9.0+PTX").items():
        targets = re.findall(r",code=(\w+)", " ".join(unit.flags))
        portable = ["sm_86", "sm_90", "compute_90"] if name.endswith(".cu") else []
        assert targets == (["sm_90a"] if "sm90" in name else portable)
    assert not [name for name in units_for(CUDAKERN_ARCHS="8.6") if "sm90" in name]


def test_the_starter_set_has_the_catch_alls_and_its_own_digest():
    starter = units_for(CUDAKERN_ARCHS="9.0", CUDAKERN_VARIANTS="starter")
    every = units_for(CUDAKERN_ARCHS="9.0")
    assert {"matmul_tile.cu", "matmul_naive.cu"} < starter.keys() < every.keys()
    assert family_digest(starter.values(), "matmul") != family_digest(every.values(), "matmul")


def test_a_unit_depends_on_headers_that_it_includes_indirectly():
    units = units_for(CUDAKERN_ARCHS="9.0")
    hopper = next(unit for name, unit in units.items() if "sm90" in name)
    assert "tiling.cuh" in {path.name for path in hopper.inputs()}
    assert "tiling.cuh" not in {path.name for path in units["matmul_tile.cu"].inputs()}


def test_each_family_has_its_traits():
    for op in known_ops():
        check_traits(op)


@pytest.mark.parametrize(
    "text", ["namespace cudakern::fft {}", "namespace cudakern::conv { Traits traits(Problem) {} }"]
)
def test_a_family_without_its_traits_is_told_so(tmp_path, monkeypatch, text):
    monkeypatch.setattr("builder.units.CSRC", tmp_path)
    (tmp_path / "fft").mkdir()
    (tmp_path / "fft" / "fft.cpp").write_text(text)
    with pytest.raises(BuildError, match="csrc/fft defines `Traits traits"):
        check_traits("fft")


def test_the_two_lists_of_build_requirements_agree():
    block = re.search(r"^requires = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)
    lines = (ROOT / "requirements/build.txt").read_text().splitlines()
    assert re.findall(r'"(.+)"', block[1]) == [line for line in lines if not line.startswith("#")]
