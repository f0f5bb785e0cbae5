"""A denoiser that is replayed from a graph gives what its own code gives, whatever happens."""

import copy
import logging
import pickle
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import cudakern as ck
from cudakern.acceleration import capture
from cudakern.acceleration.folding import replay
from cudakern.dispatch.branches import concurrently
from tests.accelerate.folding import taped_graph
from tests.accelerate.folding.models import assert_same, before_and_after, real
from tests.accelerate.folding.stand_in_denoisers import AtomDiffusion, conditioning

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture
def graphs(device, monkeypatch):
    """Counts the replays, and holds a weak reference to each graph."""
    seen = types.SimpleNamespace(made=[], replays=0)
    if device == "cpu":
        monkeypatch.setattr(capture, "capture", taped_graph.capture)
        monkeypatch.setattr(replay, "_is_on_gpu", lambda x: type(x) is torch.Tensor)
    kind = taped_graph.TapedGraph if device == "cpu" else torch.cuda.CUDAGraph
    own_capture, own_replay = capture.capture, kind.replay

    def noted_capture(*arguments):
        graph, result = own_capture(*arguments)
        seen.made.append(weakref.ref(graph))
        return graph, result

    def counted_replay(graph):
        seen.replays += 1
        own_replay(graph)

    monkeypatch.setattr(capture, "capture", noted_capture)
    monkeypatch.setattr(kind, "replay", counted_replay)
    return seen


def samplers(device, extra=None):
    sampler = AtomDiffusion()
    sampler.score_model.extra = extra or nn.Identity()
    return before_and_after(sampler, device, "folding")


def assert_samples_alike(forms, device, mode=torch.no_grad, n=13, **options):
    """In each step, and in the random numbers that follow."""
    found = []
    for sampler in forms:
        torch.manual_seed(1)
        with mode():
            steps = sampler.sample(conditioning(device, n), **options)
        found.append([*steps, torch.randn(5, device=device), torch.randn(5)])
    for step, (expected, result) in enumerate(zip(*found, strict=True)):
        assert_same(result, expected, step)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_protein_is_captured_once_and_then_replayed(mode, graphs, device):
    forms = samplers(device)
    for count, n in enumerate((13, 13, 20), 1):
        assert_samples_alike(forms, device, mode, n)
        assert (len(graphs.made), graphs.replays) == (count, 6 * count)
        assert not any(each() for each in graphs.made)


def _weights(sampler):
    return sampler.score_model.single_conditioner.weight


def _first_layer(sampler):
    return sampler.score_model.single_conditioner


IN_PLACE = {
    "conditioning": lambda _, given: given["s"].neg_(),
    "a feature": lambda _, given: given["feats"]["bias"].mul_(3),
    "a weight": lambda sampler, _: _weights(sampler).mul_(2),
    "a weight's data": lambda sampler, _: _weights(sampler).data.mul_(2),
}
REPLACED = {
    "conditioning": lambda _, given: given.update(s=-given["s"]),
    "a feature": lambda _, given: given["feats"].update(bias=3 * given["feats"]["bias"]),
    "a scalar on the CPU": lambda _, given: given["feats"]["scale"].add_(1),
    "the number of samples": lambda _, given: given.update(multiplicity=3),
    "the protein": lambda _, given: given.update(conditioning(given["s"].device, 7)),
    "a weight": lambda x, _: setattr(_first_layer(x), "weight", nn.Parameter(2 * _weights(x))),
    "a weight's data": lambda x, _: setattr(_weights(x), "data", 2 * _weights(x)),
    "a weight's strides": lambda x, _: setattr(_weights(x), "data", _weights(x).T),
    "a setting": lambda sampler, _: setattr(sampler.score_model, "gain", 2.0),
    "a layer": lambda sampler, _: setattr(sampler.score_model, "extra", nn.Tanh()),
}


def at_step(number, change):
    return lambda sampler, given, step: step == number and change(sampler, given)


@pytest.mark.parametrize("change", IN_PLACE)
def test_a_graph_reads_values_that_change_in_place(change, graphs, device):
    assert_samples_alike(samplers(device), device, before=at_step(5, IN_PLACE[change]))
    assert (len(graphs.made), graphs.replays) == (1, 6)


@pytest.mark.parametrize("change", REPLACED)
@pytest.mark.parametrize("step", [1, 2, 5])
def test_whatever_is_replaced_counts_from_that_step_on(change, step, graphs, device):
    assert_samples_alike(samplers(device), device, steps=12, before=at_step(step, REPLACED[change]))
    assert graphs.replays >= 5 and 1 <= len(graphs.made) <= 2


@pytest.mark.parametrize("step", [0, 2, 5])
def test_a_hook_runs_in_every_step_after_it_is_added(step, graphs, device, caplog):
    calls = []

    def add_hook(sampler, _):
        _first_layer(sampler).register_forward_hook(lambda _, __, y: calls.append(1) or -y)

    with caplog.at_level(logging.INFO, "cudakern"):
        assert_samples_alike(samplers(device), device, before=at_step(step, add_hook))
    assert len(calls) == 2 * (8 - step)
    assert "its single_conditioner has hooks" in caplog.text


def test_a_hook_on_the_denoiser_itself_runs_around_each_replay(graphs, device):
    forms = samplers(device)
    for each in forms:
        each.score_model.register_forward_hook(lambda _, __, y: -y)
    assert_samples_alike(forms, device)
    assert graphs.replays == 6


class ReadsAValue(nn.Module):
    def forward(self, x):
        return x * x.abs().max().item()


