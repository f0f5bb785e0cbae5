"""A known block is one call plan, until anything that it depends on changes."""

import copy
import gc
import weakref

import pytest
import torch
import torchvision
from torch import nn
from torch._dynamo import compiled_autograd

import cudakern as ck
from cudakern import compat, native
from cudakern.acceleration.blocks import known
from tests.accelerate.architectures import ARCHITECTURES
from tests.accelerate.compare import randomised, results

pytestmark = pytest.mark.usefixtures("everywhere")


@pytest.fixture
def runs_python(launches, monkeypatch):
    """Tells whether a call in inference runs any block's steps. No kernel runs."""
    runs, run = [], known.run
    monkeypatch.setattr(known, "run", lambda *call: runs.append(1) or run(*call))

    def ask(model, *inputs):
        runs.clear(), launches.clear()
        with torch.no_grad():
            model(*inputs)
        return bool(runs)

    return ask


@pytest.mark.parametrize(
    "name",
    [
        *("torchvision/resnet18", "torchvision/efficientnet", "torchvision/regnet"),
        *("timm/resnet50", "timm/mobilenetv3", "timm/tf_efficientnet", "timm/vit"),
        *("transformers/resnet18", "transformers/mobilenet_v2", "transformers/bert"),
        *("transformers/gpt2", "transformers/gemma2", "torch/transformer"),
    ],
)
def test_the_third_call_makes_the_same_launches_with_no_steps(name, runs_python, launches):
    architecture = ARCHITECTURES[name]
    model, x = ck.accelerate(architecture.make().eval()), architecture.input("cpu").float()
    assert runs_python(model, x)
    count = len(launches)
    runs_python(model, x)
    assert not runs_python(model, x)
    assert len(launches) == count > 0


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("name", ["torchvision/efficientnet", "timm/seresnet", "transformers/bert"])
def test_a_planned_training_step_gives_the_same_values(name, casts, monkeypatch):
    if native.LOAD_ERROR:
        pytest.skip("needs the extension")
    architecture, runs, run = ARCHITECTURES[name], [], known.run
    monkeypatch.setattr(known, "run", lambda *call: runs.append(1) or run(*call))
    model = ck.accelerate(randomised(architecture.make()).train())
    state, x, found = copy.deepcopy(model.state_dict()), architecture.input("cpu").float(), []
    for _ in range(3):
        model.load_state_dict(state), runs.clear()
        found.append(results(model, x, torch.autocast("cpu", enabled=casts)(model)))
    assert not runs
    torch.testing.assert_close(found[2], found[0], rtol=0, atol=0)


CHANGES = {
    "a number": lambda m: setattr(m.bn1, "eps", 0.1),
    "a tuple": lambda m: vars(m.conv1).update(padding=(2, 2), dilation=(2, 2)),
    "the mode": lambda m: m.bn2.train(),
    "a child": lambda m: setattr(m, "relu", nn.SiLU()),
    "a child for None": lambda m: setattr(m, "downsample", nn.Identity()),
    "a parameter for None": lambda m: setattr(m.conv1, "bias", nn.Parameter(torch.ones(4))),
    "a layout": lambda m: m.to(memory_format=torch.channels_last),
}
OBSTACLES = {
    "a hook": lambda m: m.bn1.register_forward_hook(lambda *_: None),
    "a replaced forward": lambda m: setattr(m.relu, "forward", lambda x: x),
    "an unknown child": lambda m: setattr(m, "relu", type("Own", (nn.ReLU,), {})()),
    "a function for a child": lambda m: (delattr(m, "relu"), setattr(m, "relu", lambda x: x)),
    "a value that is read": lambda m: setattr(m.bn1.train(), "momentum", None),
}


@pytest.mark.parametrize("change", CHANGES | OBSTACLES)
def test_a_change_makes_another_plan_or_none(change, runs_python):
    model, x = (
        ck.accelerate(torchvision.models.resnet.BasicBlock(4, 4).eval()),
        torch.ones(2, 4, 5, 6),
    )
    assert [runs_python(model, x) for _ in range(3)] == [True, True, False]
    (CHANGES | OBSTACLES)[change](model)
    assert [runs_python(model, x) for _ in range(3)][::2] == [True, change in OBSTACLES]


