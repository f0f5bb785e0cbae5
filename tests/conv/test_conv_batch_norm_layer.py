"""The `ConvBatchNorm2d` layer against PyTorch's separate modules."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import cudakern as ck
from tests.accelerate.compare import assert_same, images, randomised


class Plain(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1, bias=False, padding_mode="circular")
        self.norm = nn.BatchNorm2d(4, **options)

    def forward(self, x, residual=None):
        return F.silu(self.norm(self.conv(x)) + (0 if residual is None else residual))


def pair(device, **options):
    plain = randomised(Plain(**options)).to(device, torch.float64)
    ours = ck.nn.ConvBatchNorm2d(
        *(4, 4, 3, 1, 1),
        padding_mode="circular",
        activation="silu",
        device=device,
        dtype=torch.float64,
        **options,
    )
    ours.load_state_dict(plain.state_dict())
    return plain, ours


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"track_running_stats": False}, {"affine": False, "eps": 0.1}],
    ids=str,
)
def test_is_one_op_with_pytorchs_results_and_statistics(device, options):
    plain, ours = pair(device, **options)
    for training, residual in ((True, None), (True, images(device)), (False, images(device))):
        plain.train(training), ours.train(training)
        # Nothing goes through the child layer.
        assert_same(plain, ours, images(device), residual)


def test_statistics_that_are_no_longer_tracked_stay(device):
    plain, ours = pair(device)
    plain.norm.track_running_stats = ours.norm.track_running_stats = False
    assert_same(plain, ours, images(device))
    assert_same(plain.eval(), ours.eval(), images(device))


def test_from_modules_shares_them(device):
    plain, _ = pair(device)
    source = copy.deepcopy(plain.eval())
    ours = ck.nn.ConvBatchNorm2d.from_modules(source.conv, source.norm, "silu")
    assert ours.conv is source.conv and ours.norm is source.norm and not ours.training
    assert_same(plain, pickle.loads(pickle.dumps(ours)), images(device))


@pytest.mark.parametrize("child", ["conv", "norm"])
def test_a_childs_hook_fires(device, child):
    plain, ours = pair(device)
    for model in (plain, ours):
        getattr(model, child).register_forward_hook(lambda _, x, y: y.square())
    assert_same(plain, ours, images(device), images(device))


def test_a_converted_norm_synchronises(device, monkeypatch):
    """Two processes are simulated, where the other's batch is this one's plus 1."""
    calls = []

    def forward(norm, y):
        calls.append(norm)
        return nn.BatchNorm2d.forward(norm, torch.cat([y, y + 1]))[: len(y)]

    plain, ours = map(nn.SyncBatchNorm.convert_sync_batchnorm, pair(device))
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", forward)
    assert_same(plain, ours, images(device), images(device))
    assert calls[:2] == [plain.norm, ours.norm]


def test_autocast_gives_one_dtype_fused_or_not(device):
    layer, x = pair(device)[1].float(), images(device).float()
    with torch.autocast(device, torch.bfloat16):
        fused = layer(x, x)
        layer.norm.register_forward_hook(lambda *_: None)
        assert fused.dtype == layer(x, x).dtype == torch.bfloat16


@pytest.mark.parametrize("training", [False, True])
def test_compiles_to_one_graph(device, training):
    plain, ours = (each.train(training) for each in pair(device))
    x, residual = images(device), images(device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, residual), plain(x, residual))
    assert_close(ours.state_dict(), plain.state_dict())


def test_errors():
    layer, conv = ck.nn.ConvBatchNorm2d, nn.Conv2d(4, 6, 1)
    with pytest.raises(ValueError, match="activation is 'tanh'; it must be"):
        layer(4, 4, 1, activation="tanh")
    with pytest.raises(ValueError, match=r"x has shape \(4, 5, 5\); it must be \[N, C, H, W\]"):
        layer(4, 4, 1)(torch.ones(4, 5, 5))
    with pytest.raises(TypeError, match="conv is a Conv1d"):
        layer.from_modules(nn.Conv1d(4, 6, 1), nn.BatchNorm2d(6))
    with pytest.raises(TypeError, match="norm is a GroupNorm"):
        layer.from_modules(conv, nn.GroupNorm(2, 6))
    with pytest.raises(ValueError, match="norm has 4 features"):
        layer.from_modules(conv, nn.BatchNorm2d(4))
