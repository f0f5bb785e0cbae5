"""The toolkit and the object cache, with the real compiler on tiny files."""

import functools
import os
import shutil

import pytest

from builder import BuildError, objects, toolkit, units
from builder.objects import ObjectCache, job_count
from builder.record import ptxas_report
from builder.toolkit import find_toolkit, remedy, try_toolkit
from builder.units import FLAGS, Unit


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAKERN_BUILD_CACHE", str(tmp_path / "objects"))
    for module in (units, objects):
        monkeypatch.setattr(module, "CSRC", tmp_path)
    return ObjectCache(find_toolkit(), tmp_path / "fallback")


def unit_of(folder, name, text):
    (folder / name).write_text(text)
    return Unit(folder / name, (*FLAGS, "-gencode=arch=compute_80,code=sm_80"))


def test_an_object_is_reused_until_a_header_or_flag_changes(cache, tmp_path, capsys):
    (tmp_path / "value.hpp").write_text("constexpr int kValue = 1;")
    unit = unit_of(tmp_path, "a.cpp", '#include "value.hpp"\nint value() { return kValue; }')
    assert not cache.holds(cache.find(unit))
    cache.compile([cache.find(unit)])
    assert "[1/1] a.cpp" in capsys.readouterr().out

    (tmp_path / "value.hpp").touch()
    assert cache.holds(cache.find(unit))
    assert not cache.holds(cache.find(Unit(unit.source, (*unit.flags, "-DOTHER"))))
    (tmp_path / "value.hpp").write_text("constexpr int kValue = 2;")
    assert not cache.holds(cache.find(unit))


def test_a_failed_compilation_shows_why_and_stores_nothing(cache, tmp_path):
    with pytest.raises(BuildError, match="no_such_name"):
        cache.compile([cache.find(unit_of(tmp_path, "a.cpp", "int x = no_such_name;"))])
    assert not list(cache.folder.iterdir())


def test_a_spill_is_reported(cache, tmp_path):
    source = """
        __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
          float kept[100];
          _Pragma("unroll") for (int i = 0; i < 100; ++i) kept[i] = x[i];
          _Pragma("unroll") for (int i = 0; i < 100; ++i) x[i] = kept[99 - i];
        }"""
    target = cache.find(unit_of(tmp_path, "crowded.cu", source))
    cache.compile([target])
    assert ptxas_report(target.log.read_text())["spill_bytes"] > 0


def test_only_old_objects_are_pruned(cache):
    for name in ("old-1.o", "new-1.o", "notes.txt"):
        (cache.folder / name).touch()
        if name != "new-1.o":
            os.utime(cache.folder / name, (0, 0))
    cache.prune()
    assert {path.name for path in cache.folder.iterdir()} == {"new-1.o", "notes.txt"}


def test_an_unwritable_cache_falls_back(cache, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUDAKERN_BUILD_CACHE", str(tmp_path / "file" / "objects"))
    assert ObjectCache(cache.toolkit, tmp_path / "fallback").folder == tmp_path / "fallback"


def test_jobs_fit_the_memory(monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(objects, "_free_memory", lambda: 7 << 30)
    assert job_count() == 3
    monkeypatch.setenv("MAX_JOBS", "5")
    assert job_count() == 5
    monkeypatch.setenv("MAX_JOBS", "0")
    with pytest.raises(BuildError, match="MAX_JOBS is '0'"):
        job_count()


def test_a_wrong_cuda_home_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match="has no bin/nvcc"):
        find_toolkit()


@pytest.mark.parametrize(
    ("named", "message"), [("", r"g\+\+ was not found. Install it"), ("g++-99", "CXX is 'g")]
)
def test_a_missing_compiler(tmp_path, monkeypatch, named, message):
    nvcc = find_toolkit().nvcc
    monkeypatch.setattr(toolkit, "_find_nvcc", lambda: nvcc)
    monkeypatch.setenv("CXX", named)
    monkeypatch.setattr(shutil, "which", functools.partial(shutil.which, path=tmp_path))
    with pytest.raises(BuildError, match=message):
        find_toolkit()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-gencode=arch=compute_999,code=sm_999"], "change CUDAKERN_ARCHS"),
        (["-Xcompiler=-U__GNUC__,-D__GNUC__=99"], r"too new for it: install g\+\+-1\d or older"),
    ],
)
def test_an_unfit_toolkit_fails_early_with_a_remedy(flags, message):
    with pytest.raises(BuildError, match=message) as caught:
        try_toolkit(find_toolkit(), ["-std=c++17", *flags])
    assert len(str(caught.value).splitlines()) == 2


def test_the_remedy_for_a_new_glibc():
    """nvcc's words with the headers of glibc 2.41 and 2.43."""
    clash = 'error: exception specification is incompatible with that of previous function "{}"'
    assert "CUDA 13.0 or later" in remedy(clash.format("cospi"))
    assert "CUDA 13.2 or later" in remedy(clash.format("cospi") + clash.format("rsqrt"))
