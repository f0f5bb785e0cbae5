"""`activation_grad` and `gate_grad` against PyTorch's autograd in fp64."""

import itertools

import pytest
import torch

from cudakern.dispatch.checks import FLOATS
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.gemm.activation_grad import activation_grad, gate_grad
from tests.fixtures.views import with_idle_strides
from tests.gemm.activation_grad_oracle import assert_gradient, check_gradient
from tests.gemm.row_views import VIEWS

both_forms = pytest.mark.parametrize("halves", [(), (2,)], ids=["plain", "gated"])
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


@pytest.fixture
def pair(device, poisoned):
    def make(halves, *shape, dtype=torch.bfloat16):
        grad, kept = torch.randn(shape), torch.randn(*halves, *shape) * 3
        return grad.to(device, dtype), kept.to(device, dtype)

    return make


@both_forms
@every_activation
def test_every_dtype(pair, halves, activation):
    for dtype, shape in itertools.product(FLOATS, [(37, 264), (3, 11, 77)]):
        check_gradient(*pair(halves, *shape, dtype=dtype), activation)


@both_forms
@every_activation
def test_corners_and_large_values(pair, halves, activation):
    for dtype in FLOATS:
        grad, kept = pair(halves, 8, dtype=dtype)
        (kept[0] if halves else kept).copy_(torch.tensor([0, -0.0, 6, 3, -3, 200, -200, 5000]))
        check_gradient(grad, kept, activation)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid"])
def test_the_quick_forms_keep_their_digits_in_the_tails(activation, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[(values.abs() >= 2) & (values.abs() <= 9)]
    x = values.double().requires_grad_()
    inner = 2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3) if activation == "gelu_tanh" else x
    inner = 1.702 * x if activation == "quick_gelu" else inner
    gate = torch.erfc(-x / 2**0.5) / 2 if activation == "gelu" else torch.sigmoid(inner)
    result = 4096 * (gate if activation == "sigmoid" else gate * x)
    exact = torch.cat([*torch.autograd.grad(result.sum(), x), result.detach()])
    kept = torch.stack([values, torch.ones_like(values)]).cuda()
    found = gate_grad(kept[1] * 4096, kept, activation).cpu().double()
    limits = torch.finfo(dtype)
    assert ((found - exact).abs() <= 0.55 * limits.eps * (exact.abs() + limits.tiny)).all()


@both_forms
@pytest.mark.parametrize("view", VIEWS)
def test_views(pair, halves, view):
    for dtype, length in itertools.product(FLOATS, (40, 77)):
        grad, kept = pair(halves, 2, 3, 5, length, dtype=dtype)
        check_gradient(VIEWS[view](grad), kept, "silu")
        check_gradient(grad, VIEWS[view](kept), "silu")


@both_forms
def test_odd_shapes(pair, halves):
    for shape in [(1,), (8,), (5001,), (70_001, 1), (0,), (5, 0), (0, 16), (2, 0, 8)]:
        check_gradient(*pair(halves, *shape), "gelu")
    check_gradient(*(with_idle_strides(each, 3) for each in pair(halves, 1, 5, 1, 16)), "gelu")


@both_forms
@every_activation
def test_a_nan_stays_in_its_place(pair, halves, activation):
    function = gate_grad if halves else activation_grad
    for dtype in (torch.bfloat16, torch.float32):
        grad, kept = pair(halves, 4, 16, dtype=dtype)
        gate = kept[0] if halves else kept
        grad[0, 3], gate[0, 3], grad[1, 4], gate[1, 4] = torch.nan, 1, torch.nan, -1
        expected = grad.isnan()
        expected[1, 4] = activation not in ("relu", "relu6")  # a clamp that is shut stops it
        expected = torch.cat([expected, grad.isnan()], -1) if halves else expected
        assert torch.equal(function(grad, kept, activation).isnan(), expected)


@both_forms
def test_inside_pytorch(device, halves):
    function = gate_grad if halves else activation_grad
    grad, kept = (torch.randn(*lead, 3, 5, 16, device=device) for lead in ((), halves))
    op = torch.ops.cudakern.gate_grad if halves else torch.ops.cudakern.activation_grad
    assert set(torch.library.opcheck(op, (grad, kept, "gelu")).values()) == {"SUCCESS"}
    mapped = torch.vmap(function, (0, len(halves), None))(grad, kept, "gelu")
    assert_gradient(mapped, grad, kept, "gelu")
    with pytest.raises(NotImplementedError, match="has no derivative"):
        function(grad.requires_grad_(), kept, "gelu").sum().backward()


def test_bad_arguments():
    x = torch.ones(3, 8)
    with pytest.raises(ValueError, match=r"kept has shape \(3, 8\); .* shape \(2, 3, 8\)"):
        gate_grad(x, x, "silu")
    with pytest.raises(ValueError, match=r"kept has shape \(8,\); .* shape \(3, 8\)"):
        activation_grad(x, x[0], "silu")
    with pytest.raises(ValueError, match=r"grad has shape \(\)"):
        activation_grad(x[0, 0], x[0, 0], "silu")
    with pytest.raises(TypeError, match="must have one dtype"):
        activation_grad(x, x.half(), "silu")
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        activation_grad(x, x, "tanh")
