"""`torch.compile(backend="cudakern")` fuses any model's chains, and changes no result."""

import copy
from collections import Counter
from importlib.metadata import EntryPoint

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch._inductor.graph import GraphLowering
from torch.utils.checkpoint import checkpoint

import cudakern as ck
from cudakern.acceleration.backend import compile_graph, rewrites
from cudakern.acceleration.backend.accumulation import Accumulation
from tests.accelerate.architectures import ARCHITECTURES, in_each_layer
from tests.accelerate.compare import assert_alike, images, randomised, results
from tests.fixtures.processes import ROOT, run_python

pytestmark = pytest.mark.usefixtures("everywhere")


def described(node):
    options = node.kwargs
    if node.target is rewrites.fused_convolution:
        *_, norm, residual, activation, _ = node.args
        return "conv", norm and "norm", residual and "add", activation
    if node.target is ck.linear:
        return "linear", options["residual"] and "add", options["activation"]
    names = {rewrites.gated_pair: "pair", ck.gated_linear: "halves", ck.max_pool2d: "pool"}
    return (names[node.target], options.get("activation")) if node.target in names else ()


@pytest.fixture
def fused(monkeypatch):
    """Counts the calls that the back end has put in its graphs."""
    seen = Counter()

    def rewrite(module):
        rewrites.rewrite(module)
        module.graph.lint()
        seen.update(
            filter(None, (" ".join(filter(None, described(x))) for x in module.graph.nodes))
        )

    monkeypatch.setattr("cudakern.acceleration.backend.rewrite", rewrite)
    return seen


@pytest.fixture
def without_inductor(monkeypatch):
    """Autograd is still traced. On a CPU, Inductor takes a minute for a model."""
    trace = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr("torch._inductor.compile", lambda graph, inputs, _: trace(graph, inputs))


def assert_compiles(model, x, trains=True, **options):
    ours = copy.deepcopy(model)
    compiled = torch.compile(ours, backend="cudakern", **options)
    if trains:
        assert_alike(results(ours, x, compiled), results(model, x))
    else:
        with torch.no_grad():
            assert_alike({"y": compiled(x.clone())}, {"y": model(x.clone())})


MODELS = {
    "torchvision/resnext": ARCHITECTURES["torchvision/resnext"].fused | {"pool": 1},
    "torchvision/convnext": {"linear gelu": 3},
    "timm/efficientnet_v2": None,
    "timm/byobnet": None,
    "timm/vit": in_each_layer("linear gelu"),
    "timm/eva": in_each_layer("pair silu"),
    "transformers/llama": in_each_layer("pair silu"),
    "transformers/phi3": in_each_layer("halves silu"),
    "transformers/bert": in_each_layer("linear gelu"),
    "transformers/t5": in_each_layer("linear relu", "linear relu"),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_librarys_model(name, trains, fused, without_inductor):
    architecture = ARCHITECTURES[name]
    model = randomised(architecture.make()).double().train(trains)
    assert_compiles(model, architecture.input("cpu"), trains, fullgraph=True)
    assert fused and MODELS[name] in (None, fused)


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv, self.other, self.norm = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.Conv2d(4, 4, 1),
            nn.BatchNorm2d(4),
        )
        self.up, self.audio = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv1d(4, 4, 3, padding="same")
        self.first, self.second, self.both = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 12)
        self.steps = forward

    def forward(self, x):
        return self.steps(self, x)


def own(forward, device="cpu", dtype=torch.float64):
    return randomised(Own(forward)).to(device, dtype)


def everything(m, x):
    y = F.relu(m.norm(m.conv(x)) + x)
    y = y.view(y.shape[0], 4, -1, 6)
    return F.gelu(m.first(F.silu(m.first(y)) * m.second(y)))


def input_changed(m, x):
    y = m.conv(x)
    x *= 0.5
    return (y + x).relu()