class Counts(nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


class CountsElsewhere(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def forward(self, x):
        self.seen.add(len(self.seen))
        return x * 2 ** -len(self.seen)


def test_a_graph_that_gives_another_result_is_dropped(graphs, device, caplog):
    with caplog.at_level(logging.INFO, "cudakern"), torch.no_grad():
        steps = samplers(device, CountsElsewhere())[1].sample(conditioning(device))
    assert "its graph gives another result" in caplog.text
    assert graphs.replays == 1 and steps[-1].norm() < steps[-2].norm() < steps[-3].norm()


def _users_layer():
    namespace = {"__name__": "program", "nn": nn}
    exec("class Own(nn.Module):\n def forward(self, x): return -x", namespace)
    return namespace["Own"]()


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (ReadsAValue, "its capture failed"),
        (Counts, "keep changing"),
        (_users_layer, "its extra.forward is program.Own.forward"),
        (lambda: nn.Dropout(0.5), "it draws random numbers"),
    ],
)
def test_what_no_graph_can_repeat_stays_eager(extra, reason, graphs, device, caplog):
    forms = [each.train() for each in samplers(device, extra())]
    with caplog.at_level(logging.INFO, "cudakern"):
        assert_samples_alike(forms, device, steps=12)
    assert reason in caplog.text and not graphs.replays
    assert_samples_alike(samplers(device), device)
    assert graphs.replays == 6


def test_calls_outside_a_sampler_or_with_gradients_are_eager(graphs, device):
    forms, given = samplers(device), conditioning(device)
    assert_samples_alike(forms, device, torch.enable_grad)
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(2, 13, 32, device=device)
            assert_same(*(each.score_model(x, x[:, 0, 0], **given) for each in forms))
    assert not graphs.made


def test_another_thread_samples_eagerly(graphs, device):
    found, sampler = [], samplers(device)[1]
    run = torch.no_grad()(lambda: found.extend(sampler.sample(conditioning(device))))
    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert len(found) == 8 and not graphs.made


def test_an_error_in_sampling_frees_the_graph(graphs, device):
    forms = samplers(device)
    with pytest.raises(ZeroDivisionError), torch.no_grad():
        forms[1].sample(conditioning(device), before=lambda _, __, step: 1 / (5 - step))
    assert graphs.replays == 3 and graphs.made[0]() is None
    assert_samples_alike(forms, device)


def test_copies_are_replayed_and_a_restored_model_is_not(graphs, device):
    before, after = samplers(device)
    for each in (copy.deepcopy(after), pickle.loads(pickle.dumps(after)), ck.restore(after)):
        assert_samples_alike((before, each), device)
    assert len(graphs.made) == 2 and type(after) is AtomDiffusion


class FusedLayerNorm(nn.LayerNorm):
    """Like Protenix's, it ignores the current stream."""

    def forward(self, x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return super().forward(x)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_protenixs_norm_is_captured_too(graphs, device):
    forms = samplers(device, FusedLayerNorm(32))
    assert_samples_alike(forms, device)
    assert graphs.replays == 6 and type(forms[1].score_model.extra) is FusedLayerNorm


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@torch.no_grad()
def test_under_autocast_a_graph_casts_the_weights_itself(graphs, device):
    found = []
    for sampler in samplers(device):
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            found.append(sampler.sample(conditioning(device))[-1])
    assert graphs.replays == 6 and torch.equal(*found)


class Branches(nn.Module):
    """Its second branch is late, and it may fail while that is still open."""

    def __init__(self, first):
        super().__init__()
        self.first, self.streams = first, set()

    def forward(self, x):
        def late():
            self.streams.add(torch.cuda.current_stream())
            torch.cuda._sleep(1_000_000)
            return -2 * x

        return sum(concurrently(lambda: self.first(x), late))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(("first", "replays"), [(nn.Identity, 6), (ReadsAValue, 0)])
def test_branches_are_joined_even_if_the_capture_fails(first, replays, graphs, device):
    forms = samplers(device, Branches(first()))
    assert_samples_alike(forms, device)
    assert graphs.replays == replays and len(forms[1].score_model.extra.streams) == 2
    assert_samples_alike(samplers(device, Branches(nn.Identity())), device)
    assert graphs.replays == replays + 6


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [nn.Identity, ReadsAValue])
@torch.no_grad()
def test_memory_stays_flat_over_many_proteins(extra):
    sampler, reserved = samplers("cuda", extra())[1], []
    for n in range(500, 540):
        sampler.sample(conditioning("cuda", n), 4)
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[20:]) <= max(reserved[:20]) + (8 << 20)


@pytest.mark.models
@pytest.mark.parametrize(("name", "count"), [("boltz", 1), ("protenix", 1), ("openfold3", 3)])
def test_the_real_models(name, count, graphs, device):
    real(name)
    from cudakern.bench.prediction.programs import PROGRAMS  # noqa: PLC0415

    program = PROGRAMS[name]
    with torch.device(device):
        before = program.build(depth=1)
    after, features = ck.accelerate(copy.deepcopy(before)), program.features(24, 4, device)
    options = {"passes": 1, "steps": 6, "samples": 5}
    expected, found = (program.predict(x, features, False, **options) for x in (before, after))
    assert (len(graphs.made), graphs.replays) == (count, 4 * count)
    error = (found.coordinates - expected.coordinates).norm() / expected.coordinates.norm()
    assert error < (1e-3 if device == "cpu" else 0.05)  # there the trunk is bf16 or TF32
