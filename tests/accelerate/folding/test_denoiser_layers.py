"""The denoisers' adaptive norms, transitions and attention, called as their transformers do."""

import contextlib

import pytest
import torch

from cudakern.acceleration.folding import Accelerated
from tests.accelerate.folding import stand_in_denoisers as like
from tests.accelerate.folding.models import assert_same, before_and_after, real
from tests.fixtures.recorder import Recorder
from tests.fixtures.variants import has_hopper_variants

pytestmark = pytest.mark.usefixtures("untuned")

C, C_S, C_Z, N, HEADS = 32, 24, 16, 13, 2
_BOLTZ, _PROTENIX = "boltz.model.modules.transformersv2", "protenix.model.modules.transformer"
_OPENFOLD3 = "openfold3.core.model.layers"


def _mask(*batch, n=N):
    return (torch.rand(*batch, n) + (torch.arange(n) == 0) > 0.3).float()


def _conditioned():
    """The samples have their own conditioning, or share it."""
    return [{"a": torch.randn(2, 3, N, C), "s": torch.randn(2, x, N, C_S)} for x in (3, 1)]


def _masked():
    return [*_conditioned(), *(each | {"mask": _mask(2, 1)} for each in _conditioned())]


def _boltz_attention():
    """Over tokens, with three samples of each item; and over windows of atoms."""
    s, z = torch.randn(6, N, C), torch.randn(2, N, N, 4, HEADS)[:, :, :, 1]
    window = {"z": torch.randn(6, N, 40, HEADS), "k_in": torch.randn(6, 40, C)}
    return [
        {"s": s, "z": z, "mask": _mask(6), "k_in": s, "multiplicity": 3},
        {"s": s, "mask": _mask(6, n=40), **window},
    ]


def _boltz_layer():
    tokens = {"a": torch.randn(6, N, C), "s": torch.randn(6, N, C_S), "mask": _mask(6)}
    window = {"bias": torch.randn(6, N, 2 * N, HEADS), "to_keys": lambda x: x.repeat(1, 2, 1)}
    return [tokens | {"bias": torch.randn(2, N, N, HEADS), "multiplicity": 3}, tokens | window]


def _atom_attention():
    """The samples share their pairs."""
    window = {"z": torch.randn(2, 1, 4, 4, 8, C_Z), "n_queries": 4, "n_keys": 8}
    return [each | window | {"inplace_safe": x} for each in _conditioned() for x in (False, True)]


def _pair_attention():
    return [x | {"z": torch.randn(2, own, N, N, C_Z)} for x in _conditioned() for own in (1, 3)]


def _openfold3_attention():
    return [*_pair_attention(), *(each | {"mask": _mask(2, 1)} for each in _pair_attention())]


def _protenix_attention():
    given = {"a": torch.randn(3, N, C), "s": torch.randn(3, N, C_S), "z": torch.randn(1, C_Z, N, N)}
    return [*_pair_attention(), given | {"enable_efficient_fusion": True}]


