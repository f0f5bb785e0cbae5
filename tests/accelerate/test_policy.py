"""A converted layer takes our op where that pays, by the real rules, on a stand-in for the GPU."""

import pytest
import torch
from torch import nn

import cudakern as ck
from cudakern.acceleration import policy
from cudakern.bench.cublas import tf32
from cudakern.compat import watching_ops
from tests.fixtures.variants import has_hopper_variants

BF16, FP32 = torch.bfloat16, torch.float32


def our_ops(model, shape, dtype=BF16, trains=False, layout=torch.contiguous_format, device="meta"):
    model, seen = ck.accelerate(model.to(device, dtype).train(trains)), []
    x = torch.ones(shape, dtype=dtype, device=device).contiguous(memory_format=layout)
    with torch.set_grad_enabled(trains), watching_ops(lambda op, *_: seen.append(op.name())):
        model(x)
    return [each.removeprefix("cudakern::") for each in seen if each.startswith("cudakern::")]


def compiled_ops(model, shape, dtype, is_dynamic=False):
    model, targets = ck.accelerate(model), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    options = {"backend": backend, "fullgraph": True, "dynamic": is_dynamic}
    with torch.no_grad():
        torch.compile(lambda x: 2 * model(x), **options)(
            torch.ones(shape, dtype=dtype, device="meta")
        )
    return [each.split(".")[1] for each in targets if each.startswith("cudakern.")]


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(policy, "builds", lambda *_: True)


def linear(k, n):
    return nn.Linear(k, n, device="meta")


def mlp(k, n):
    return nn.Sequential(linear(k, n), nn.GELU())


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype", "trains", "expected"),
    [
        (linear, (16, 768, 768), BF16, False, ["linear"]),
        (linear, (16, 768, 768), BF16, True, []),
        (linear, (16384, 4096, 4096), BF16, True, ["linear"]),
        (linear, (512, 4096, 4096), BF16, False, []),
        (linear, (16, 768, 768), FP32, False, []),
        (linear, (4096, 768, 768), FP32, True, ["linear"]),
        (linear, (4096, 768, 768), torch.float64, False, []),
        (mlp, (16, 768, 3072), BF16, True, []),
        (mlp, (131072, 768, 3072), BF16, True, ["fused_linear_training"]),
        (mlp, (512, 4096, 4096), BF16, False, ["fused_linear"]),
    ],
)
def test_products(hopper, kind, sizes, dtype, trains, expected):
    rows, k, n = sizes
    assert our_ops(kind(k, n), (rows, k), dtype, trains) == expected


@pytest.mark.parametrize("least", [policy.PRODUCT, policy.ACTIVATED_PRODUCT])
@pytest.mark.parametrize(
    ("dtype", "casts", "route"),
    [
        (FP32, False, policy.DIRECT),
        (FP32, False, policy.RECORDED),
        (FP32, True, policy.CAST),
        (FP32, True, policy.RECORDED),
        (BF16, False, policy.RECORDED),
    ],
)
def test_the_quick_refusal_ends_where_the_product_pays(monkeypatch, least, dtype, casts, route):
    monkeypatch.setattr(policy, "is_autocast_enabled", lambda: casts)
    call = policy.Call(BF16 if casts else dtype, route, True, route == policy.RECORDED)
    weight = torch.empty(100, 100, dtype=dtype, device="meta", requires_grad=True)
    limit = (policy.FP32_PRODUCT if call.dtype == FP32 else least)[route]
    for rows, pays in ((limit / 1e4 - 1, False), (limit / 1e4, True)):
        x = torch.empty(int(rows), 100, dtype=dtype, device="meta")
        with torch.set_grad_enabled(call.is_recorded):
            assert policy.is_slight(x, weight, least) is not pays
        assert policy.product_pays(call, x, weight, least) is pays


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("rows", [2, 100_000])
def test_a_nested_input_is_refused_quickly(rows):
    x = torch.nested.nested_tensor([torch.empty(rows, 8), torch.empty(1, 8)])
    assert policy.is_slight(x, torch.empty(4096, 8), policy.PRODUCT)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_fused_convolution_compiles_whole(hopper, is_dynamic):
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
    model = nn.Sequential(*layers).to("meta", BF16).eval()
    assert compiled_ops(model, (64, 8, 200, 200), BF16, is_dynamic) == ["conv2d", "max_pool2d"]


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype", "expected"),
    [
        (linear, (16384, 4096, 4096), BF16, []),
        (linear, (16, 768, 768), FP32, []),
        (linear, (4096, 768, 768), FP32, ["linear"]),
        (mlp, (4096, 768, 3072), BF16, []),
        (mlp, (32768, 768, 3072), BF16, ["fused_linear"]),
    ],
)
def test_products_in_a_compiled_model(hopper, kind, sizes, dtype, expected):
    rows, k, n = sizes
    assert compiled_ops(kind(k, n).to(dtype), (rows, k), dtype) == expected


def test_tf32_makes_an_fp32_product_like_a_narrow_one(hopper):
    with tf32(True):
        assert not our_ops(linear(768, 768), (4096, 768), FP32, trains=True)


def test_convolutions(hopper):
    shape, last = (32, 64, 56, 56), torch.channels_last
    assert our_ops(nn.Conv2d(64, 64, 1), shape, layout=last) == ["conv2d"]
    assert our_ops(nn.Conv2d(64, 64, 3), shape) == ["conv2d"]
    assert not our_ops(nn.Conv2d(64, 64, 3), shape, FP32)
    assert not our_ops(nn.Conv3d(64, 64, 3), (2, 64, 8, 8, 8))
    assert our_ops(nn.Conv1d(64, 64, 3), (8, 64, 100)) == ["conv1d"]
    assert our_ops(nn.Conv2d(64, 64, 3, groups=8), shape, layout=last) == ["conv2d"]
    assert not our_ops(nn.Conv2d(64, 64, 3, groups=8), shape, FP32, layout=last)
    for groups, expected in ((1, ["conv2d"]), (4, [])):  # a group's work is a share of the layer's
        layer = nn.Conv2d(512, 512, 3, groups=groups)
        assert our_ops(layer, (32, 512, 56, 56), trains=True)[:1] == expected
    assert not our_ops(nn.ConvTranspose2d(512, 8, 3), (32, 512, 56, 56), trains=True)
    assert not our_ops(nn.Conv2d(64, 64, 3), shape, trains=True, layout=last)
    assert not our_ops(nn.Conv2d(64, 64, 3), (0, 64, 8, 8), layout=last)
    assert not our_ops(nn.Conv2d(3, 64, 16, 16), (32, 3, 224, 224), FP32, layout=last)
    chain = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64))
    assert our_ops(chain, shape, trains=True) == ["conv_batch_norm"]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert not our_ops(nn.Conv2d(64, 64, 3), shape, FP32, layout=last)
        assert our_ops(nn.Conv2d(64, 64, 3, groups=64), shape, FP32) == ["conv2d"]


def test_the_starter_set_takes_only_what_it_fuses(hopper, monkeypatch):
    monkeypatch.setattr(policy, "builds", lambda *_: False)
    assert not our_ops(linear(768, 768), (16, 768))
    assert our_ops(mlp(768, 768), (4096, 768)) == ["fused_linear"]


def test_only_a_hopper_gpu_takes_our_ops(device):
    is_hopper = device == "cuda" and has_hopper_variants()
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    assert our_ops(model, (16384, 64), device=device) == ["fused_linear"] * is_hopper


def test_another_card_has_a_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    assert "only portable variants" in policy.shortfall("matmul", 0)
