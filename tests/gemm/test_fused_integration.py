"""The fused, scaled and grouped products under opcheck, compile, export and autocast."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import cudakern as ck
from cudakern.ops.gemm.gated_linear import gated_pair
from tests.gemm.fused_functions import CALLS

pytestmark = pytest.mark.usefixtures("untuned")


def calls(device, rows=17, requires_grad=False):
    """By name, a function and its tensors. The first of those has `rows` rows."""

    def t(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=requires_grad)

    def small(*shape, dtype=torch.int8):
        return torch.randint(-2, 3, shape, device=device).float().to(dtype)

    def linear(x, weight, bias, residual):
        return ck.linear(x, weight, bias, activation="gelu", residual=residual)

    x, scales = t(rows, 32), (t(rows, 1, dtype=torch.float32), t(24, dtype=torch.float32))
    fp8 = small(rows, 32, dtype=torch.float8_e4m3fn), small(24, 32, dtype=torch.float8_e5m2).T
    offsets = torch.arange(1, 4, dtype=torch.int32, device=device) * (rows // 3)
    return {
        "linear": (linear, (x, t(24, 32), t(24), t(rows, 24))),
        "gated_linear": (ck.gated_linear, (x, t(48, 32), t(48))),
        "gated_pair": (gated_pair, (x, t(24, 32), t(24, 32))),
        "matmul": (ck.matmul, (small(rows, 32), small(32, 24))),
        "scaled int8": (ck.scaled_mm, (small(rows, 32), small(24, 32).T, *scales, t(24))),
        "scaled fp8": (ck.scaled_mm, (*fp8, *scales)),
        "grouped_mm": (ck.grouped_mm, (x, t(3, 32, 24), offsets)),
    }


every_call = pytest.mark.parametrize("name", list(calls("cpu")))


def with_gradients(function, tensors):
    result = function(*tensors)
    leaves = [each for each in tensors if each.requires_grad]
    return result, *(torch.autograd.grad(result, leaves, result.detach()) if leaves else ())


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(*tensors)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("op", "name", "options"),
    [
        ("fused_linear", "linear", [None]),
        ("fused_linear", "linear", ["gelu"]),
        ("fused_linear_training", "linear", ["silu"]),
        ("fused_linear_training", "linear", [None]),
        ("gated_linear", "gated_linear", ["silu"]),
        ("gated_linear_training", "gated_linear", ["gelu"]),
        ("gated_pair", "gated_pair", [None, None, "silu"]),
        ("gated_pair_training", "gated_pair", [None, None, "silu"]),
        ("matmul", "matmul", []),
        ("scaled_mm", "scaled int8", [torch.float32, False]),
        ("grouped_mm", "grouped_mm", []),
        ("grouped_weight_grad", "grouped_mm", []),
    ],
)
def test_opcheck(device, op, name, options, requires_grad):
    tensors = list(calls(device, requires_grad=requires_grad)[name][1])
    if op == "grouped_weight_grad":
        tensors[1] = tensors[0].detach()[:, :24].clone().requires_grad_(requires_grad)
    found = torch.library.opcheck(getattr(torch.ops.cudakern, op).default, (*tensors, *options))
    assert set(found.values()) == {"SUCCESS"}


@every_call
def test_compiles_once_for_dynamic_shapes(device, name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    function = calls(device)[name][0]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for rows in (5, 17, 70):
        _, tensors = calls(device, rows, requires_grad=True)[name]
        assert_close(with_gradients(compiled, tensors), with_gradients(function, tensors))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_inductor_compiles_a_block_of_them():
    made = calls("cuda", requires_grad=True)

    def block(x, gate, bias, experts, offsets):
        y = ck.linear(ck.gated_linear(x, gate, bias), gate[:32, :24], activation="gelu", residual=x)
        return ck.grouped_mm(y, experts, offsets)

    tensors = (*made["gated_linear"][1], *made["grouped_mm"][1][1:])
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True)
    for ours, eager in zip(*(with_gradients(f, tensors) for f in (compiled, block)), strict=True):
        assert (ours.float() - eager.float()).norm() < 0.01 * eager.float().norm()


@every_call
@pytest.mark.parametrize("strict", [False, True])
def test_export_and_then_train(device, name, strict):
    function, tensors = calls(device)[name]
    rows = torch.export.Dim("rows", min=2)
    shapes = tuple({0: rows} if len(each) == 17 else None for each in tensors)
    program = torch.export.export(
        Layer(function), (tensors,), dynamic_shapes=(shapes,), strict=strict
    )
    assert any("cudakern" in str(node.target) for node in program.graph.nodes)
    module, (_, others) = program.module(), calls(device, 29, requires_grad=True)[name]
    assert_close(with_gradients(lambda *x: module(x), others), with_gradients(function, others))


def test_symbolic_tracing_by_fx(device):
    function, tensors = calls(device, requires_grad=True)["linear"]
    traced = torch.fx.symbolic_trace(function)
    assert_close(with_gradients(traced, tensors), with_gradients(function, tensors))


@every_call
def test_meta_tensors(name):
    found, expected = (
        with_gradients(*calls(where, requires_grad=True)[name]) for where in ("meta", "cpu")
    )
    assert all(each.is_meta for each in found)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]


@every_call
def test_inference_mode_and_results_changed_in_place(device, name):
    function, tensors = calls(device, requires_grad=True)[name]
    expected = with_gradients(lambda *x: function(*x) + 1, tensors)
    assert_close(with_gradients(lambda *x: function(*x).add_(1), tensors), expected)
    with torch.inference_mode():
        result = function(*tensors)
        assert result.is_inference()
        assert_close(result + 1, expected[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("route", ["direct", "dispatcher"])
@pytest.mark.parametrize("name", ["a broadcast residual", "swiglu", "a pair", "groups"])
def test_autocast_with_fp32_parameters(device, dtype, route, name):
    ours, _, shapes = CALLS[name]
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def under_autocast(*tensors):
        with torch.autocast(device, dtype):
            if route == "direct":
                return ours(*tensors)
            with torch.device(device):
                return ours(*tensors)

    expected = with_gradients(lambda *x: ours(*[each.to(dtype) for each in x]), tensors)
    assert expected[0].dtype == dtype
    found = with_gradients(under_autocast, tensors)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    # A weight's gradient is written in float32, and the cast's has been rounded once more.
    assert_close(*([each.to(dtype) for each in results] for results in (found, expected)))


@pytest.mark.parametrize("name", ["matmul", "scaled int8", "scaled fp8"])
def test_autocast_leaves_quantised_products_alone(device, name):
    function, tensors = calls(device)[name]
    expected = function(*tensors)
    with torch.autocast(device, torch.float16):
        assert_close(function(*tensors), expected, atol=0, rtol=0)
        with torch.device(device):
            assert_close(function(*tensors), expected, atol=0, rtol=0)


@every_call
def test_explain(name):
    def explanation(requires_grad):
        function, tensors = calls("meta", 512, requires_grad)[name]
        if name == "linear":
            return ck.explain(ck.linear, *tensors[:3], activation="gelu", residual=tensors[3])
        return ck.explain(function, *tensors)

    found = explanation(False)
    assert found.chosen in [variant.name for variant in ck.variants("matmul")]
    assert "m=512" in found.key and "kept" not in found.key
    assert ("kept=1" in explanation(True).key) == (name in ("linear", "gated_linear", "gated_pair"))


def test_explain_checks_its_call():
    explain = partial(ck.explain, ck.gated_linear, torch.ones(3, 4))
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        explain(torch.ones(6, 4), activation="tanh")
    with pytest.raises(TypeError, match="weight is a list"):
        explain([1.0])
    with pytest.raises(TypeError, match="x is a list"):
        ck.explain(ck.gated_linear, [1.0], torch.ones(6, 4))


@pytest.mark.gpu
@every_call
def test_a_first_call_is_captured_and_replays_on_new_data(name):
    function, tensors = calls("cuda", 70)[name]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which a wait for the GPU is an error
        result = function(*tensors)
    for tensor, new in zip(tensors, calls("cuda", 70)[name][1], strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_close(result, function(*tensors), atol=0, rtol=0)
