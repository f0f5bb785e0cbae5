"""The four ops under opcheck, compile, export, meta tensors, CUDA graphs and other streams."""

import math

import pytest
import torch

import cudakern as ck
from cudakern.bench import cublas
from cudakern.selection.budget import BUDGET
from tests.fixtures.calls import assert_accurate, input_name, tensors_of
from tests.fixtures.recorder import Recorder
from tests.pairwise.calls import every_op, random_call
from tests.pairwise.oracle import CORE, LAYER, TRANSITION, check, eager, exact, run

pytestmark = pytest.mark.usefixtures("untuned")


class Module(torch.nn.Module):
    """It takes the call's tensors that depend on N, and holds the others."""

    def __init__(self, call):
        super().__init__()
        self.function, self.names = getattr(ck, call["op"]), [*self.inputs_of(call)]
        rest = {name: x.clone() for name, x in tensors_of(call).items() if name not in self.names}
        self.rest = torch.nn.ParameterDict(rest)
        self.options = {name: call[name] for name in ("residual", "inplace") if name in call}

    @staticmethod
    def inputs_of(call):
        return {name: x.clone() for name, x in tensors_of(call).items() if x.dim() > 2}

    def forward(self, first, *others):
        named = {self.names[1 + index]: each for index, each in enumerate(others)}
        return self.function(first, **named, **dict(self.rest.items()), **self.options)


def assert_right(result, call):
    assert_accurate(result.detach(), eager(call), exact(call), call["op"])


@every_op
@pytest.mark.parametrize(("setting", "requires_grad"), [("autocast-bf16", False), ("ieee", True)])
def test_opcheck(device, op, setting, requires_grad):
    """Autocast casts no tensor, so the op is all that runs."""
    call = random_call(op, device, setting, n=5, width=16)
    call |= {name: each.clone() for name, each in tensors_of(call).items()}
    with Recorder() as recorder:
        run(call)
    ((registered, arguments),) = recorder.calls
    assert registered is getattr(torch.ops.cudakern, op).default
    call[input_name(call)].requires_grad_(requires_grad)
    assert set(torch.library.opcheck(registered, arguments).values()) == {"SUCCESS"}


@every_op
def test_compiles_once_for_dynamic_shapes(device, op):
    torch.compiler.reset()
    call = random_call(op, device)
    compiled = torch.compile(Module(call), fullgraph=True, dynamic=True, backend="aot_eager")
    for n, batch in [(9, 5), (17, 3), (30, 7)]:
        inputs = Module.inputs_of(random_call(op, device, n=n, batch=(batch,)))
        with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
            assert_right(compiled(*inputs.values()), call | inputs)


@pytest.mark.parametrize("op", [LAYER, TRANSITION])
def test_in_place_under_compile(device, op):
    torch.compiler.reset()
    call = random_call(op, device, residual=True, inplace=True)
    inputs = Module.inputs_of(call)
    with torch.no_grad():
        torch.compile(Module(call), fullgraph=True, backend="aot_eager")(*inputs.values())
    assert_right(inputs["x"], call)


@every_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_under_compile(op, dynamic):
    torch.compiler.reset()
    call = random_call(op, "cpu", "fp64", n=5, width=8)
    module, (x, *others) = Module(call), Module.inputs_of(call).values()
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    leaves = [x.requires_grad_(), *module.parameters()]
    losses = [each(x, *others).square().sum() for each in (compiled, module)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


@every_op
@pytest.mark.parametrize("strict", [False, True])
def test_export(op, strict):
    call, n = random_call(op, "cpu"), torch.export.Dim("n")
    example, other = Module.inputs_of(call), Module.inputs_of(random_call(op, "cpu", n=13))
    first, *rest = (
        {dim: n for dim, size in enumerate(each.shape) if size == 21} for each in example.values()
    )
    shapes = (first, tuple(rest)) if rest else {"first": first}
    program = torch.export.export(
        Module(call), (*example.values(),), dynamic_shapes=shapes, strict=strict
    )
    assert getattr(torch.ops.cudakern, op).default in [node.target for node in program.graph.nodes]
    assert_right(program.module()(*other.values()), call | other)


@every_op
@pytest.mark.parametrize("setting", ["mixed", "fp64"])
def test_meta_tensors(op, setting):
    call = random_call(op, "meta", setting, n=5000)
    result, expected = run(call), eager(call)
    assert (result.shape, result.dtype, result.is_meta) == (expected.shape, expected.dtype, True)


@every_op
def test_inference_mode(device, op):
    call = random_call(op, device)
    with torch.inference_mode():
        assert check(call | Module.inputs_of(call)).is_inference()


@pytest.mark.parametrize("op", [LAYER, TRANSITION])
def test_no_precision_follows_pytorchs_tf32_flag(device, op):
    call = random_call(op, device, "tf32")
    for allowed, precision in [(True, "tf32"), (False, "ieee"), (True, "tf32")]:
        with cublas.tf32(allowed):
            found = run(call | {"precision": None})
        assert torch.equal(found, run(call | {"precision": precision}))


@pytest.mark.gpu
@every_op
def test_a_first_call_is_captured_and_replays_with_new_data(op):
    call, graph = random_call(op, "cuda", n=70), torch.cuda.CUDAGraph()
    with ck.tuning("auto"), torch.cuda.graph(graph):
        result = run(call)
    for _ in range(2):
        for name, each in tensors_of(random_call(op, "cuda", n=70)).items():
            call[name].copy_(each)
        graph.replay()
        assert_right(result, call)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("setting", ["bf16", "tf32"])
def test_tuning_leaves_the_inputs_and_later_calls_give_the_same_bits(op, setting, monkeypatch):
    monkeypatch.setattr(BUDGET, "allowance", math.inf)
    call = random_call(op, "cuda", setting, n=70)
    with ck.tuning("auto"):
        first = check(call)
        found = run(call, ck.explain)
        assert all(torch.equal(run(call), first) for _ in range(3))
    sources = {each.source for each in (found.parts if op == LAYER else [found])}
    assert sources <= {"measured", "shipped"}


@pytest.mark.gpu
@every_op
def test_calls_on_two_streams_wait_for_their_own_and_not_for_the_gpu(op):
    sizes = {"rows": 70} if op == CORE else {}
    calls = [random_call(op, "cuda", n=70, **sizes) for _ in range(2)]
    name, streams = input_name(calls[0]), [torch.cuda.Stream() for _ in calls]
    expected, found = [run(call) for call in calls], []
    for is_late in (False, True):  # allocating may wait for the GPU
        torch.cuda.synchronize()
        found.clear()
        for call, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                late = torch.full_like(call[name], torch.nan)
                torch.cuda._sleep(100_000_000 * is_late)
                found.append(run(call | {name: late.copy_(call[name])}))
    assert not streams[-1].query()
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))
