"""The layers under test, real and stand-in, and the ways in which their models call them."""

import copy
import importlib.util
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import cudakern as ck
from cudakern.acceleration.folding import Accelerated
from cudakern.bench.packages import imported
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_ins


def real(module):
    """Import a module of a model's package, or skip the test."""
    package = module.partition(".")[0]
    if module not in sys.modules and not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}; run `make test-models`")
    return imported(module)


def _named(module, outgoing, prefix="TriangleMultiplication"):
    return getattr(module, prefix + ("Outgoing" if outgoing else "Incoming"))


def esmfold(c, h, outgoing):
    from transformers.models.esm import modeling_esmfold as module  # noqa: PLC0415 (slow)

    config = SimpleNamespace(pairwise_state_dim=c)
    return module.EsmFoldTriangleMultiplicativeUpdate(config, outgoing)


def esmfold2(c, h, outgoing):
    from transformers.models.esmfold2 import modeling_esmfold2 as module  # noqa: PLC0415 (slow)

    config = SimpleNamespace(pairwise_hidden_size=c, chunk_size=16)
    return module.EsmFold2TriangleMultiplicativeUpdate(config, outgoing)


def boltz(c, h, outgoing):
    return _named(real("boltz.model.layers.triangular_mult"), outgoing)(c)


def protenix(c, h, outgoing):
    return _named(real("protenix.model.triangular.triangular"), outgoing)(c, h)


def openfold3(prefix):
    module = "openfold3.core.model.layers.triangular_multiplicative_update"
    return lambda c, h, outgoing: _named(real(module), outgoing, prefix)(c, h)


def _like(kind, **options):
    return lambda c, h, outgoing: kind(c, h, outgoing, **options)


def _like_boltz(prefix):
    return lambda c, h, outgoing: _named(stand_ins, outgoing, prefix)(c)


class Model(NamedTuple):
    build: Callable
    calls: list[dict]
    """Flags that the model's own code can run anywhere."""
    kernels: tuple[dict, ...] = ({},)
    """Flags that choose a kernel, and leave the result and `z` as they are."""
    widths: tuple[tuple[int, int], ...] = ((128, 128), (64, 64))
    batches: tuple[tuple[int, ...], ...] = ((2,),)
    needs_mask: bool = False


IN_PLACE = {"inplace_safe": True, "_add_with_inplace": True}
_FLAGS = [
    {},
    {"_add_with_inplace": True},
    {"inplace_safe": True},
    IN_PLACE,
    IN_PLACE | {"_inplace_chunk_size": 4},
]
_OPENFOLD = {"calls": _FLAGS, "batches": ((), (2,))}
_OPENFOLD3 = {"calls": _FLAGS, "batches": ((1,), (2, 1))}
_TRITON = ({}, {"use_triton_triangle_kernels": True})
_PROTENIX = {
    "calls": _FLAGS,
    "widths": ((128, 128), (64, 128), (256, 256)),
    "batches": ((), (2,)),
}
_BOLTZ = {"calls": [{}], "kernels": ({}, {"use_kernels": True}), "needs_mask": True}

MODELS = {
    "esmfold": Model(esmfold, **_OPENFOLD),
    "esmfold2": Model(esmfold2, [{}], widths=((256, 256),)),
    "like-openfold": Model(_like(stand_ins.OpenFold, bias=True), **_OPENFOLD),
    "like-openfold-fused": Model(
        _like(stand_ins.OpenFoldWithKernels, bias=True, fused=True),
        kernels=({}, {"use_cuequivariance_multiplicative_update": True}),
        **_OPENFOLD,
    ),
    "like-openfold3": Model(_like(stand_ins.OpenFold3), kernels=_TRITON, **_OPENFOLD3),
    "like-openfold3-without-triton": Model(_like(stand_ins.OpenFold3WithoutTriton), _FLAGS),
    "like-protenix": Model(_like(stand_ins.Protenix), **_PROTENIX),
    "like-boltz": Model(_like_boltz("Boltz"), **_BOLTZ),
    "like-boltz-without-kernels": Model(_like_boltz("BoltzWithoutKernels"), [{}], needs_mask=True),
    "boltz": Model(boltz, **_BOLTZ),
    "protenix": Model(protenix, **_PROTENIX),
    "openfold3": Model(openfold3("TriangleMultiplication"), kernels=_TRITON, **_OPENFOLD3),
    "openfold3-fused": Model(openfold3("FusedTriangleMultiplication"), **_OPENFOLD3),
}


def each_model(*names):
    """Parametrises `model`: all of them, or those whose names hold one of these."""
    cases = [
        pytest.param(model, id=name, marks=() if name[:3] in ("esm", "lik") else pytest.mark.models)
        for name, model in MODELS.items()
        if not names or any(part in name for part in names)
    ]
    return pytest.mark.parametrize("model", cases)


def before_and_after(module, device="cpu", only="trimul"):
    before = randomised(module).to(device)
    after = ck.accelerate(copy.deepcopy(before), only=only)
    assert any(isinstance(each, Accelerated) for each in after.modules())
    return before, after


def inputs(c, device="cpu", batch=(1,), n=13):
    """`z`, and a mask that is not symmetric."""
    z = torch.randn(*batch, n, n, c, device=device)
    return z, (torch.rand(*batch, n, n, device=device) < 0.8).float()


def assert_same(result, expected, note=""):
    """For fp32."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), note
    assert expected.any() and (result - expected).norm() <= 1e-4 * expected.norm(), note
