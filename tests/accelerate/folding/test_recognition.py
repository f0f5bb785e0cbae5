"""A layer that the op would not reproduce keeps the model's forward."""

import functools
import logging
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import cudakern as ck
from cudakern.acceleration.folding import Accelerated
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_ins
from tests.accelerate.folding.models import assert_same, before_and_after, each_model, inputs, real
from tests.fixtures.processes import run_python


class Linear(nn.Linear):
    """A low-rank adapter under the name of the class that it extends."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features)
        self.down = nn.Parameter(torch.ones(1, base.in_features))
        self.load_state_dict(base.state_dict(), strict=False)

    def forward(self, x):
        return super().forward(x) + x @ self.down.T


class Packed(torch.Tensor):
    pass


def _packed(layer):
    layer.linear_g.weight = nn.Parameter(layer.linear_g.weight.detach().as_subclass(Packed))


CHANGES = {
    "linear_z has hooks": lambda m: m.linear_z.register_forward_hook(lambda _, x, y: 2 * y),
    "linear_g has hooks": lambda m: m.linear_g.register_forward_pre_hook(lambda _, x: -x[0]),
    "linear_a_p has hooks": lambda m: m.linear_a_p.register_full_backward_hook(lambda *_: None),
    "linear_b_p has hooks": lambda m: prune.l1_unstructured(m.linear_b_p, "weight", 0.5),
    "is a ParametrizedLinear": lambda m: parametrizations.weight_norm(m.linear_z),
    "not just a weight and a bias": lambda m: setattr(m, "linear_z", Linear(m.linear_z)),
    "is a Sequential": lambda m: setattr(m, "linear_z", nn.Sequential(m.linear_z, nn.Tanh())),
    "is a RMSNorm": lambda m: setattr(m, "layer_norm_out", nn.RMSNorm(16)),
    "has a replaced forward": lambda m: setattr(m.linear_z, "forward", torch.tanh),
    "differ in eps": lambda m: setattr(m.layer_norm_out, "eps", 1.0),
    "is a Packed": _packed,
}
OTHER_CHANGES = {
    "its forward was replaced": lambda m: setattr(m, "forward", functools.partial(m.forward)),
    "its compute was replaced": lambda m: setattr(m, "compute", functools.partial(m.compute)),
    "also has dropout": lambda m: setattr(m, "dropout", nn.Dropout()),
    "also has scale": lambda m: m.register_buffer("scale", torch.ones(())),
    "sigmoid has hooks": lambda m: m.sigmoid.register_forward_hook(lambda *_: None),
    "pinned to torch.float32": lambda m: setattr(m.linear_z, "precision", torch.float32),
    "is torch.complex64": lambda m: setattr(m, "linear_z", nn.Linear(16, 16, dtype=torch.cfloat)),
}


def _layer():
    return randomised(stand_ins.OpenFold(16, 16, True, bias=True))


def _assert_left(layer, reason, caplog):
    kind = type(layer)
    with caplog.at_level(logging.INFO, "cudakern"):
        ck.accelerate(nn.ModuleDict({"tri_mul": layer}), only="trimul")
    assert type(layer) is kind
    assert "left tri_mul alone: " in caplog.text and reason in caplog.text


@pytest.mark.parametrize("reason", CHANGES | OTHER_CHANGES)
def test_leaves_a_changed_layer_and_says_why(reason, caplog):
    (CHANGES | OTHER_CHANGES)[reason](layer := _layer())
    _assert_left(layer, reason, caplog)


@pytest.mark.parametrize("reason", CHANGES)
def test_a_later_change_brings_back_the_models_forward(reason, caplog):
    layers, (z, mask) = before_and_after(_layer()), inputs(16)
    for layer in layers:
        CHANGES[reason](layer)
    with caplog.at_level(logging.INFO, "cudakern"):
        for _ in range(2):
            assert torch.equal(layers[1](z, mask), layers[0](z, mask))
    assert caplog.text.count(reason) == 1


@each_model()
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # ESMFold's indexing
@torch.no_grad()
def test_the_models_forward_gets_every_flag(model):
    layers, (z, mask) = before_and_after(model.build(16, 16, False)), inputs(16)
    for layer in layers:
        next(layer.children()).register_forward_hook(lambda _, x, y: -y)
    for flags in model.calls:
        assert torch.equal(*(layer(z.clone(), mask, **flags) for layer in layers))


def test_a_hook_counts_only_while_it_is_there():
    (before, after), (z, mask) = before_and_after(_layer()), inputs(16)
    with after.linear_z.register_forward_hook(lambda _, x, y: 2 * y):
        assert_same(after(z, mask), 2 * before(z, mask))
    with mock.patch.object(stand_ins.TriMul, "compute", side_effect=AssertionError):
        after(z, mask)


class Logged(stand_ins.BoltzOutgoing):
    def forward(self, x, mask, use_kernels=False):
        print(x.shape)
        return super().forward(x, mask)


class Chunked(stand_ins.BoltzOutgoing):
    def compute(self, x, mask, outgoing):
        return super().compute(x, mask, outgoing)


class Residual(stand_ins.BoltzTriMul):
    def forward(self, x, mask):
        return x + self.compute(x, mask, True)


class Unmasked(stand_ins.BoltzTriMul):
    def forward(self, x, mask):
        return self.compute(x, torch.ones_like(mask), True)


class MisnamedOutgoing(stand_ins.BoltzTriMul):
    def forward(self, x, mask):
        return self.compute(x, mask, False)


class Dropping(stand_ins.BoltzTriMul):
    def forward(self, x, mask):
        return nn.functional.dropout(self.compute(x, mask, True), 0.1, self.training)


class Scaled(stand_ins.BoltzTriMul):
    def forward(self, x, mask, scale=1):
        return scale * self.compute(x, mask, True)


class NeedsGpu(stand_ins.BoltzTriMul):
    def forward(self, x, mask):
        raise NotImplementedError("no CPU kernel")


class Wrapped(stand_ins.BoltzTriMul):
    @torch.no_grad()
    def forward(self, x, mask):
        return self.compute(x, mask, True)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Logged, "Logged has its own forward"),
        (Chunked, "Chunked has its own compute"),
        (Wrapped, "the forward of Wrapped was replaced"),
        *((kind, "something else") for kind in (Residual, Unmasked, MisnamedOutgoing, Dropping)),
        (Scaled, "forward(x, mask, scale) is not the signature"),
        (NeedsGpu, "raised NotImplementedError: no CPU kernel"),
        (stand_ins.BoltzTriMul, "no forward"),
    ],
)
def test_leaves_lookalikes(kind, reason, caplog):
    layer = kind(16).eval()
    nn.init.zeros_(layer.p_out.weight)  # as in a fresh model
    _assert_left(layer, reason, caplog)


def test_linear_layers_are_converted_unless_only_says_otherwise(caplog):
    def model():
        return nn.Sequential(nn.Linear(16, 16), stand_ins.BoltzOutgoing(16), _layer())

    for only, expected in ((None, (1, 1)), ("linear", (1, 0)), ("trimul", (0, 1))):
        linear, boltz, _ = ck.accelerate(model(), only=only)
        assert (isinstance(linear, ck.nn.Linear), isinstance(boltz, Accelerated)) == expected
    caplog.clear()
    with caplog.at_level(logging.INFO, "cudakern"):
        _, boltz, _ = ck.accelerate(ck.accelerate(model(), only="linear"))
        assert isinstance(boltz, Accelerated)
        caplog.clear()
        ck.accelerate(model())
    assert "left" not in caplog.text
    with pytest.raises(ValueError, match="only is 'attention'; it must be"):
        ck.accelerate(model(), only="attention")


@pytest.mark.models
def test_protenixs_default_norm_which_cannot_run_on_a_cpu(monkeypatch):
    before = randomised(
        real("protenix.model.triangular.triangular").TriangleMultiplicationIncoming(16, 32)
    )
    monkeypatch.setitem(sys.modules, "fast_layer_norm_cuda_v2", mock.Mock())
    norm = real("protenix.model.layer_norm.layer_norm").FusedLayerNorm
    layer = type(before)(16, 32)
    layer.layer_norm_in, layer.layer_norm_out = norm(16), norm(32)
    ck.accelerate(layer).load_state_dict(before.state_dict())
    z, mask = inputs(16)
    assert_same(layer(z, mask), before(z, mask))


def test_no_model_is_imported():
    printed = run_python("""
        import sys, cudakern
        from tests.accelerate.folding import stand_ins
        print(cudakern.accelerate(stand_ins.Protenix(8, 8, True)).extra_repr())
        print({"boltz", "openfold", "openfold3", "protenix", "transformers"} & set(sys.modules))
    """)
    assert printed == "accelerated by cudakern\nset()\n"
