"""Fixtures and hooks for all tests: GPU marks, a private tuning cache, and NaN-filled outputs."""

import ctypes
import dataclasses
import math
import os
import subprocess

import hypothesis
import pytest
import torch

import cudakern as ck
import tests.fixtures.cpu_torchvision  # noqa: F401
from cudakern import compat, native
from cudakern.acceleration import plans, policy
from cudakern.dispatch import launch, operator
from cudakern.selection import devices, selector

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers' thread pools would spin on each other
    torch.set_num_threads(1)


def pytest_report_header():
    try:
        build = native.build()
    except RuntimeError as error:  # tests on CPU tensors run all the same
        return str(error)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    variants = "the starter set" if build.starter else "all variants"
    return f"cudakern: {variants} for {build.targets}, digests {build.digests}; {gpu}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and PyTorch finds none")
    if item.get_closest_marker("large"):
        torch.cuda.empty_cache()  # or an earlier test's memory would count as taken
        if torch.cuda.mem_get_info()[0] < 30 << 30:
            pytest.skip("needs 30 GB of free GPU memory")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test starts from an empty tuning cache of its own, and from seed 0."""
    monkeypatch.setenv("CUDAKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDAKERN_TUNE", raising=False)
    selector.forget()
    operator._traced_forward_mode.clear()
    torch.manual_seed(0)
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def untuned():
    """For a test of many shapes, which has no time to autotune each."""
    with ck.tuning("off"):
        yield


@pytest.fixture
def everywhere(monkeypatch):
    """Our ops pay at any size and on any device, and in float64, where a difference is a fault."""
    monkeypatch.setattr(policy, "builds", lambda *_: True)
    monkeypatch.setattr(policy, "reaches", lambda _, least: least < math.inf)
    for name in ("is_slight", "is_slight_convolution", "is_small"):
        monkeypatch.setattr(policy, name, lambda *_: False)
    monkeypatch.setattr(policy, "NARROW", (*policy.NARROW, torch.float64))
    if not native.LOAD_ERROR:  # a plan of CPU tensors calls the ops, which compute
        exchange = compat.exchange_device
        monkeypatch.setattr(compat, "exchange_device", lambda x: x if x is None else exchange(x))
        monkeypatch.setattr(
            plans, "_is_on_gpu", lambda x: type(x) is torch.Tensor and not x.is_meta
        )
    torch.compiler.reset()
    plans._misses.clear()
    with ck.tuning("off"):
        yield


@pytest.fixture
def built_as(monkeypatch):
    """Changes fields of the build's record."""

    def change(**fields):
        changed = dataclasses.replace(native.build(), **fields)
        monkeypatch.setattr(native, "build", lambda: changed)

    return change


@pytest.fixture
def driver_for(tmp_path, monkeypatch):
    """Puts a library in the driver's place that supports this version of CUDA. None removes it."""
    load = ctypes.CDLL.__init__

    def install(version):
        library = tmp_path / f"libcuda-{version}.so"
        if version:
            number = version[0] * 1000 + version[1] * 10
            source = f"int cuDriverGetVersion(int* version) {{ *version = {number}; return 0; }}"
            subprocess.run(
                ["gcc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True
            )

        def load_instead(self, name, *args, **kwargs):
            load(self, library if name == "libcuda.so.1" else name, *args, **kwargs)

        monkeypatch.setattr(ctypes.CDLL, "__init__", load_instead)

    return install


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def poisoned(monkeypatch):
    """Outputs and workspace start as NaN, so an element that nothing wrote shows."""
    allocate = compat.empty_strided

    def full_of_nan(*layout):
        tensor = allocate(*layout)
        tensor.untyped_storage().fill_(255)
        return tensor

    monkeypatch.setattr(compat, "empty_strided", full_of_nan)


@pytest.fixture
def launches(monkeypatch):
    """CPU tensors take the route of an H100's, and no kernel runs. Lists (plan, addresses)."""
    if not any(each.architecture == "sm90" for each in ck.variants()):
        pytest.skip("needs a build with CUDAKERN_ARCHS=9.0")
    seen = []
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: not tensor.is_meta))
    monkeypatch.setattr(compat, "raw_stream", lambda _: 0)
    monkeypatch.setattr(compat, "exchange_device", lambda ordinal: ordinal)
    monkeypatch.setattr(compat, "empty_strided", torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(devices, "present", lambda _: devices.described("H100"))
    monkeypatch.setattr(native.core, "stream_sm_count", lambda *_: None)
    monkeypatch.setattr(selector, "_is_capturing", lambda _: False)
    real = native.core.Launch
    monkeypatch.setattr(native.core, "Launch", lambda first, _, *rest: real(first, None, *rest))
    with launch.noting(lambda prepared, addresses, _: seen.append((prepared.plan, addresses))):
        yield seen
    selector.forget()
