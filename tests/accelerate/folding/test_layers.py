"""Attention layers and transitions, called on their own."""

import importlib.util
import inspect
import sys
import types

import pytest
import torch

import cudakern as ck
from cudakern.acceleration.folding import Accelerated
from tests.accelerate.folding import stand_in_blocks as like
from tests.accelerate.folding import stand_ins
from tests.accelerate.folding.blocks import BLOCKS, both_forms, each_block, tensors
from tests.accelerate.folding.models import assert_same, before_and_after, inputs, real
from tests.fixtures.recorder import Recorder

pytestmark = pytest.mark.usefixtures("untuned")


def ops_of(call):
    with Recorder() as recorder:
        call()
    return {op.name().removeprefix("cudakern::") for op in recorder.ops}


def layers_of(forms, part):
    """Each accelerated layer with `part` in its name, and the model's own."""
    before, after = (dict(each.named_modules()) for each in forms)
    names = [x for x in after if part in x.rpartition(".")[2] and isinstance(after[x], Accelerated)]
    assert names
    return [(before[name], after[name]) for name in names]


def options_of(layer, **choices):
    """No option, and each of these that its forward takes."""
    taken = inspect.signature(layer.forward).parameters
    return [{}, *({name: value} for name, value in choices.items() if name in taken)]


def assert_alike(before, after, device, *arguments, **options):
    """In fp32, and in the dtype that autocast gives."""
    assert_same(after(*arguments, **options), before(*arguments, **options), options)
    with torch.autocast(device, torch.bfloat16):
        found, expected = after(*arguments, **options), before(*arguments, **options)
    assert found.dtype == expected.dtype, options
    assert (found - expected).float().norm() < 0.05 * expected.float().norm(), options


@each_block("like", "esmfold-", "boltz2-template", "protenix-template", "openfold3-fused")
@torch.no_grad()
def test_triangle_attention(block, device):
    z, mask = inputs(block.width, device, (2,))
    mask[1, 3] = mask[1, :, 4] = 0
    for before, after in layers_of(both_forms(block, device), "tri_att"):
        assert inspect.signature(after.forward) == inspect.signature(before.forward)
        for options in options_of(before, transpose_bias=True, inplace_safe=True):
            for each in (mask, None):
                assert_alike(before, after, device, z, each, **options)
        for options in options_of(before, chunk_size=4):
            assert_same(after(z, mask, **options), before(z, mask))
        assert_alike(before, after, device, z.transpose(1, 2), mask.mT)
        assert ops_of(lambda: after(z, mask)) == {"triangle_self_attention"}  # noqa: B023
        with pytest.raises(TypeError, match="unexpected keyword argument 'masks'"):
            after(z, masks=mask)


@each_block()
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_transitions(block, training, device):
    forms = both_forms(block, device)
    for before, after in layers_of(forms, "mlp_" if hasattr(forms[0], "mlp_seq") else "transition"):
        before.training = after.training = training
        x, mask = inputs(next(before.parameters()).shape[-1], device, (2,))
        for options in options_of(before, chunk_size=4, mask=mask, ckpt_chunk_size=4):
            assert_alike(before, after, device, x, **options)
        assert "transition" in ops_of(lambda: after(x))  # noqa: B023


@each_block("like-boltz", "boltz2-post")
@torch.no_grad()
def test_a_denoisers_use_of_the_single_attention_keeps_the_models_code(block):
    before, after = (each.attention for each in both_forms(block))
    s, z, mask, _ = tensors(block, "cpu")
    assert {"pair_bias", "triangle_attention"} < ops_of(lambda: after(s, z, mask, s))
    for arguments in ((s, z, mask, -s), (s, z[:1], mask, s, 2), (s, z[:1], mask, s)):
        assert torch.equal(after(*arguments), before(*arguments))


@pytest.mark.models
def test_the_attention_of_boltz_1s_denoiser_and_openfold3s_atoms_is_left_alone():
    openfold3 = real("openfold3.core.model.layers.attention_pair_bias")
    layers = [
        real("boltz.model.layers.attention").AttentionPairBias(32, 16, 2, initial_norm=False),
        openfold3.CrossAttentionPairBias(32, 32, 32, 16, 16, 16, 2, n_query=2, n_key=4),
    ]
    ck.accelerate(torch.nn.ModuleList(layers), only="folding")
    assert not any(isinstance(each, Accelerated) for each in layers)


@pytest.fixture
def installed(monkeypatch):
    for name in ("cuequivariance_torch", "cuequivariance_ops_torch"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))


absent = pytest.mark.skipif(
    bool(importlib.util.find_spec("cuequivariance_torch")), reason="cuEquivariance is installed"
)


def test_an_installed_kernel_is_replaced_too(installed):
    _, after = before_and_after(like.BoltzTriangleAttention(16), only="folding")
    z, mask = inputs(16)
    assert ops_of(lambda: after(z, mask, use_kernels=True)) == {"triangle_self_attention_training"}
    with torch.no_grad():
        assert "triangle_self_attention" in ops_of(lambda: after(z, mask, use_kernels=True))


@absent
@each_block("like", "boltz", "protenix", "openfold3")
def test_no_call_needs_cuequivariance(block):
    """Not with a gradient, and not when a hook brings back the model's own code."""
    forms, given = both_forms(block), tensors(block, "cpu", 17)  # Protenix has a kernel from 17 on
    flags = block.kernels[0] if block.kernels else {}
    expected = forms[0](*given)[-1]
    assert_same(forms[1](*given, **flags)[-1], expected)
    for _, layer in layers_of(forms, "tri_"):
        next(layer.children()).register_forward_hook(lambda *_: None)
    assert_same(forms[1](*given, **flags)[-1], expected)


@absent
@torch.no_grad()
def test_a_trimuls_fallback_keeps_the_meaning_of_its_kernel_flag():
    z, mask = inputs(16)
    calls = {
        stand_ins.OpenFold3: {"use_cueq_triangle_kernels": True},
        stand_ins.OpenFold3WithoutTriton: {"use_cueq_triangle_kernels": True},
        stand_ins.Protenix: {"triangle_multiplicative": "cuequivariance"},
    }
    for kind, flags in calls.items():
        (before, after), given = before_and_after(kind(16, 16, True)), z.clone()
        after.linear_z.register_forward_hook(lambda *_: None)
        options = {"inplace_safe": True, "_add_with_inplace": True, **flags}
        assert_same(after(given, mask, **options), before(z, mask, **options))
        assert torch.equal(given, z)


@torch.no_grad()
def test_an_empty_batch():
    block = BLOCKS["like-boltz"]
    s, z = both_forms(block)[1](*(each[:0] for each in tensors(block, "cpu")))
    assert s.shape[:2] == z.shape[:2] == (0, 13)