def view_of_residual_changed(m, x):
    skip = x.sin()
    y = m.other(x) + skip
    skip[0].mul_(2)
    return y.relu() * skip


def added_to_the_shortcut(m, x):
    shortcut = x * 2
    alias = shortcut[:]
    shortcut += m.conv(x)
    return alias.relu()


def changed_between_convolutions(m, x):
    y = m.conv(x).relu()
    y[:, 1] = 1
    return m.other(y).relu()


def statistics_read_in_the_chain(m, x):
    y = m.norm(m.conv(x))
    mean = m.norm.running_mean * 1
    return y.relu() + mean[:, None, None]


def halves(order):
    def forward(m, x):
        gate, up = m.both(x).chunk(2, -1)[::order]
        return up * F.silu(gate)

    return forward


FORMS = {
    everything: {"conv norm add relu": 1, "pair silu": 1, "linear gelu": 1},
    (lambda m, x: F.hardtanh(F.dropout(m.up(x), 0.0), 0.0, 6.0)): {"conv relu6": 1},
    (lambda m, x: m.audio(x.flatten(2)).sigmoid_()): {"conv sigmoid": 1},
    (lambda m, x: torch.relu(x + m.first(x))): {"linear add relu": 1},
    (lambda m, x: m.first(x) + x): {},  # Inductor folds this add into what follows
    (lambda m, x: (y := m.conv(x)).relu() + y): {},
    (lambda m, x: (m.conv(x) + x[:1]).relu()): {},
    (lambda m, x: torch.add(m.conv(x), x, alpha=2).relu()): {},
    (lambda m, x: (x.mT.contiguous().mT + m.conv(x)).relu()): {},
    (lambda m, x: (m.conv(x).relu() + m.other(x)).relu()): {"conv relu": 1, "conv add relu": 1},
    halves(1): {"halves silu": 1},
    halves(-1): {},
    input_changed: {},
    view_of_residual_changed: {"conv add": 1},
    added_to_the_shortcut: {},
    changed_between_convolutions: {"conv relu": 2},
    statistics_read_in_the_chain: {"conv norm": 1},
}


@pytest.mark.parametrize("forward", FORMS, ids=lambda each: each.__name__)
def test_a_users_own_forward(forward, fused, without_inductor):
    assert_compiles(own(forward), images("cpu"), trains=False, fullgraph=True)
    assert fused == FORMS[forward]


def test_a_chain_ends_where_gradient_mode_changes(fused, without_inductor):
    model = own(relu_without_gradient)
    assert_compiles(model, images("cpu"), fullgraph=True)
    assert fused == {"conv norm": 1}


def relu_without_gradient(m, x):
    y = m.norm(m.conv(x))
    with torch.no_grad():
        scale = y.relu()
    return scale * m.other(x)


def test_a_checkpoints_body_and_a_graph_break(fused, without_inductor):
    def forward(m, x):
        y = checkpoint(lambda x: F.gelu(m.first(x)), x, use_reentrant=False)
        torch._dynamo.graph_break()
        return m.norm(m.conv(y)).relu()

    assert_compiles(own(forward), images("cpu"))
    assert fused == {"linear gelu": 1, "conv norm relu": 1}


@pytest.mark.parametrize("trains", [False, True])
def test_dynamic_shapes_compile_once(trains, fused, without_inductor):
    model = own(everything).train(trains)
    ours = copy.deepcopy(model)
    compiled = torch.compile(ours, backend="cudakern", dynamic=True, fullgraph=True)
    with torch.set_grad_enabled(trains):
        compiled(x := images("cpu", 2, 4, 5, 6).requires_grad_(trains).clone()), model(x)
        with torch.compiler.set_stance("fail_on_recompile"):
            x = images("cpu", 3, 4, 7, 6).requires_grad_(trains).clone()
            assert_alike({"y": compiled(x)}, {"y": model(x)})
    assert set(fused) == set(FORMS[everything])


