"""trimul's training step on other streams, during autotuning and in CUDA graphs."""

import pytest
import torch

import cudakern as ck
from tests.fixtures.calls import tensors_of
from tests.fixtures.processes import run_python
from tests.trimul.backward_oracle import (
    assert_same_bits,
    check_gradients,
    differentiable,
    gradients,
    training_call,
    upstream_for,
)
from tests.trimul.oracle import PARAMETERS, run

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "c"), [("bf16", 128), ("bf16", 256), ("tf32", 64)])
def test_a_step_runs_on_the_current_stream_and_never_waits(setting, c):
    call = training_call("cuda", setting, c=c)
    late = call | {"x": torch.zeros_like(call["x"])}
    names, upstream, stream = differentiable(call), upstream_for(call), torch.cuda.Stream()
    expected = gradients(run, call, names, upstream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        gradients(run, late, names, upstream)  # growing this stream's memory may wait
        torch.cuda._sleep(500_000_000)
        late["x"].copy_(call["x"])
        found = gradients(run, late, names, upstream)
        assert not stream.query(), "the step waited for the GPU"
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


@pytest.mark.gpu
def test_a_step_that_tunes_is_right_and_so_is_the_next(cache_dir):
    with ck.tuning("auto"):
        for c in (64, 256):
            call = training_call("cuda", n=70, c=c, residual=True)
            upstream = upstream_for(call)
            assert_same_bits(*(check_gradients(call, upstream=upstream) for _ in range(2)))
    assert any(cache_dir.iterdir())


def check_captured_steps(device, capture):
    """`capture` takes a function, and gives one that replays it."""
    shapes = [("bf16", 40, 128), ("autocast-bf16", 23, 64), ("bf16", 23, 256), ("tf32", 23, 40)]
    calls = [training_call(device, *shape) for shape in shapes]
    upstreams = [upstream_for(call) for call in calls]
    found = [{name: torch.empty_like(x) for name, x in tensors_of(call).items()} for call in calls]

    def step():
        for call, upstream, grads in zip(calls, upstreams, found, strict=True):
            for name, grad in gradients(run, call, [*grads], upstream).items():
                grads[name].copy_(grad)
            for name in PARAMETERS:
                call[name].sub_(grads[name], alpha=1e-3)

    replay = capture(step)
    for _ in range(2):
        for call, upstream in zip(calls, upstreams, strict=True):
            call["x"].normal_()
            upstream.normal_()
        with ck.tuning("off"):
            plain = [
                check_gradients(call, upstream=upstream)
                for call, upstream in zip(calls, upstreams, strict=True)
            ]
        before = calls[0]["p_in_weight"].clone()
        replay()
        for shape, grads, same in zip(shapes, found, plain, strict=True):
            assert_same_bits(grads, same, str(shape))
        assert not torch.equal(calls[0]["p_in_weight"], before)


def test_steps_follow_weights_that_change_in_place():
    check_captured_steps("cpu", lambda step: step)


@pytest.mark.gpu
def test_the_first_step_of_a_process_is_captured(cache_dir):
    run_python("""
        import torch
        from tests.trimul.test_backward_streams import check_captured_steps

        def capture(step):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            return graph.replay

        torch.manual_seed(0)
        check_captured_steps("cuda", capture)
    """)
    assert not cache_dir.exists()
