"""`decompositions` takes each of our ops out of an exported program, and keeps its results."""

import copy

import pytest
import torch
from torch.testing import assert_close

import cudakern as ck
from tests.dispatch.test_eager_route import (
    averaging,
    outer_product_mean,
    self_attention,
    transition,
    trimul,
)


def codes(x):
    return ck.quantize_rows(x, torch.int8)


def scaled(a, b):
    (a, scale_a), (b, scale_b) = codes(a), codes(b)
    return ck.scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.float32)


def norm(x, mean, var):
    return ck.batch_norm(x, mean.detach(), var.detach().abs(), activation="relu")


def offsets():
    return torch.tensor([2, 2, 1, 7], dtype=torch.int32)


IMAGE, FILTER = (2, 4, 7, 6), (4, 4, 3, 3)
CALLS = {
    "matmul": (ck.matmul, (2, 3, 4), (4, 5)),
    "linear": (
        lambda *x: ck.linear(*x[:3], activation="gelu", residual=x[3]),
        (3, 4),
        (5, 4),
        (5,),
        (3, 5),
    ),
    "gated_linear": (ck.gated_linear, (3, 4), (6, 4), (6,)),
    "grouped_mm": (lambda a, b: ck.grouped_mm(a, b, offsets()), (9, 4), (4, 4, 5)),
    "scaled_mm": (lambda a, b: scaled(a.detach(), b.detach()), (3, 16), (5, 16)),
    "conv1d": (lambda x, w: ck.conv1d(x, w, padding="same"), (2, 4, 7), (3, 4, 2)),
    "conv2d": (
        lambda x, w: ck.conv2d(x.to(memory_format=torch.channels_last), w, activation="silu"),
        IMAGE,
        FILTER,
    ),
    "conv_transpose2d": (lambda x, w: ck.conv_transpose2d(x, w, None, 2, 1, 1), IMAGE, FILTER),
    "batch_norm": (norm, IMAGE, (4,), (4,)),
    "max_pool2d": (lambda x: ck.max_pool2d(x, 3, 2, 1, (1, 2), True, True), IMAGE),
    "add": (lambda a, b: ck.add(a, b, alpha=2), (3, 4), (4,)),
    "arange": (lambda x: x + ck.arange(4, device="cpu"), (4,)),
    "polynomial_activation": (ck.polynomial_activation, (3, 4)),
    "mixup": (lambda x: ck.mixup(x, x.detach(), 0.3, torch.tensor([2, 0, 1])), (3, 4)),
    "trimul": (trimul, (1, 5, 5, 8), (16, 8), (16, 8), (8, 8), (8, 8)),
    "triangle_attention": (ck.triangle_attention, *[(1, 3, 2, 5, 4)] * 3, (1, 1, 2, 5, 5)),
    "triangle_self_attention": (self_attention, (1, 5, 5, 8), *[(8, 8)] * 4, (2, 8), (8, 8)),
    "transition": (transition, (5, 8), (16, 8), (16, 8), (8, 16)),
    "pair_bias": (ck.pair_bias, (5, 6, 8), (3, 8)),
    "outer_product_mean": (outer_product_mean, (3, 5, 8), (2, 8), (3, 8), (4, 6)),
    "pair_weighted_averaging": (averaging, (3, 5, 8), (5, 5, 4), (2, 4), *[(8, 8)] * 3),
}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_an_op(name, requires_grad):
    function, *shapes = CALLS[name]
    inputs = tuple(torch.randn(each, requires_grad=requires_grad) for each in shapes)
    program = torch.export.export(Call(function), inputs)
    assert "ops.cudakern" in program.graph_module.code
    free = program.run_decompositions(ck.decompositions())
    assert "ops.cudakern" not in free.graph_module.code
    found, expected = (each(*(x.clone() for x in inputs)) for each in (free.module(), function))
    assert_close(found, expected, check_stride=True)


class Norm(torch.nn.BatchNorm2d):
    def forward(self, x):
        return ck.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True)


@pytest.mark.parametrize(
    "make", [lambda: Norm(4), lambda: ck.nn.ConvBatchNorm2d(4, 4, 3, activation="relu")]
)
def test_an_op_that_updates_running_statistics(make):
    layer, x = make(), torch.randn(IMAGE)
    program = torch.export.export(copy.deepcopy(layer), (x,))
    assert "ops.cudakern" in program.run_decompositions({}).graph_module.code
    free = program.run_decompositions(ck.decompositions())
    assert "cudakern" not in free.graph_module.code
    assert_close((module := free.module())(x), layer(x))
    statistics = [
        {k: x for k, x in m.state_dict().items() if "running" in k} for m in (module, layer)
    ]
    assert len(statistics[0]) == 2
    assert_close(*statistics)
