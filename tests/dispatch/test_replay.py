"""A backward pass that was recorded as one plan does what its Python would, on other tensors."""

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.compat import ORDINARY_TYPES
from cudakern.dispatch import replay
from cudakern.dispatch.autograd import Application
from cudakern.ops.gemm.gated_linear import gated_pair
from cudakern.selection.plan_cache import PLANS
from tests.dispatch.test_eager_route import CALLS, trimul
from tests.pairwise.oracle import OPS as RECOMPUTED

pytestmark = pytest.mark.usefixtures("untuned")


def fused(x, weight, bias, residual):
    return ck.linear(x, weight, bias, activation="gelu", residual=residual)


def grouped(a, b):
    return ck.grouped_mm(a, b.mT, torch.tensor([8, 24], dtype=torch.int32, device=a.device))


RECORDED = {name: call for name, call in CALLS.items() if name not in ("add", *RECOMPUTED)} | {
    "linear of a batch": (ck.linear, (3, 8, 64), (32, 64), (32,)),
    "fused linear": (fused, (3, 8, 64), (32, 64), (32,), (3, 8, 32)),
    "gated pair": (gated_pair, (3, 8, 64), (64, 64), (64, 64), (64,), (64,)),
    "broadcast matmul": (ck.matmul, (2, 1, 8, 16), (3, 16, 24)),
    "grouped_mm": (grouped, (24, 64), (2, 32, 64)),
    "trimul of batches": (trimul, (2, 3, 9, 9, 64), *CALLS["trimul"][2:]),
}


def gradients(name, device="cpu", seed=0):
    function, *shapes = RECORDED[name]
    torch.manual_seed(seed)
    inputs = [torch.randn(each, device=device).bfloat16().requires_grad_() for each in shapes]
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, torch.randn_like(result))


@pytest.mark.parametrize("name", RECORDED)
def test_the_third_backward_pass_runs_no_python_of_the_op(name, launches, monkeypatch):
    def step():
        launches.clear()
        found = gradients(name)
        return [(x.shape, x.stride(), x.dtype) for x in found], [plan for plan, _ in launches]

    first, _ = step(), step()
    monkeypatch.setattr(Application, "gradients", None)
    assert step() == first


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECORDED)
def test_a_replay_gives_the_bits_of_the_first_pass(name, poisoned, monkeypatch):
    first, _ = gradients(name, "cuda"), gradients(name, "cuda", seed=1)
    monkeypatch.setattr(Application, "gradients", None)
    assert all(map(torch.equal, gradients(name, "cuda"), first))


def recorded(function, *tensors):
    """Runs `function` on tensors like these by its plan, or gives NotImplemented."""
    with torch.no_grad():
        replay.Recorder.record(function, [*tensors], lambda: function(*tensors))

    def run(*others):
        call = function, (), 0, [*others], None, None, False
        return native.core.run_cached(PLANS, ORDINARY_TYPES, *call)

    return run


def test_a_launch_reads_a_view_at_its_offset_and_pytorchs_ops_run_in_order(launches):
    def function(x):
        twice = (x * 2).add_(1)
        twice[0] = -1
        torch.nn.functional.hardtanh(twice, -1, 9, inplace=True)
        twice = torch.clamp(input=twice, max=x.abs() + 9)
        return ck.matmul(x[8:].mT, twice[8:]), *twice.chunk(2)

    x = torch.randn(16, 8)
    _, top, bottom = recorded(function, torch.ones(16, 8))(x)
    assert launches[-1][1][:2] == [x[8:].data_ptr(), bottom.data_ptr()]
    assert (top[0] == -1).all() and torch.equal(
        torch.cat([top, bottom])[1:], (x[1:] * 2 + 1).clamp(-1, 9)
    )


OUTSIDE = torch.ones(8, 8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (ck.matmul(x, OUTSIDE),),
        lambda x, y: (ck.matmul(x, x + OUTSIDE),),
        lambda x, y: (ck.matmul(x, x), OUTSIDE),
        lambda x, y: (ck.matmul(torch.cat([x, y]), x),),
        lambda x, y: (ck.matmul(x, x) * float(x[0, 0]),),
        lambda x, y: (ck.matmul(x, y),),
        lambda x, y: (ck.add(x, x, alpha=2),),
    ],
)
def test_no_plan_is_made_where_a_tensors_origin_is_unclear(launches, function):
    x = torch.ones(8, 8)
    assert recorded(function, x, x.view(8, 8))(x, x.view(8, 8)) is NotImplemented


def test_a_pass_that_cannot_be_recorded_is_tried_ever_more_rarely(launches, monkeypatch):
    tries = []
    monkeypatch.setattr(replay.Recorder, "record", lambda *call: tries.append(1) or call[-1]())
    for _ in range(1 + 31):
        gradients("linear")
    assert len(tries) == 5
