"""trimul under opcheck, compile, export, meta tensors and modes."""

import pytest
import torch

import cudakern as ck
from tests.fixtures.calls import tensors_of
from tests.fixtures.recorder import Recorder
from tests.trimul.oracle import PARAMETERS, assert_update, check, random_call, run

pytestmark = pytest.mark.usefixtures("untuned")


class Layer(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        for name in PARAMETERS:
            self.register_parameter(name, torch.nn.Parameter(call[name].clone()))

    def forward(self, x, mask):
        return ck.trimul(x, "incoming", mask, *(getattr(self, name) for name in PARAMETERS))


@pytest.mark.parametrize(
    ("setting", "keywords", "requires_grad"),
    [
        ("bf16", {}, False),
        ("bfloat16", {"gate": "hidden", "residual": True, "mask": None, "p_in_bias": None}, False),
        ("ieee", {"direction": "incoming"}, True),
    ],
)
def test_opcheck(device, setting, keywords, requires_grad):
    call = random_call(device, setting, n=5, c=16, h=8, **keywords)
    call |= {name: each.clone() for name, each in tensors_of(call).items()}
    with Recorder() as recorder:
        run(call)
    ((op, arguments),) = recorder.calls
    for name in ("x", "p_in_weight", "norm_out_bias"):
        call[name].requires_grad_(requires_grad)
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_compiles_once_for_dynamic_shapes(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(Layer.forward, fullgraph=True, dynamic=True, backend=backend)
    call = random_call(device, direction="incoming")
    layer = Layer(call)
    for n, batch in [(9, 2), (17, 3), (30, 5)]:
        other = random_call(device, n=n, batch=(batch,))
        x, mask = other["x"].clone(), other["mask"].clone()
        with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
            assert_update(compiled(layer, x, mask), call | {"x": x, "mask": mask})


@pytest.mark.parametrize(
    ("setting", "keywords"),
    [
        ("tf32", {"gate": "hidden"}),
        ("autocast-bf16", {"residual": True}),
        ("autocast-fp16", {}),
        ("bf16", {"inplace": True, "residual": True}),
    ],
)
def test_options_under_compile(device, setting, keywords):
    torch.compiler.reset()
    compiled = torch.compile(ck.trimul, fullgraph=True, backend="aot_eager")
    check(random_call(device, setting, **keywords), function=compiled)


def test_gradients_under_compile(device):
    torch.compiler.reset()
    call = random_call(device, "fp64", n=5, c=16, h=8)
    layer, x = Layer(call), call["x"].clone().requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    leaves = [x, *layer.parameters()]
    losses = [each(x, call["mask"]).square().sum() for each in (compiled, layer)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    call, other = random_call(device, direction="incoming"), random_call(device, n=13)
    n = torch.export.Dim("n")
    example = call["x"].clone(), call["mask"].clone()
    program = torch.export.export(
        Layer(call), example, dynamic_shapes=[{1: n, 2: n}] * 2, strict=strict
    )
    assert torch.ops.cudakern.trimul.default in [node.target for node in program.graph.nodes]
    inputs = {"x": other["x"], "mask": other["mask"]}
    assert_update(program.module()(*inputs.values()).detach(), call | inputs)


@pytest.mark.parametrize(
    ("keywords", "dtype"),
    [({}, torch.bfloat16), ({"residual": True}, torch.float32), ({"inplace": True}, torch.float32)],
)
def test_meta_tensors(keywords, dtype):
    result = run(random_call("meta", "bfloat16", n=5000, batch=(2, 3), **keywords))
    assert (result.shape, result.dtype, result.is_meta) == ((2, 3, 5000, 5000, 64), dtype, True)


def test_inference_mode(device):
    call = random_call(device)
    call["p_in_weight"].requires_grad_()
    with torch.inference_mode():
        assert check(call | {"x": call["x"].clone()}).is_inference()


def test_autocast_casts_no_tensor(device):
    call = random_call(device, "autocast-bf16")
    with Recorder() as recorder:
        result = run(call)
    assert recorder.ops == [torch.ops.cudakern.trimul.default]
    assert_update(result, call)


def test_a_subclass_sees_the_op(device):
    class Subclass(torch.Tensor):
        pass

    call = random_call(device)
    result = run(call | {"x": call["x"].as_subclass(Subclass)})
    assert type(result) is Subclass
    assert_update(result.as_subclass(torch.Tensor), call)