LAYERS = {
    "like-norm": (lambda: like.AdaLN(C, C_S), _conditioned),
    "like-transition": (lambda: like.ConditionedTransition(C, C_S), _conditioned),
    "like-boltz-attention": (lambda: like.BoltzAttentionPairBias(C), _boltz_attention),
    "like-boltz-attention-layer": (lambda: like.DiffusionTransformerLayer(C, C_S), _boltz_layer),
    "like-protenix-atoms": (lambda: like.AtomAttentionPairBias(C, C_S, C_Z), _atom_attention),
    "like-openfold3-attention": (
        lambda: like.DiffusionAttentionPairBias(C, C_S, C_Z),
        _openfold3_attention,
    ),
    "boltz-transition": (lambda: real(_BOLTZ).ConditionedTransitionBlock(C, C_S), _conditioned),
    "boltz-attention": (
        lambda: real(_BOLTZ).AttentionPairBias(C, None, HEADS, compute_pair_bias=False),
        _boltz_attention,
    ),
    "boltz-attention-layer": (
        lambda: real(_BOLTZ).DiffusionTransformerLayer(HEADS, C, C_S),
        _boltz_layer,
    ),
    "protenix-atoms": (
        lambda: real(_PROTENIX).AttentionPairBias(
            n_heads=HEADS, c_a=C, c_s=C_S, c_z=C_Z, cross_attention_mode=True
        ),
        _atom_attention,
    ),
    "protenix-transition": (
        lambda: real(_PROTENIX).ConditionedTransitionBlock(C, C_S),
        _conditioned,
    ),
    "protenix-attention": (
        lambda: real(_PROTENIX).AttentionPairBias(n_heads=HEADS, c_a=C, c_s=C_S, c_z=C_Z),
        _protenix_attention,
    ),
    "openfold3-transition": (
        lambda: real(f"{_OPENFOLD3}.transition").ConditionedTransitionBlock(C, C_S, 2),
        _masked,
    ),
    "openfold3-attention": (
        lambda: real(f"{_OPENFOLD3}.attention_pair_bias").DiffusionAttentionPairBias(
            C, C, C, C_S, C_Z, C // HEADS, HEADS
        ),
        _openfold3_attention,
    ),
}
each_layer = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if "like" in x else pytest.mark.models) for x in LAYERS]
)


def forms_and_calls(name, device):
    build, calls = LAYERS[name]
    before, after = before_and_after(build(), device, "folding")
    assert isinstance(after, Accelerated)
    moved = [{k: x.to(device) if torch.is_tensor(x) else x for k, x in c.items()} for c in calls()]
    return before, after, moved


def ops_of(layer, given):
    with Recorder() as recorder:
        layer(**given)
    return {op.name() for op in recorder.ops}


@each_layer
@torch.no_grad()
def test_fp32_inference_runs_on_our_ops(name, device):
    before, after, calls = forms_and_calls(name, device)
    for given in calls:
        assert_same(after(**given), before(**given), [*given])
        ops = ops_of(after, given)
        if device == "cuda" and not has_hopper_variants():
            assert ops & {"aten::addmm", "aten::mm"}, "the products should stay on cuBLAS"
            continue
        assert not ops & {"aten::addmm", "aten::mm", "aten::_softmax"} or "protenix" in name
        assert ("cudakern::triangle_attention" in ops) == ("attention" in name)
        assert any(each.startswith("cudakern::") for each in ops)


@pytest.mark.gpu
@each_layer
@torch.no_grad()
def test_an_autocast_to_float32_changes_nothing(name):
    _, after, (given, *_) = forms_and_calls(name, "cuda")
    plain = ops_of(after, given)
    with torch.autocast("cuda", torch.float32):
        assert {x for x in plain if x.startswith("cudakern::")} <= ops_of(after, given)


@each_layer
@pytest.mark.parametrize("how", ["gradient", "autocast", "float64"])
def test_other_calls_are_the_models(name, how, device):
    before, after, (given, *_) = forms_and_calls(name, device)
    if how == "float64":
        before, after = before.double(), after.double()
        given = {key: x.double() if torch.is_tensor(x) else x for key, x in given.items()}
        if "-at" in name and name.startswith(("boltz", "protenix")):
            pytest.skip("the model's own code mixes float32 in")
    cast = torch.autocast(device, torch.bfloat16) if how == "autocast" else contextlib.nullcontext()
    with torch.set_grad_enabled(how == "gradient"), cast:
        assert torch.equal(after(**given), before(**given))


@each_layer
@torch.no_grad()
def test_a_hook_on_any_sublayer_still_runs(name):
    before, after, (given, *_) = forms_and_calls(name, "cpu")
    for path, sublayer in [*before.named_modules()][1:]:
        both = sublayer, after.get_submodule(path)
        handles = [each.register_forward_hook(lambda _, __, y: 2 * y) for each in both]
        assert_same(after(**given), before(**given), path)
        for each in handles:
            each.remove()
