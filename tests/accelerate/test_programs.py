"""A program that works before `accelerate` works after it, whatever else it does to the model."""

import copy
import functools
import gc
import inspect
import multiprocessing
import pickle
import random
import weakref
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import cudakern as ck
from cudakern.acceleration.blocks.known import Block
from cudakern.nn.overlay import Overlay
from tests.accelerate.architectures import ARCHITECTURES
from tests.accelerate.compare import (
    assert_alike,
    assert_same,
    before_and_after,
    fusions,
    images,
    results,
)
from tests.accelerate.folding import stand_ins
from tests.fixtures import torchscript

pytestmark = pytest.mark.usefixtures("everywhere")

BOTH = {"conv norm relu": 1, "conv norm add relu": 1}


def residual_block():
    return torchvision.models.resnet.BasicBlock(4, 4)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 6), nn.Sigmoid(), *middle, nn.Linear(6, 6))


class Own(nn.Module):
    rate = 0.0

    def __init__(self, step):
        super().__init__()
        self.first, self.last, self.conv = nn.Linear(6, 6), nn.Linear(6, 6), nn.Conv2d(4, 4, 1)
        self.step, self.config = step, SimpleNamespace(rate=0.0)

    def forward(self, x):
        return self.last(self.step(self, F.relu(self.first(x))))


class Dropout(nn.Dropout):
    def forward(self, x):
        return super().forward(x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


def changes_an_input(m, x):
    x = x.clone()
    y = m.conv(x.clone() if torch.is_grad_enabled() else x)
    x *= 0.5
    return (Reversed.apply(y) + x).relu()


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (Own(lambda m, h: h.clamp(max=0.5) if h.dtype is torch.float64 else h), None),
        (Own(lambda m, h: h if torch.is_grad_enabled() else h.clamp(max=0.5)), None),
        (Own(lambda m, h: h * random.Random(1).random()), None),
        (Own(lambda m, h: F.dropout(h, m.rate)), lambda m: setattr(m, "rate", 0.5)),
        (Own(lambda m, h: F.dropout(h, m.config.rate)), lambda m: setattr(m.config, "rate", 0.5)),
        (Own(changes_an_input), None),
        (mlp(Dropout()).eval(), lambda m: m[2].train()),
        (mlp(nn.Dropout()).eval(), lambda m: m[2].train()),
        (mlp(), lambda m: m.insert(1, nn.Tanh())),
        (mlp(), lambda m: setattr(m[1], "forward", torch.tanh)),
        (mlp(), lambda m: prune.l1_unstructured(m[0], "weight", 0.5)),
        (mlp(), lambda m: parametrizations.weight_norm(m[0])),
        (residual_block(), lambda m: setattr(m, "relu", nn.GELU("tanh"))),
        (residual_block(), lambda m: setattr(m, "bn2", nn.GroupNorm(2, 4).double())),
        (residual_block(), lambda m: setattr(m, "downsample", nn.AdaptiveAvgPool2d(1))),
        (residual_block(), lambda m: vars(m.bn1).update(momentum=None, eps=0.1)),
        (residual_block(), lambda m: vars(m.conv1).update(dilation=(2, 2), padding=(2, 2))),
        (residual_block(), lambda m: m.bn2.eval()),
        (
            residual_block(),
            lambda m: parametrize.register_parametrization(m.bn1, "weight", nn.Tanh()),
        ),
    ],
)
def test_no_code_and_no_later_change_is_missed(device, model, change):
    models = before_and_after(copy.deepcopy(model), device)
    assert_same(*models, images(device))
    for each in models if change else ():
        change(each)
    assert_same(*(each.to(device) for each in models), images(device))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torchvision.models.resnet.BasicBlock, "forward"),
        (nn.ReLU, "forward"),
        (nn.Conv2d, "forward"),
        (nn.Linear, "forward"),
        (F, "linear"),
    ],
)
def test_a_later_patch_is_run(device, monkeypatch, owner, name):
    models = before_and_after(nn.Sequential(residual_block(), mlp()), device)
    assert_same(*models, images(device))
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args: original(*args) * 2))
    assert_same(*models, images(device))


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("conv1", {"conv norm add relu": 1}),
        ("bn2", {"conv norm relu": 1}),
        ("relu", {"conv norm": 1, "conv norm add": 1}),
        ("", BOTH),
    ],
)
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_sees_what_it_saw_before(device, register, name, fused):
    models, seen = before_and_after(nn.Sequential(residual_block()), device), ([], [])
    for model, found in zip(models, seen, strict=True):
        hook = lambda _, x, y=None, found=found: found.append(x[0] if y is None else y)  # noqa: E731
        getattr(model[0].get_submodule(name), register)(hook)
    assert assert_same(*models, images(device))[0] == fused
    assert_close(seen[1], seen[0], check_stride=True)


