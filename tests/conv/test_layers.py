"""The convolution and pooling layers, and which of a model's layers are converted to them."""

import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import cudakern as ck
from cudakern.nn.overlay import Overlay
from tests.accelerate.compare import assert_same, before_and_after, images

pytestmark = pytest.mark.usefixtures("everywhere")


@pytest.fixture(params=["ours", "converted"])
def pair(request, device):
    """Gives PyTorch's layer, and the same as one of ours or after `accelerate`."""

    def make(layer):
        before, after = before_and_after(layer, device)
        kind = getattr(ck.nn, type(layer).__name__)
        assert isinstance(after, kind)
        if request.param == "ours":
            after.__class__ = kind
        return before, after

    return make


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": 2, "padding": 2, "groups": 2},
        {"kernel_size": 2, "padding": "same", "dilation": 3, "bias": False},
        {"kernel_size": 2, "padding": "valid"},
    ],
)
def test_convolutions(device, pair, dims, mode, options):
    name = f"Conv{dims}d"
    before, after = pair(getattr(nn, name)(4, 6, padding_mode=mode, **options))
    x = images(device, 2, 4, *(5, 6, 4)[:dims])
    assert_same(before, after, x)
    assert_same(before, after, x[0])


@pytest.mark.parametrize("output_size", [None, (9, 13), (2, 6, 10, 13)])
def test_transposed_convolutions(device, pair, output_size):
    layer = nn.ConvTranspose2d(4, 6, 3, 2, (1, 0), output_padding=1, groups=2)
    before, after = pair(layer)
    assert_same(before, after, images(device), output_size)
    with pytest.raises(ValueError, match="requested an output size"):
        after(images(device), (20, 20))


@pytest.mark.parametrize(
    "window", [(2,), (3, 2, 1), ((2, 3), 1, 1, 2), (2, None, 0, 1, False, True)]
)
def test_max_pools(device, pair, window):
    before, after = pair(nn.MaxPool2d(*window))
    assert_same(before, after, images(device))
    assert "cudakern::" in after(images(device).requires_grad_()).grad_fn.name()


def test_indices_and_integers_stay_with_pytorch():
    x = torch.randn(2, 3, 4, 4)
    assert_close(*(kind(2, return_indices=True)(x) for kind in (ck.nn.MaxPool2d, nn.MaxPool2d)))
    assert_close(ck.nn.MaxPool2d(2)((9 * x).int()), nn.MaxPool2d(2)((9 * x).int()))


@pytest.mark.parametrize(
    ("only", "converted"),
    [("conv", [0]), ("max_pool", [2]), ("linear", [3]), ("trimul", []), (None, [0, 2, 3])],
)
def test_only(only, converted):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Linear(3, 3))
    ck.accelerate(model, only=only)
    assert [i for i, m in enumerate(model) if isinstance(m, Overlay)] == converted
    assert (type(model) is not nn.Sequential) == (0 in converted)  # the last fuses with nothing


def test_leaves_what_it_does_not_know_and_says_why(caplog):
    class Standardised(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean(), bias)

    patched = nn.Conv2d(4, 4, 1)
    patched.forward = abs
    model = nn.ModuleDict(
        {
            "subclass": Standardised(4, 4, 1),
            "patched": patched,
            "normed": parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
            "lazy": nn.LazyConv2d(4, 1),
            "transposed": nn.ConvTranspose3d(4, 4, 1),
        }
    )
    kinds = [type(module) for module in model.values()]
    with caplog.at_level(logging.INFO, "cudakern"):
        ck.accelerate(model)
    assert [type(module) for module in model.values()] == kinds
    assert not [name for name in model if f"left {name} alone: " not in caplog.text]


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
        parametrizations.weight_norm,
        lambda conv: setattr(conv, "_conv_forward", lambda x, weight, _: torch.conv2d(x, -weight)),
    ],
)
def test_a_layer_may_be_pruned_parametrised_or_patched_afterwards(device, change):
    before, after = before_and_after(nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()), device)
    change(before[0]), change(after[0])
    assert_same(before, after, images(device))
