"""Under autocast an op reads float32 weights itself: it keeps no copy, and sees every change."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import cudakern as ck
from cudakern.bench.accuracy import judge
from cudakern.compat import watching_ops
from cudakern.dispatch import autocast
from tests.fixtures.guards import surrounded
from tests.fixtures.variants import kind_of, needs_wgmma, runs_here

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture
def weight(device):
    return torch.nn.Parameter(torch.randn(64, 64, device=device) / 8)


def block(device, dtype=torch.bfloat16):
    return torch.autocast(device, dtype)


def recurrence(linear, weight, steps=5):
    h = torch.linspace(-1, 1, 16 * 64, device=weight.device).view(16, 64)
    for _ in range(steps):
        h = linear(h, weight).tanh()
    return h


def as_convolution(convolve):
    return lambda h, weight: convolve(h[..., None], weight[..., None])[..., 0]


def as_group(h, weight):
    return ck.grouped_mm(h, weight.T[None], h.new_full((1,), len(h), dtype=torch.int32))


LINEARS = {
    "linear": ck.linear,
    "registered": torch.ops.cudakern.linear,
    "with a residual": lambda h, weight: ck.linear(h, weight, residual=torch.zeros_like(h)),
    "matmul's b": lambda h, weight: ck.matmul(h, weight.T),
    "matmul's a": lambda h, weight: ck.matmul(weight, h.T).T,
    "conv1d": as_convolution(ck.conv1d),
    "grouped_mm": as_group,
}


@pytest.mark.parametrize("name", LINEARS)
def test_a_graph_holds_no_copy_of_a_weight(device, weight, name):
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with block(device), hooks:
        ours = recurrence(LINEARS[name], weight)
    held = [each.data_ptr() for each in saved if each.numel() == weight.numel()]
    assert held == [weight.data_ptr()] * 4
    with block(device):
        peers = recurrence(F.linear, weight)
    assert ours.dtype == peers.dtype
    found, expected = (torch.autograd.grad(y.sum(), weight)[0] for y in (ours, peers))
    assert (found - expected).norm() < 0.02 * expected.norm()


def fused_step(weight):
    weight.grad = weight.detach().clone()
    torch.optim.SGD([weight], lr=1, fused=True).step()


ZEROING = {
    "in place": lambda weight: weight.detach().zero_(),
    "through data": lambda weight: weight.data.zero_(),
    "new data": lambda weight: setattr(weight, "data", torch.zeros_like(weight)),
    "fused step": fused_step,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("change", ZEROING)
def test_the_next_call_sees_any_change(device, weight, change, mode):
    with mode(), block(device):
        kept = recurrence(ck.linear, weight)
        ZEROING[change](weight)
        assert kept.any() and not recurrence(ck.linear, weight).any()


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", LINEARS)
def test_an_optimisers_step_leaves_an_earlier_graph_its_values(device, weight, name, options):
    with block(device):
        loss = recurrence(LINEARS[name], weight).sum()
    (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
    for _ in range(2):
        weight.grad = weight.detach() / 2
        torch.optim.SGD([weight], lr=1, **options).step()
    assert expected.any() and torch.equal(torch.autograd.grad(loss, weight)[0], expected)


def test_a_step_copies_a_weight_once_and_only_for_a_graph_that_waits(device, weight):
    def copies(parameter):
        seen = []
        with watching_ops(lambda op, *_: seen.append(op)):
            torch.optim.SGD([parameter], lr=1).step()
        return seen.count(torch.ops.aten.clone.default)

    with block(device):
        done, waiting = (recurrence(ck.linear, weight).sum() for _ in range(2))
    assert [copies(torch.nn.Parameter(weight.detach())), copies(weight), copies(weight)] == [
        0,
        1,
        0,
    ]
    with block(device):
        done = recurrence(ck.linear, weight).sum()
    (done + waiting).backward()
    assert copies(weight) == 0


def test_a_compiled_step_leaves_an_earlier_graph_its_values_too(device, weight):
    step = torch.compile(torch.optim.SGD([weight], lr=0.01).step, backend="eager")
    for _ in range(3):
        with block(device):
            loss = recurrence(ck.linear, weight).sum()
        (weight.grad,) = torch.autograd.grad(loss, weight, retain_graph=True)
        step()
        assert torch.equal(torch.autograd.grad(loss, weight)[0], weight.grad)


def test_a_step_leaves_a_checkpoint_to_compute_its_values_again(device, weight):
    with block(device):
        loss = checkpoint(lambda: recurrence(ck.linear, weight), use_reentrant=False).sum()
    (weight.grad,) = torch.autograd.grad(loss, weight, retain_graph=True)
    torch.optim.SGD([weight], lr=0.0).step()
    assert torch.equal(torch.autograd.grad(loss, weight)[0], weight.grad)


def test_a_change_before_the_backward_pass_is_an_error_as_it_is_without_autocast(device, weight):
    with block(device):
        loss = recurrence(ck.linear, weight).sum()
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_weight_that_the_caller_casts_may_change_before_the_backward_pass(device, weight):
    with block(device):
        loss = recurrence(ck.linear, weight.bfloat16()).sum()
    (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
    weight.detach().zero_()
    assert expected.any() and torch.equal(torch.autograd.grad(loss, weight)[0], expected)


@pytest.mark.parametrize("name", ["linear", "matmul's a", "matmul's b", "conv1d", "grouped_mm"])
def test_without_autocast_the_dtypes_must_agree_even_after_such_a_call(device, weight, name):
    h = torch.ones(16, 64, device=device, dtype=torch.bfloat16)
    for _ in range(3):
        with block(device):
            y = LINEARS[name](h.requires_grad_(), weight)
        y.sum().backward()
    with pytest.raises(TypeError, match="they must have one dtype"):
        LINEARS[name](h, weight)


def test_a_registered_op_takes_no_plan_that_was_made_for_another_dtype(launches, monkeypatch):
    monkeypatch.setattr(autocast, "dtype_for", lambda _: torch.get_autocast_dtype("cpu"))
    x, weight = torch.ones(2, 16, 64, dtype=torch.bfloat16).unbind()
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with block("cpu", dtype):
            assert ck.linear(x, weight).dtype == dtype
            assert torch.ops.cudakern.linear.default(x, weight).dtype == dtype


def test_nor_may_they_differ_after_a_registered_op_has_taken_them(launches):
    x, weight = torch.ones(16, 64, dtype=torch.bfloat16), torch.ones(32, 64)
    for context in (contextlib.nullcontext, autocast.Suspended) * 2:
        with context():
            torch.ops.cudakern.linear(x, weight)
        with pytest.raises(TypeError, match="they must have one dtype"):
            ck.linear(x, weight)


def test_a_node_may_be_called_outside_a_backward_pass(device, weight):
    with block(device):
        y = ck.linear(weight * 2, weight)
    with torch.no_grad():
        by_hand = y.grad_fn.apply(torch.ones_like(y))[0]
    torch.testing.assert_close(by_hand, ck.matmul(torch.ones_like(y), weight.bfloat16()))


def gated(x, weight, bias):
    gate, up = F.linear(x, weight, bias).chunk(2, -1)
    return F.silu(gate) * up


FUNCTIONS = {
    "linear": (ck.linear, F.linear, (40, 72), (48, 72)),
    "gelu": (
        partial(ck.linear, activation="gelu"),
        lambda *tensors: F.gelu(F.linear(*tensors)),
        (2, 300, 72),
        (48, 72),
    ),
    "gated": (ck.gated_linear, gated, (40, 72), (96, 72)),
    "conv2d": (ck.conv2d, F.conv2d, (2, 16, 9, 9), (32, 16, 3, 3)),
    "pointwise conv2d": (ck.conv2d, F.conv2d, (2, 64, 9, 9), (32, 64, 1, 1)),
    "depthwise": (
        partial(ck.conv2d, groups=16),
        partial(F.conv2d, groups=16),
        (2, 16, 9, 9),
        (16, 1, 3, 3),
    ),
}


def tensors_for(name, device):
    *_, x_shape, weight_shape = FUNCTIONS[name]
    x, weight = (torch.randn(each, device=device) for each in (x_shape, weight_shape))
    return x, weight / weight[0].numel() ** 0.5, torch.randn(len(weight), device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_result_and_each_gradient_are_as_accurate_as_pytorchs(device, name, dtype):
    ours, peer, *_ = FUNCTIONS[name]
    tensors = tensors_for(name, device)

    def step(function, wide):
        leaves = [each.to(wide).requires_grad_() for each in map(torch.clone, tensors)]
        with block(device, dtype):
            y = function(*leaves)
        upstream = torch.linspace(-1, 2, y.numel(), device=device).view(y.shape).to(dtype)
        return y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))

    expected, exact = step(peer, torch.float32), step(peer, torch.float64)
    for _ in range(3):  # the third replays its backward pass
        for found, peers, wide in zip(step(ours, torch.float32), expected, exact, strict=True):
            assert found.dtype == peers.dtype
            assert (verdict := judge(found.detach(), peers.detach(), wide.detach())).accurate, (
                verdict
            )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_and_second_derivatives_see_the_rounded_weights(device, name):
    ours, peer, *_ = FUNCTIONS[name]
    tensors = tensors_for(name, device)
    stacked = [torch.stack([each, -each]) for each in tensors]

    def derived(function):
        x, weight, bias = (each.clone().requires_grad_() for each in tensors)
        with block(device):
            y = function(x, weight, bias)
            (first,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
            of_bias = torch.func.jvp(partial(function, x, weight), (bias,), (bias,))[1]
            yield from (torch.func.jvp(function, tensors, tensors)[1], of_bias)
            yield (
                torch.stack([function(*each) for each in zip(*stacked, strict=True)])
                if function is peer
                else torch.vmap(function)(*stacked)
            )
        yield torch.autograd.grad(first.square().sum(), weight)[0]

    for found, expected in zip([*derived(ours)], [*derived(peer)], strict=True):
        assert found.dtype == expected.dtype
        assert (found.float() - expected).norm() < 0.03 * expected.float().norm()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_within_one_block(device, weight, use_reentrant):
    def gradient(run):
        h, weight.grad = torch.ones(16, 64, device=device, requires_grad=True), None
        with block(device):
            for _ in range(3):
                h = run(ck.linear, h, weight)
        h.sum().backward()
        return weight.grad

    found = gradient(lambda *call: checkpoint(*call, use_reentrant=use_reentrant))
    expected = gradient(lambda function, *inputs: function(*inputs))
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_traced_graph_casts_the_weight(weight, device):
    with block(device):
        graph = make_fx(lambda x, w: 2 * ck.linear(x, w), tracing_mode="fake")(weight, weight).graph
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.cudakern.linear.default)
    assert {each.meta["val"].dtype for each in call.args} == {torch.bfloat16}


@needs_wgmma
def test_on_hopper_a_product_of_few_rows_reads_the_weight_as_it_is():
    x, weight = torch.empty(16, 4096), torch.empty(4096, 4096)
    with block("cpu"):
        explanation = ck.explain(ck.linear, x, weight, weight[0], gpu="H100")
    assert explanation.chosen.startswith("matmul_rounding_")


STORAGES = {
    "dense": lambda shape: surrounded(shape, torch.float32, "cuda"),
    "unaligned": lambda shape: surrounded(shape, torch.float32, "cuda", offset=1),
    "gaps": lambda shape: surrounded(shape, torch.float32, "cuda", True, gaps=True),
    "channels last": lambda shape: surrounded(shape, torch.float32, "cuda", True),
    "stepped": lambda shape: torch.randn(*shape, 3, device="cuda")[..., 1],
    "expanded": lambda shape: torch.randn(1, *shape[1:], device="cuda").expand(shape),
}


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("function", "variant", "x_shape", "shape"),
    [
        (ck.linear, "matmul_tile", (5, 1), (1, 1)),
        (ck.linear, "matmul_tile", (5, 301), (77, 301)),
        (ck.gated_linear, "matmul_tile", (5, 128), (64, 128)),
        (ck.conv3d, "conv_direct", (1, 7, 4, 5, 6), (33, 7, 2, 3, 5)),
    ],
)
def test_the_rounding_pass_gives_the_bits_of_a_cast(
    function, variant, x_shape, shape, storage, dtype
):
    x = torch.randn(x_shape, device="cuda", dtype=dtype)
    weight, bias = STORAGES[storage](shape), STORAGES[storage](shape[:1])
    with ck.force(variant):
        expected = function(x, weight.to(dtype), bias.to(dtype))
        with block("cuda", dtype):
            assert torch.equal(function(x, weight, bias), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "variant", [x for x in ck.variants("matmul") if kind_of(x) == "rounding"], ids=lambda x: x.name
)
def test_a_variant_that_reads_float32_rounds_as_a_cast_does(variant, is_transposed):
    if not runs_here(variant):
        pytest.skip("needs a Hopper GPU")
    (dtype,), weight = variant.dtypes, torch.randn(328, 200, device="cuda")
    weight = weight.T.contiguous().T if is_transposed else weight
    with ck.force(variant.name), block("cuda", dtype):
        assert torch.equal(ck.linear(torch.eye(200, device="cuda"), weight), weight.T.to(dtype))


@pytest.mark.gpu
def test_a_cuda_graph_sees_a_changed_weight():
    weight, graph = torch.nn.Parameter(torch.randn(64, 64, device="cuda")), torch.cuda.CUDAGraph()
    with block("cuda"), torch.cuda.graph(graph):
        result = recurrence(ck.linear, weight)
    graph.replay()
    assert result.any()
    weight.data.zero_()
    graph.replay()
    assert not result.any()
