import copy
import logging
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import cudakern as ck
from cudakern.bench.accuracy import judge

pytestmark = pytest.mark.usefixtures("everywhere")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        shared = nn.Linear(32, 32)
        self.body = nn.Sequential(shared, nn.GELU(), shared)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


class OwnForward(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_keeps_parameters_keys_ties_and_hooks(device):
    model, tokens = Tied().to(device), torch.arange(50, device=device)
    calls = []
    handle = model.head.register_forward_hook(lambda *_: calls.append("hook"))
    parameters, keys, expected = list(model.parameters()), list(model.state_dict()), model(tokens)

    assert ck.accelerate(model) is model
    assert type(model.head) is type(model.body[0]) and isinstance(model.head, ck.nn.Linear)
    assert model.body[0] is model.body[2] and model.head.weight is model.embedding.weight
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert_close(model(tokens), expected)
    handle.remove()
    model(tokens)
    assert calls == ["hook", "hook"]


def test_survives_copies_pickles_moves_and_checkpoints(device):
    plain, tokens = Tied().to(device), torch.arange(50, device=device)
    model = ck.accelerate(ck.accelerate(Tied()))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.to(device).load_state_dict(plain.state_dict())
        assert type(twin.head) is type(model.head) is not nn.Linear
        assert_close(twin(tokens), plain(tokens))
        assert twin.double()(tokens).dtype == torch.float64


def test_leaves_what_it_does_not_know_and_says_why(caplog):
    patched = nn.Linear(4, 4)
    patched.forward = lambda x: x
    model = nn.ModuleDict(
        {
            "own": OwnForward(4, 4),
            "patched": patched,
            "normed": parametrizations.weight_norm(nn.Linear(4, 4)),
            "lazy": nn.LazyLinear(4),
        }
    )
    kinds = [type(module) for module in model.values()]
    with caplog.at_level(logging.INFO, "cudakern"):
        ck.accelerate(model)
    assert [type(module) for module in model.values()] == kinds
    assert all(f"left {name} alone: " in caplog.text for name in model)
    assert "left own alone: we have no op for its forward" in caplog.text


def test_a_pruned_layer_stays_pruned():
    layer, x = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5), torch.randn(3, 8)
    expected = layer(x)
    assert isinstance(ck.accelerate(layer), ck.nn.Linear)
    assert_close(layer(x), expected)


def test_takes_modules_alone():
    with pytest.raises(TypeError, match="model is a dict"):
        ck.accelerate({})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_inputs(device, layout):
    layer = nn.Linear(8, 4, device=device)
    x = torch.nested.nested_tensor(
        [torch.randn(3, 8), torch.randn(5, 8)], layout=layout, device=device
    )
    expected, result = layer(x), ck.accelerate(layer)(x)
    assert_close((result + expected).unbind(), (2 * expected).unbind())
    assert layout != torch.jagged or result._maybe_max_seqlen == 5


def test_a_transformer_trains_as_accurately_as_before(device):
    model = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, activation="gelu", batch_first=True)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    model = model.to(device, torch.bfloat16)
    x, upstream = (torch.randn(4, 33, 64, device=device, dtype=torch.bfloat16) for _ in "xu")

    def results(model, dtype):
        y = model.to(dtype)(x.to(dtype))
        y.backward(upstream.to(dtype))
        return y.detach(), model.linear1.weight.grad, model.linear2.weight.grad

    exact = results(copy.deepcopy(model), torch.float64)
    ours = results(ck.accelerate(copy.deepcopy(model)), torch.bfloat16)
    for found in zip(ours, results(model, torch.bfloat16), exact, strict=True):
        assert found[2].any() and judge(*found).accurate