def test_a_global_hook_sees_every_module():
    seen, x = ([], []), images("cpu")
    for model, found in zip(before_and_after(residual_block()), seen, strict=True):
        with nn.modules.module.register_module_forward_hook(
            lambda m, *_, found=found: found.append(repr(m))
        ):
            model(x)
    assert seen[0] == seen[1] and len(seen[0]) == 7


def test_a_function_mode_sees_pytorchs_functions_but_a_default_device_stops_nothing(device):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function in (F.linear, F.conv2d) else result

    models, x = before_and_after(nn.Sequential(residual_block(), mlp()), device), images(device)
    with Doubling():
        assert assert_same(*models, x) == ({}, {})
    with torch.device(device):
        assert assert_same(*models, x)[1] == BOTH | {"linear sigmoid": 1}


CHECKPOINTED = {
    "mlp": (mlp, "0"),
    "conv": (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sigmoid()), "0"),
    "block": (residual_block, "bn1"),
    "layer": (lambda: ck.nn.ConvBatchNorm2d(4, 4, 1, activation="sigmoid"), "conv"),
    "trimul": (lambda: stand_ins.OpenFold(6, 6, True), "linear_g"),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "hooked", [[True], [False], [False, True], [True, False, True, False]], ids=str
)
@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_hook_that_is_there_for_only_one_pass_of_a_checkpoint(device, name, hooked, reentrant):
    make, path = CHECKPOINTED[name]

    def step(model, x):
        layer, y = model.get_submodule(path), 0
        for is_hooked in hooked:
            hook = is_hooked and layer.register_forward_hook(lambda *_: None)
            y = y + checkpoint(model, x, use_reentrant=reentrant)
            hook and hook.remove()
        if hooked == [False]:
            layer.register_forward_hook(lambda *_: None)
        return y

    x = images(device, 2, 4, 4, 6)
    expected, found = (
        results(m, x, functools.partial(step, m)) for m in before_and_after(make(), device)
    )
    assert_alike(found, expected)


def test_a_checkpoint_fuses_both_passes(device):
    before, after = before_and_after(residual_block(), device)
    x = images(device)
    with fusions() as seen:
        found, expected = (
            results(m, x, lambda x, m=m: checkpoint(m, x, use_reentrant=False))
            for m in (after, before)
        )
    assert_alike(found, expected)
    assert seen == dict.fromkeys(BOTH, 2)


def test_a_selective_checkpoint_saves_our_products(device):
    _, model = before_and_after(mlp(), device)

    def flops(ops):
        contexts = functools.partial(create_selective_checkpoint_contexts, ops)
        with FlopCounterMode(display=False) as counter:
            checkpoint(
                model, images(device), use_reentrant=False, context_fn=contexts
            ).sum().backward()
        return counter.get_total_flops()

    product = 2 * 2 * 4 * 5 * 6 * 6
    assert (flops(ck.product_ops()), flops([torch.ops.aten.addmm.default])) == (
        5 * product,
        7 * product,
    )


def test_no_code_of_the_users_runs_and_nothing_of_theirs_is_copied():
    ours, theirs = multiprocessing.Pipe()
    calls = []
    model = nn.Sequential(Own(lambda m, h: calls.append(h)), residual_block(), timm.layers.Mlp(4))
    model.remotes, state = [ours], torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda *call: calls.append(call)):
        ck.accelerate(model)
    gc.collect()
    ours.send(1)
    assert theirs.recv() == 1 and not calls and torch.equal(torch.get_rng_state(), state)


def test_a_model_is_freed_without_the_collector():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.AutoModel.from_config(
        transformers.DINOv3ViTConfig(hidden_size=32, **sizes)
    )
    block = ck.accelerate(nn.Sequential(residual_block(), model))[0]
    block.bn1.register_forward_hook(lambda *_: None)
    gc.disable()
    try:
        y = block(torch.randn(2, 4, 5, 6))
        references = [weakref.ref(each) for each in (*model.parameters(), *block.parameters(), y)]
        del model, block, y
        assert not any(each() is not None for each in references)
    finally:
        gc.enable()


