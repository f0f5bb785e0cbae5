"""A cached plan runs only where the call that made it would take the same route again."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import cudakern as ck
from cudakern import compat
from cudakern.bench.cublas import tf32
from cudakern.dispatch import launch, operator
from cudakern.dispatch.operator import OPERATORS
from tests.fixtures import torchscript

pytestmark = pytest.mark.usefixtures("untuned")

LINEAR = OPERATORS["linear"]


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


@pytest.fixture
def operands(launches):
    """Those of a call whose plan is cached."""
    found = torch.ones(24, 64), torch.ones(32, 64), None
    ck.linear(*found)
    assert launch.run_cached(LINEAR, found) is not NotImplemented
    return found


class Unannounced(Noting):
    """As selective checkpointing's, or any mode on autograd's thread: Dynamo's guards miss it."""

    @classmethod
    def ignore_compile_internals(cls):
        return True


@pytest.mark.parametrize("kind", [Noting, Unannounced])
@pytest.mark.parametrize("linear", [ck.linear, torch.ops.cudakern.linear])
def test_a_dispatch_mode_sees_the_op(operands, linear, kind):
    with kind() as mode:
        linear(*operands)
    assert mode.seen == [LINEAR.registered]


@pytest.mark.parametrize("function", [ck.linear, ck.conv2d])
def test_a_dispatch_mode_sees_a_backward_pass_that_has_a_plan(launches, function):
    shape = (16, 16) if function is ck.linear else (16, 16, 3, 3)
    inputs = [torch.ones(shape, requires_grad=True) for _ in range(2)]
    for mode in (*[contextlib.nullcontext()] * 2, Unannounced()):
        result = function(*inputs)
        with mode:
            torch.autograd.grad(result, inputs, result.detach())
    assert len([each for each in mode.seen if each.namespace == "cudakern"]) == 2


def test_a_trace_holds_the_op(operands):
    traced = torchscript.trace(ck.linear, operands[:2], check_trace=False)
    assert "cudakern::linear" in str(traced.graph)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_a_transform_dispatches_even_tensors_from_outside(operands, transform, monkeypatch):
    dispatched = []
    monkeypatch.setattr(LINEAR, "_dispatch", dispatched.append)
    transform(lambda x: ck.linear(*operands) or x.sum())(torch.ones(2))
    assert len(dispatched) == 1


def test_a_tensor_that_comes_to_require_a_gradient_gets_one(operands, launches):
    x, weight, _ = operands
    weight.requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            assert not ck.linear(x, weight).requires_grad
        assert ck.linear(x, weight).requires_grad
        assert launches[-1][1][:2] == [x.data_ptr(), weight.data_ptr()]
    assert launches[-1][0] is launches[-4][0]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def cudnn(**flags):
    return torch.backends.cudnn.flags(**{"enabled": True, "allow_tf32": True} | flags)


@pytest.mark.parametrize(
    ("function", "dtype", "setting", "matters"),
    [
        (ck.matmul, torch.float32, lambda: tf32(True), True),
        (ck.matmul, torch.bfloat16, lambda: tf32(True), False),
        (ck.matmul, torch.bfloat16, deterministic, True),
        (ck.matmul, torch.bfloat16, lambda: cudnn(deterministic=True), False),
        (ck.matmul, torch.bfloat16, lambda: ck.force("matmul_tile"), True),
        (ck.conv2d, torch.bfloat16, lambda: cudnn(deterministic=True), True),
        (ck.conv2d, torch.float32, lambda: cudnn(allow_tf32=False), True),
        (ck.conv2d, torch.float32, lambda: cudnn(enabled=False), True),
    ],
)
def test_a_step_follows_the_settings_that_matter(launches, function, dtype, setting, matters):
    def plans():
        launches.clear()
        inputs = [torch.ones(16, 16, 8, 8, dtype=dtype, requires_grad=True) for _ in range(2)]
        result = function(*inputs)
        result.backward(torch.ones_like(result))
        return [plan for plan, _ in launches]

    before = [plans() for _ in range(3)][-1]  # by then the backward pass is replayed
    with setting():
        within = plans()
    assert len(before) == 3 and before == plans()
    assert [a is not b for a, b in zip(before, within, strict=True)] == [matters] * 3


@pytest.mark.parametrize("fails", [False, True])
def test_the_tensors_gpu_is_current_while_a_plan_allocates(launches, monkeypatch, fails):
    current, seen, allocate = ["another"], [], compat.empty_strided

    def exchange(ordinal):
        current.append(ordinal)
        return current[-2]

    def noted(*layout):
        seen.append(current[-1])
        if fails:
            raise torch.OutOfMemoryError
        return allocate(*layout)

    for name in ("exchange_device", "restore_device"):
        monkeypatch.setattr(compat, name, exchange)
    monkeypatch.setattr(compat, "empty_strided", noted)
    x = torch.ones(8, 8)
    with pytest.raises(torch.OutOfMemoryError) if fails else contextlib.nullcontext():
        ck.matmul(x, x)
    assert seen == [x.device.index] and current[-1] == "another"


def test_the_registered_op_skips_the_autograd_function_unless_it_is_needed(device, monkeypatch):
    applied, apply = [], LINEAR._differentiable
    monkeypatch.setattr(operator, "_traced_forward_mode", operator.threading.Event())
    monkeypatch.setattr(LINEAR, "_differentiable", lambda *a: applied.append(a) or apply(*a))
    x, weight = torch.ones(4, 8, device=device), torch.ones(2, 8, device=device)
    assert (torch.ops.cudakern.linear(x, weight) == 8).all()
    with torch.no_grad():
        torch.ops.cudakern.linear(x, weight.requires_grad_())
    assert not applied
    assert torch.ops.cudakern.linear(x, weight).requires_grad and len(applied) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("linear", [ck.linear, torch.ops.cudakern.linear])
def test_a_compiled_graph_that_enters_forward_mode(device, monkeypatch, linear, backend):
    def tangent_of(x, change, weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(linear(forward_ad.make_dual(x, change), weight)).tangent

    monkeypatch.setattr(operator, "_traced_forward_mode", operator.threading.Event())
    torch.compiler.reset()
    x, change, weight = torch.randn(3, 4, 8, device=device).unbind()
    found = torch.compile(tangent_of, backend=backend, fullgraph=True)(x, change, weight)
    torch.testing.assert_close(found, change @ weight.T)
