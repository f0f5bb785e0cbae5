"""`FlopCounterMode` counts our ops as it counts PyTorch's way to the same result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import cudakern as ck
from cudakern.dispatch.operator import OPERATORS
from tests.fixtures.calls import input_name
from tests.fixtures.processes import run_python
from tests.gemm.fused_functions import CALLS as FUSED
from tests.gemm.fused_functions import grouped
from tests.pairwise import oracle as pairwise
from tests.pairwise.calls import every_op, random_call
from tests.trimul import oracle as trimul_oracle

pytestmark = pytest.mark.usefixtures("untuned")


def counts(function, *inputs, **keywords):
    """In inference, and in the forward and the backward pass of training."""
    with FlopCounterMode(display=False) as inference, torch.no_grad():
        function(*inputs, **keywords)
    with FlopCounterMode(display=False) as forward:
        result = function(*inputs, **keywords)
    with FlopCounterMode(display=False) as backward:
        result.sum().backward()
    return [each.get_total_flops() for each in (inference, forward, backward)]


def convolution(name, shapes, **options):
    functions = [getattr(library, name) for library in (ck, F)]
    return *[lambda *tensors, f=f: f(*tensors, **options) for f in functions], shapes


CALLS = {
    **{name: call for name, call in FUSED.items() if "groups" not in name},
    "groups": (*grouped(1, 1, 4), [(4, 3), (3, 3, 2)]),
    "matmul": (ck.matmul, torch.matmul, [(5, 3), (3, 7)]),
    "broadcast batches": (ck.matmul, torch.matmul, [(2, 1, 5, 3), (4, 3, 7)]),
    "linear": (ck.linear, F.linear, [(2, 5, 3), (7, 3), (7,)]),
    "conv1d": convolution("conv1d", [(2, 4, 9), (6, 4, 3), (6,)], padding=2),
    "grouped conv2d": convolution("conv2d", [(2, 4, 9, 8), (6, 2, 3, 2)], stride=2, groups=2),
    "conv3d": convolution("conv3d", [(4, 5, 6, 7), (6, 4, 1, 2, 3)], dilation=2),
    "transposed": convolution("conv_transpose2d", [(2, 4, 5, 6), (4, 3, 3, 2)], stride=2, groups=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_products_and_convolutions(device, name):
    ours, peer, shapes = CALLS[name]
    for frozen in (None, 0, 1):
        inputs = [
            torch.randn(shape, device=device, requires_grad=index != frozen)
            for index, shape in enumerate(shapes)
        ]
        expected = counts(peer, *inputs)
        assert all(expected) and counts(ours, *inputs) == expected, frozen


@pytest.mark.parametrize("gate", ["output", "hidden"])
@pytest.mark.parametrize("setting", ["bf16", "fp16"])  # only the first keeps its planes
@pytest.mark.parametrize("trains", [False, True])
def test_trimul(device, setting, gate, trains):
    call = trimul_oracle.random_call(device, setting, n=5, c=32, h=16, gate=gate)
    for name, tensor in trimul_oracle.tensors_of(call).items():
        tensor.requires_grad_(name == "x" or (trains and name != "mask"))
    assert counts(trimul_oracle.run, call) == counts(trimul_oracle.eager, call)


@every_op
def test_the_other_folding_ops(device, op):
    call = random_call(op, device, n=5, width=16)
    call[input_name(call)].requires_grad_()
    assert counts(pairwise.run, call) == counts(pairwise.eager, call)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_an_8_bit_layer_counts_as_the_one_that_it_was_made_from(device, dtype):
    layer = ck.nn.W8A8Linear.from_linear(nn.Linear(16, 32, device=device), dtype=dtype)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        layer(torch.randn(5, 16, device=device))
    assert counter.get_total_flops() == 2 * 5 * 16 * 32


@pytest.mark.parametrize("training", [False, True])
def test_accelerate_leaves_a_models_count(device, training):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(72, 16), nn.GELU(), nn.Linear(16, 4))
    model.to(device).train(training)
    x = torch.randn(2, 3, 8, 8, device=device)
    assert counts(ck.accelerate(copy.deepcopy(model)), x) == counts(model, x)


def test_each_op_of_a_family_that_multiplies_has_a_formula():
    families = (
        "matmul",
        "conv",
        "trimul",
        "attention",
        "self_attention",
        "transition",
        "projection",
        "msa",
        "trimul_grad",
        "attention_grad",
        "pairwise_grad",
    )
    multiplying = {name for name, each in OPERATORS.items() if each.family.op in families}
    counted = {name for name in OPERATORS if getattr(torch.ops.cudakern, name) in flop_registry}
    assert counted == multiplying - {"linear_bias_grad", "trimul_project", "trimul_product"}


@pytest.mark.parametrize("is_counter_first", [False, True])
def test_the_counter_may_be_imported_before_or_after(is_counter_first):
    printed = run_python(f"""
        import sys, torch
        if {is_counter_first}:
            import torch.utils.flop_counter
        import cudakern
        assert ("torch.utils.flop_counter" in sys.modules) == {is_counter_first}
        from torch.utils.flop_counter import flop_registry
        print(torch.ops.cudakern.matmul in flop_registry)
    """)
    assert printed == "True\n"