def test_a_block_may_give_a_tuple(device):
    models = before_and_after(
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.MaxPool2d(2, return_indices=True)), device
    )
    for _ in range(3):
        x = images(device)
        assert_close(*(each(x) for each in models))


def test_a_single_pixel_has_pytorchs_strides(device):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Upsample(3))
    assert_same(*before_and_after(model, device), images(device))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        torchscript.script,
        torch.fx.symbolic_trace,
        functools.partial(torch.compile, backend="eager"),
    ],
)
def test_a_part_may_be_scripted_traced_or_compiled_first(wrap):
    model, x = nn.Sequential(mlp(), wrap(mlp()), nn.Linear(6, 6), nn.ReLU()), torch.randn(2, 6)
    expected = model(x)
    ck.accelerate(model)
    for _ in range(3):
        assert_close(model(x), expected)
    ck.report(model)


def test_a_graph_break_inside_a_block():
    class Breaks(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1).view(x.shape) * (x.sum().item() != 0)

    model = nn.Sequential(residual_block(), Breaks(), residual_block(), mlp())
    before, after = before_and_after(model)
    x = images("cpu")
    assert_alike(results(after, x, torch.compile(after, backend="aot_eager")), results(before, x))


def test_sparse_inputs_flops_and_a_shortcut_that_is_changed_afterwards(device):
    before, after = before_and_after(mlp(), device, torch.float32)
    x = torch.eye(6, device=device)
    assert_close(after(x.to_sparse()), before(x.to_sparse()))
    with FlopCounterMode(display=False) as counter:
        after(x)
    assert counter.get_total_flops() == 2 * 2 * 6**3
    skip = torch.randn(2, 4, 5, 6, device=device)
    model = ck.accelerate(Own(lambda m, h: (m.conv(h) + skip).relu()).to(device))
    skip += model(torch.randn_like(skip))
    skip.sum().backward()
    assert model.conv.weight.grad.any()


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result * 0 if function in (F.linear, F.conv2d, F.conv_transpose2d) else result


@pytest.mark.parametrize(
    "layer",
    [
        lambda: ck.accelerate(nn.Linear(6, 6)),
        lambda: ck.accelerate(nn.Conv2d(4, 4, 1)),
        lambda: ck.nn.Linear(6, 6),
        lambda: ck.nn.Conv2d(4, 4, 1),
        lambda: ck.nn.ConvTranspose2d(4, 4, 1),
    ],
)
def test_a_weight_subclass_gets_pytorchs_function(device, layer):
    layer = layer().to(device)
    layer._parameters["weight"] = layer.weight.data.as_subclass(Quantised)
    for model in (layer, ck.accelerate(nn.Sequential(layer, nn.ReLU()))):
        assert not model(torch.ones(2, 4, 5, 6, device=device)).any()


def test_a_registry_of_subclasses_keeps_its_class(caplog):
    class Base(nn.Sequential):
        known = {}  # noqa: RUF012

        def __init_subclass__(cls):
            Base.known[cls.__name__] = cls

    class Net(Base):
        pass

    model = ck.accelerate(Net(nn.Linear(2, 2), nn.ReLU()))
    assert Base.known["Net"] is Net is type(model) and isinstance(model[0], ck.nn.Linear)


def test_plain_subclasses_are_converted_and_stay_themselves():
    class Initialised(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    before, after = before_and_after(nn.Sequential(Initialised(6, 6), nn.ReLU()))
    assert assert_same(before, after, images("cpu"))[1] == {"linear relu": 1}
    after[0].reset_parameters()
    assert isinstance(after[0], Initialised) and (after[0].weight == 1).all()


def test_another_version_of_a_block_is_left_with_the_reason(monkeypatch, caplog):
    kind = torchvision.models.resnet.BasicBlock
    source = inspect.getsource(kind.forward).strip().replace("out += identity", "out -= identity")
    exec(source.replace("\n    ", "\n"), vars(inspect.getmodule(kind)), changed := {})
    monkeypatch.setattr(kind, "forward", changed["forward"])
    with caplog.at_level("INFO", "cudakern"):
        before, after = before_and_after(residual_block())
    assert "left the model alone: its forward is not the one that cudakern knows" in caplog.text
    assert type(after) is kind and assert_same(before, after, images("cpu")) == ({}, {})


def test_names_signatures_and_wrong_arguments_are_the_librarys():
    before, after = before_and_after(residual_block())
    assert repr(after) == repr(before) and list(after.state_dict()) == list(before.state_dict())
    assert inspect.signature(after.forward) == inspect.signature(before.forward)
    assert_close(after(x=(x := images("cpu"))), before(x))
    for args, kwargs in (((), {}), ((x, x), {}), ((x,), {"x": x}), ((x,), {"other": 1})):
        with pytest.raises(TypeError, match=r"BasicBlock\.forward"):
            after(*args, **kwargs)


@pytest.mark.parametrize(
    "remake",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), ck.accelerate, lambda m: m[:]],
)
def test_a_copy_still_fuses(device, remake):
    before, after = before_and_after(
        nn.Sequential(residual_block(), nn.Linear(6, 6), nn.GELU()), device
    )
    assert assert_same(before, remake(after), images(device))[0] == BOTH | {"linear gelu": 1}


