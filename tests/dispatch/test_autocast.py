"""Under autocast, a graph holds one copy of a weight, and every call sees its values."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cudakern as ck
from cudakern.dispatch import autocast

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture
def weight(device):
    return torch.nn.Parameter(torch.randn(64, 64, device=device) / 8)


def block(device, **options):
    return torch.autocast(device, torch.bfloat16, **options)


def cast(weight):
    return autocast.cast(weight, torch.bfloat16)


def recurrence(linear, weight, steps=5):
    h = torch.linspace(-1, 1, 16 * 64, device=weight.device).view(16, 64)
    for _ in range(steps):
        h = linear(h, weight).tanh()
    return h


@pytest.mark.parametrize("linear", [ck.linear, torch.ops.cudakern.linear])
def test_a_graph_holds_one_copy_of_a_weight(device, weight, linear):
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with block(device), hooks:
        ours = recurrence(linear, weight)
    copies = [each.data_ptr() for each in saved if each.shape == weight.shape]
    assert len(copies) == 4 and len(set(copies)) == 1
    with block(device):
        peers = recurrence(F.linear, weight)
    found, expected = (torch.autograd.grad(y.sum(), weight)[0] for y in (ours, peers))
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_a_copy_lives_only_as_long_as_a_graph_holds_it(device, weight):
    with block(device):
        kept, copy = recurrence(ck.linear, weight), weakref.ref(cast(weight))
        assert copy() is not None
        kept.sum().backward()
        assert copy() is None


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
        kept = recurrence(ck.linear, weight)  # its graph holds the copy
        ZEROING[change](weight)
        assert kept.any() and not recurrence(ck.linear, weight).any()


def test_a_change_in_place_leaves_an_earlier_graph_its_values(device, weight):
    with block(device):
        first = recurrence(ck.linear, weight).sum()
        (expected,) = torch.autograd.grad(first, weight, retain_graph=True)
        weight.detach().zero_()
        recurrence(ck.linear, weight)
    assert torch.equal(torch.autograd.grad(first, weight)[0], expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cast_without_a_gradient_serves_no_call_that_needs_one(device, weight, mode):
    with block(device):
        with mode():
            recurrence(ck.linear, weight)
        recurrence(ck.linear, weight).sum().backward()
    assert weight.grad.any()


def test_each_dtype_has_its_own_cast(device, weight):
    with block(device):
        recurrence(ck.linear, weight)
        with torch.autocast(device, torch.float16):
            assert recurrence(ck.linear, weight).dtype == torch.float16


def test_only_a_trained_leafs_copy_is_shared(device, weight):
    with block(device):
        assert cast(weight) is cast(weight)
        for other in (weight.detach(), weight * 2):
            assert cast(other) is not cast(other)
        with block(device, cache_enabled=False):
            assert cast(weight) is not cast(weight)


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


@pytest.mark.gpu
def test_a_cast_serves_only_its_stream_and_no_cuda_graph():
    weight, graph = torch.nn.Parameter(torch.randn(64, 64, device="cuda")), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with block("cuda"):
        with torch.cuda.stream(stream):
            side = cast(weight)
        assert cast(weight) is not side
        with torch.cuda.graph(graph, stream=stream):
            result = recurrence(ck.linear, weight)
    weight.data.zero_()
    graph.replay()
    assert not result.any()