@pytest.mark.parametrize("trains", [False, True])
def test_with_inductor(device, trains, fused):
    assert_compiles(own(everything, device).train(trains), images(device), trains, fullgraph=True)
    assert fused == FORMS[everything]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_shortcuts_gradient_is_added_in_the_convolutions(device, dynamic, monkeypatch):
    counts, run = [], Accumulation.__call__

    def counting(self, graph):
        before = len(graph.nodes)
        run(self, graph)
        counts.append(before - len(graph.nodes))

    monkeypatch.setattr(Accumulation, "__call__", counting)
    blocks = [torchvision.models.resnet.BasicBlock(4, 4) for _ in range(2)]
    model = randomised(nn.Sequential(*blocks)).to(device, torch.float64).train()
    x = torch.randn(3, 5, 6, 4, dtype=torch.float64, device=device).movedim(-1, 1)
    with torch._inductor.config.patch(force_disable_caches=True):
        assert_compiles(model, x, dynamic=dynamic)
    assert counts[0] == 0 and counts[1] > 0


def test_inductors_text_of_an_ops_inputs_does_not_grow_with_the_depth(fused, monkeypatch):
    """It makes that text for each op that is new to it, whoever's op that is."""
    lengths, lower = [], GraphLowering.call_function

    def measuring(self, target, args, kwargs):
        lengths.append(len(str(args)))
        return lower(self, target, args, kwargs)

    monkeypatch.setattr(GraphLowering, "call_function", measuring)
    model = nn.Sequential(*(torchvision.models.resnet.BasicBlock(4, 4) for _ in range(6)))
    model = randomised(model).double().eval().to(memory_format=torch.channels_last)
    with torch._inductor.config.patch(force_disable_caches=True):
        assert_compiles(model, torch.randn(2, 5, 6, 4).double().movedim(-1, 1), trains=False)
    assert fused.total() == 12 and lengths[11] < 2 * lengths[1]


def test_the_mode_and_options_reach_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr("torch._inductor.compile", lambda g, _, options: seen.append(options) or g)
    torch.compile(torch.sin, backend="cudakern", mode="reduce-overhead")(torch.ones(2))
    torch.compile(torch.cos, backend="cudakern", options={"max_autotune": True})(torch.ones(2))
    assert seen[0]["triton.cudagraphs"] and seen[1] == {"max_autotune": True}


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_cuda_graphs_replay_on_new_data_under_autocast(trains, fused):
    model = own(everything, "cuda", torch.float32).train(trains)
    ours = copy.deepcopy(model)
    compiled = torch.compile(ours, backend="cudakern", mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        x, found = images("cuda", 8, 4, 16, 6).bfloat16(), []
        for call, each in ((compiled, ours), (model, model)):
            each.zero_grad()
            with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(trains):
                y = call(x)
            if trains:
                y.square().sum().backward()
            found.append(
                [y.float(), each.norm.running_var.clone(), *[each.conv.weight.grad][:trains]]
            )
        for ours_, expected in zip(*found, strict=True):
            assert (ours_ - expected).norm() < 0.1 * expected.norm()
    assert fused == FORMS[everything]
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_the_entry_point_names_the_back_end():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    path = project["entry-points"]["torch_dynamo_backends"]["cudakern"]
    assert EntryPoint("cudakern", path, "").load() is compile_graph


@pytest.mark.parametrize("first", ["pass", "import cudakern", "import torch._dynamo, cudakern"])
def test_it_is_found_whatever_was_imported_first(first, tmp_path):
    (info := tmp_path / "any-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: any\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[torch_dynamo_backends]\ncudakern = cudakern.acceleration.backend:compile_graph\n"
    )
    run_python(f"""
        import sys, torch
        sys.path.append({str(tmp_path)!r})
        {first}
        assert "cudakern" in torch.compiler.list_backends()
        assert torch._dynamo.lookup_backend("cudakern").__name__ == "compile_graph"
    """)