def test_a_plan_reads_each_models_own_weights_and_keeps_none_alive(runs_python, launches):
    models = [ck.accelerate(nn.Sequential(nn.Linear(8, 8), nn.ReLU())) for _ in range(3)]
    assert [runs_python(each, torch.ones(2, 8)) for each in models] == [True, True, False]
    assert models[2][0].weight.data_ptr() in launches[0][1]
    references = [weakref.ref(x) for each in models for x in (each, each[0].weight)]
    del models
    gc.collect()
    assert not any(each() is not None for each in references)


def nodes_of(result):
    found, pending = set(), [result.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [each for each, _ in node.next_functions]
    return [each.name() for each in found if each.name().startswith("cudakern")]


@pytest.fixture
def stage(device):
    """An accelerated stage of a ResNet whose plan is made, PyTorch's own, and an input."""
    if native.LOAD_ERROR:
        pytest.skip("needs the extension")
    eager = randomised(torchvision.models.resnet18(num_classes=2).layer2).to(device, torch.float64)
    ours = ck.accelerate(copy.deepcopy(eager).train())
    x = torch.randn(3, 64, 6, 6, dtype=torch.float64, device=device, requires_grad=True)
    for _ in range(4):
        ours(x).square().sum().backward()
    ours.zero_grad(), ours.load_state_dict(eager.state_dict())
    return ours, eager.train(), x.detach().requires_grad_()


def test_a_block_in_training_is_one_autograd_node(stage):
    ours, _, x = stage
    assert nodes_of(ours(x)) == ["cudakern::blockBackward"]


def first(model, x):
    return torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()])


def some(model, x):
    return torch.autograd.grad(model(x).sin().sum(), [model[1].conv1.weight, model[0].bn2.bias])


def retained(model, x):
    y = model(x)
    return [torch.autograd.grad(each, x, retain_graph=True)[0] for each in (y.sum(), y.cos().sum())]


def penalised(model, x):
    (slope,) = torch.autograd.grad((loss := model(x).sin().sum()), x, create_graph=True)
    return torch.autograd.grad(loss + slope.square().sum(), [x, *model.parameters()])


def changed_in_place(model, x):
    return torch.autograd.grad(model(x).clone().mul_(3).sin().sum() + model(x).sum(), x)


def partly_frozen(model, x):
    model[0].requires_grad_(False)
    return torch.autograd.grad(model(x.detach()).sin().sum(), [*model[1].parameters()])


def by_compiled_autograd(model, x):
    loss, x.grad = model(x).sin().sum(), None
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    return x.grad


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize(
    "use", [first, some, retained, penalised, changed_in_place, partly_frozen, by_compiled_autograd]
)
def test_a_blocks_node_gives_pytorchs_derivatives(stage, use):
    ours, eager, x = stage
    for _ in range(4):  # a new use is recorded, and then replayed
        torch.testing.assert_close(use(ours, x), use(eager, x))
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())


def test_a_blocks_node_frees_what_it_saved_and_notices_a_changed_weight(stage):
    ours, _, x = stage
    loss = ours(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = ours(x).sum()
    ours[1].conv2.weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [lambda: nn.Linear(64, 64), lambda: nn.Conv1d(64, 64, 3, 1, 1)])
def test_under_autocast_a_weight_is_cast_once_and_may_change_before_the_backward_pass(layer):
    """As in the model's own code, on which a GAN's loop may rely."""
    eager = nn.Sequential(layer(), nn.SiLU()).cuda()
    ours, found = ck.accelerate(copy.deepcopy(eager)), []
    for model in (ours, eager):
        h = x = (
            torch.linspace(-2, 2, 2 * 64 * 64, device="cuda").view(2, 64, 64).mT.requires_grad_()
        )
        with torch.autocast("cuda"), compat.watching_ops(lambda *call: found.append(call)):
            model(model(x))
        casts = [op for op, args, _ in found if args and args[0] is model[0].weight]
        assert len(casts) == 1
        with torch.autocast("cuda"):
            for _ in range(4):
                h = model(h)
        assert bool(nodes_of(h)) == (model is ours)
        model[0].weight.detach().zero_()
        model.gradient = torch.autograd.grad(h.float().sum(), x)[0]
    assert (ours.gradient - eager.gradient).norm() < 0.02 * eager.gradient.norm()
