"""Inputs with NaN around them, and the comparison with float64."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import cudakern as ck
from cudakern.bench.accuracy import judge

ROOT = Path(__file__).resolve().parent.parent
LAYOUTS = ("nt", "nn", "tn", "tt")

prefers_gpu = pytest.mark.gpu if torch.cuda.is_available() else lambda test: test
"""For a test that uses a GPU if there is one, so that `-m gpu` includes it there."""


def kind_of(variant):
    """Such as "bf16", "tf32x3" or "fp8fast" for a matmul variant; or "grouped" or "simt"."""
    _, kernel, *rest = variant.name.split("_")
    return rest[1] if kernel in ("wgmma", "mma") else "grouped" if rest else "simt"


def runs_here(variant):
    """On the GPU at hand."""
    return variant.architecture == "portable" or torch.cuda.get_device_capability() == (9, 0)


def has_hoppers():
    """Whether Hopper's variants are built, and run on the GPU at hand."""
    return any(each.architecture == "sm90" and runs_here(each) for each in ck.variants())


def sm80(*ops):
    """The names of these ops' portable tensor-core variants."""
    return [each.name for op in ops for each in ck.variants(op) if "_sm80_" in each.name]


SIXTEEN_BIT = [each for each in ck.variants("matmul") if kind_of(each) in ("bf16", "f16")]
"""The tensor-core variants for plain 16-bit products."""
WGMMA = [variant for variant in SIXTEEN_BIT if variant.architecture == "sm90"]
needs_wgmma = pytest.mark.skipif(not WGMMA, reason="needs a build with CUDAKERN_ARCHS=9.0")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def guarded(*shape, dtype=torch.bfloat16, device="cuda", offset=8, pitch_step=8):
    """Random values, with NaN before and after every row and matrix. Integers have -1 for NaN."""
    *outer, columns = shape
    pitch = -(-(columns + 2 * offset) // pitch_step) * pitch_step
    guard = torch.nan if dtype.is_floating_point else -1
    buffer = torch.full([size + 2 for size in outer] + [pitch], guard, dtype=dtype, device=device)
    inner = buffer[(*(slice(1, -1) for _ in outer), slice(offset, offset + columns))]
    if not dtype.is_floating_point:
        return inner.random_(-128, 128)
    return (
        inner.copy_(torch.randn(shape, device=device)) if dtype.itemsize == 1 else inner.normal_()
    )


def operands(m, n, k, layout="nt", batch=(), **options):
    """A [M, K] and B [K, N]; a "t" is the transpose of a row-major matrix."""

    def matrix(rows, columns, letter):
        if letter == "t":
            return guarded(*batch, columns, rows, **options).mT
        return guarded(*batch, rows, columns, **options)

    return matrix(m, k, layout[0]), matrix(k, n, layout[1])


def assert_guards_intact(tensor):
    """All of the buffer behind `guarded()`'s view is still NaN, except the view itself."""
    buffer = tensor._base
    if tensor.is_floating_point():
        intact = buffer.isnan().sum()
    else:
        intact = (buffer == -1).sum() - (tensor == -1).sum()
    assert intact.item() == buffer.numel() - tensor.numel(), "the padding around it has changed"


def assert_product(result, a, b, bias=None, note=""):
    """`result` is `a @ b + bias`, within the bound for its K and by the accuracy rule."""
    exact = a.double() @ b.double() + (0 if bias is None else bias.double())
    assert result.shape == exact.shape, note
    magnitude = a.double().abs() @ b.double().abs() + (0 if bias is None else bias.double().abs())
    # Tensor cores truncate, so an addition may lose a whole unit in the last place.
    sum_eps = torch.finfo(torch.float64 if a.dtype == torch.float64 else torch.float32).eps
    out = torch.finfo(result.dtype)
    bound = (a.shape[-1] + 1) * sum_eps * magnitude + out.eps / 2 * (exact.abs() + out.tiny)
    wrong = ~((result.double() - exact).abs() <= bound)
    assert not wrong.any(), f"{note}: {wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}"

    if result.numel() >= 1024 and result.dtype == a.dtype != torch.float64:
        peers = a @ b if bias is None else torch.nn.functional.linear(a, b.T, bias)
        assert (verdict := judge(result, peers, exact)).accurate, f"{note}: {verdict}"


def run_python(code, **environment):
    """Run a program in a new process, and return what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