@pytest.mark.parametrize(
    ("only", "fused"), [("conv", BOTH), ("linear", {"linear sigmoid": 1}), ("folding", {})]
)
def test_only(only, fused):
    before = nn.Sequential(residual_block(), mlp()).double()
    after = ck.accelerate(copy.deepcopy(before), only=only)
    assert assert_same(before, after, images("cpu"))[1] == fused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", [torch.fx.symbolic_trace, torchscript.script, "trace"])
def test_other_tracers_get_pytorchs_ops(capture):
    before, after = before_and_after(nn.Sequential(residual_block(), mlp()).eval())
    x = images("cpu")
    captured = torchscript.trace(after, x) if capture == "trace" else capture(after)
    assert_close(captured(x), before(x))
    assert "cudakern::" not in str(getattr(captured, "inlined_graph", captured.graph))


def test_a_traced_graph_has_the_same_layers():
    graphs = (torch.fx.symbolic_trace(each).graph for each in before_and_after(residual_block()))
    before, after = ([x.target for x in each.nodes if x.op == "call_module"] for each in graphs)
    assert sorted(after) == sorted(before) and len(before) == 6


def test_function_transforms(device):
    x, found = images(device), []
    for model in before_and_after(nn.Sequential(residual_block(), mlp()).eval(), device):
        loss = lambda weights, x, m=model: torch.func.functional_call(m, weights, x[None]).sum()  # noqa: E731
        found.append(
            torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
        )
    assert_close(*found)


def test_restore_gives_every_class_back():
    model = nn.ModuleList([residual_block(), mlp(), stand_ins.OpenFold(6, 6, True)])
    classes = [type(each) for each in model.modules()]
    assert sum(isinstance(each, Block) for each in ck.accelerate(model).modules()) == 2
    assert ck.restore(model) is model and [type(each) for each in model.modules()] == classes
    layer = parametrizations.weight_norm(ck.accelerate(nn.Linear(6, 6)))
    expected = layer(x := torch.randn(6))
    assert not isinstance(ck.restore(layer), Overlay) and torch.equal(layer(x), expected)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear
    with pytest.raises(TypeError, match="restore: model is a list"):
        ck.restore([model])


@pytest.mark.filterwarnings("ignore")
def test_tools_that_match_exact_classes_work_after_restore():
    from torch.ao import quantization  # noqa: PLC0415

    model = ck.restore(ck.accelerate(nn.Sequential(residual_block(), mlp()).eval()))
    fused = quantization.fuse_modules(model, [["0.conv1", "0.bn1"]])
    quantised = quantization.quantize_dynamic(fused, {nn.Linear})
    assert type(fused[0].bn1) is nn.Identity and "quantized" in type(quantised[1][0]).__module__
    assert_close(quantised(x := torch.randn(2, 4, 5, 6)), model(x), atol=0.05, rtol=0)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    "name",
    [
        "torchvision/resnext",
        "transformers/llama",
        "transformers/phi3",
        "timm/vit",
        "transformers/mixtral",
    ],
)
def test_an_exported_program_can_be_made_free_of_our_ops(name, mode, strict):
    architecture = ARCHITECTURES[name]
    before, after = before_and_after(architecture.make().eval())
    x = architecture.input("cpu")

    def has_our_ops(program):
        return "torch.ops.cudakern" in program.graph_module.code

    with mode():
        program = torch.export.export(after, (x,), strict=strict)
        free = program.run_decompositions(ck.decompositions())
        assert has_our_ops(program) and not has_our_ops(free)
        for each in (program, free):
            assert_close(each.module()(x), before(x), rtol=1e-4, atol=1e-5)
