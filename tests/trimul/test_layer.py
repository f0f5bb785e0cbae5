"""The TriMul layer: its parameters, its options, and loading Boltz's weights."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrize
from torch.testing import assert_close

import cudakern as ck
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_ins
from tests.accelerate.folding.models import assert_same, inputs


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("gate", ["output", "hidden"])
@pytest.mark.parametrize("bias", [False, True])
def test_is_the_op_on_its_parameters(direction, gate, bias, device):
    options = {"direction": direction, "gate": gate, "eps": 0.1}
    layer = randomised(ck.nn.TriangleMultiplication(64, 128, bias=bias, device=device, **options))
    x, mask = inputs(64, device)
    assert len(layer.state_dict()) == (12 if bias else 8)
    expected = ck.trimul(x, mask=mask, **layer.state_dict(), **options)
    assert_same(layer(x, mask), expected)
    assert_same(layer(x, mask, residual=True), x + expected)
    layer(x).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    with torch.no_grad():
        assert layer(x, mask, inplace=True) is x
    assert_same(x, expected)


def test_takes_boltzs_weights():
    boltz, layer = randomised(stand_ins.BoltzOutgoing(16)), ck.nn.TriangleMultiplication(16)
    layer.load_state_dict({key.replace(".", "_"): w for key, w in boltz.state_dict().items()})
    x, mask = inputs(16)
    assert_same(layer(x, mask), boltz(x, mask))


def test_dtype_precision_and_initial_values(device):
    x, _ = inputs(32, device)
    with torch.device("meta"):
        layer = ck.nn.TriangleMultiplication(32, bias=True, dtype=torch.float16)
    layer.to_empty(device=device).reset_parameters()
    assert {parameter.dtype for parameter in layer.parameters()} == {torch.float16}
    assert 0.05 < layer(x.half()).std() < 1
    narrow = ck.nn.TriangleMultiplication(32, precision="BF16", device=device)
    assert narrow(x).dtype == torch.bfloat16 and "precision='bfloat16'" in repr(narrow)


def test_copies_compiles_and_is_parametrised(device):
    layer, (x, mask) = randomised(ck.nn.TriangleMultiplication(32).to(device)), inputs(32, device)
    expected = layer(x, mask)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled):
        assert_same(twin(x, mask), expected)

    class Negate(torch.nn.Module):
        def forward(self, weight):
            return -weight

    parametrize.register_parametrization(layer, "p_out_weight", Negate())
    assert_close(layer(x, mask), -expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"width": 0}, ValueError, "width is 0"),
        ({"hidden_width": "incoming"}, TypeError, "hidden_width is 'incoming'"),
        ({"direction": "in"}, ValueError, "direction is 'in'"),
        ({"gate": "input"}, ValueError, "gate is 'input'"),
        ({"precision": "mxfp8"}, ValueError, "MXFP8"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
    ],
)
def test_refuses_wrong_options_at_once(options, error, message):
    with pytest.raises(error, match=message):
        ck.nn.TriangleMultiplication(**{"width": 8} | options)
