"""What programs do to their models, done to accelerated ones."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import cudakern as ck
from cudakern.acceleration.folding import Accelerated
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_ins
from tests.accelerate.folding.models import (
    IN_PLACE,
    assert_same,
    before_and_after,
    each_model,
    inputs,
)
from tests.fixtures.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # ESMFold's indexing


@each_model()
def test_keeps_the_object_its_class_keys_and_hooks(model):
    layer, calls = randomised(model.build(16, 16, True)), []
    layer.register_forward_hook(lambda *_: calls.append("hook"))
    kind, state, random = type(layer), layer.state_dict(keep_vars=True), torch.get_rng_state()
    assert ck.accelerate(layer) is layer and isinstance(layer, Accelerated)
    assert torch.equal(torch.get_rng_state(), random) and not calls
    assert isinstance(layer, kind) and type(layer).__name__ == kind.__name__
    assert list(layer.state_dict()) == list(state) and "cudakern" in repr(layer)
    assert all(value is state[key] for key, value in layer.named_parameters())
    once = type(layer)
    assert type(ck.accelerate(layer)) is once
    layer(*inputs(16))
    assert calls == ["hook"]


@each_model()
@torch.no_grad()
def test_survives_copies_pickles_moves_and_checkpoints(model, device):
    _, after = before_and_after(model.build(32, 32, False))
    plain, (z, mask) = randomised(model.build(32, 32, False)).to(device), inputs(32, device)
    torch.save(ck.accelerate(after), saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for assign, twin in enumerate(
        (copy.deepcopy(after), pickle.loads(pickle.dumps(after)), loaded)
    ):
        assert type(twin) is type(after)
        twin.to(device)(z, mask)
        twin.load_state_dict(copy.deepcopy(plain.state_dict()), assign=assign == 1)
        assert_same(twin(z, mask), plain(z, mask))
        assert twin.double()(z.double(), mask).dtype == torch.float64


def test_a_pickle_loads_in_another_process(tmp_path):
    before, after = before_and_after(stand_ins.BoltzIncoming(16))
    z, mask = inputs(16)
    torch.save((after, z, mask, before(z, mask)), tmp_path / "saved")
    printed = run_python(f"""
        import torch
        layer, z, mask, expected = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
        print(layer.extra_repr(), torch.allclose(layer(z, mask), expected, atol=1e-4))
    """)
    assert printed == "accelerated by cudakern True\n"


@each_model()
@torch.no_grad()
def test_sees_weights_that_change(model, device):
    before, after = before_and_after(model.build(32, 32, True), device)
    z, mask = inputs(32, device)
    after(z, mask)
    for layer in (before, after):
        first, *_, last = (child for child in layer.children() if isinstance(child, nn.Linear))
        first.weight.data.mul_(-2)
        last.weight = nn.Parameter(last.weight.flip(0))
    assert_same(after(z, mask), before(z, mask))


@each_model("esm", "like")
def test_takes_a_model_before_its_weights_are_loaded(model):
    plain, (z, mask) = randomised(model.build(16, 16, True)), inputs(16)
    with torch.device("meta"), torch.autocast("cpu"):
        layer = ck.accelerate(model.build(16, 16, True))
    assert isinstance(layer, Accelerated)
    layer.load_state_dict(plain.state_dict(), assign=True)
    assert_same(layer(z, mask), plain(z, mask))


@each_model()
@torch.no_grad()
def test_compiles_whole(model, device):
    before, after = before_and_after(model.build(32, 32, False), device)
    graphs = []

    def backend(graph, example):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    torch.compiler.reset()
    compiled = torch.compile(after, backend=backend, fullgraph=True, dynamic=True)
    for flags in [{}, IN_PLACE] if IN_PLACE in model.calls else [{}]:
        for n, stance in ((9, "default"), (14, "fail_on_recompile")):
            z, mask = inputs(32, device, n=n)
            with torch.compiler.set_stance(stance):
                assert_same(compiled(z.clone(), mask, **flags), before(z, mask, **flags))
    assert graphs and all("cudakern.trimul" in code for code in graphs)


@pytest.mark.parametrize("kind", [stand_ins.OpenFold, stand_ins.Protenix])
@torch.no_grad()
def test_compiles_whole_with_a_z_that_broadcasts(kind, device):
    before, after = before_and_after(kind(32, 32, True), device)
    torch.compiler.reset()
    compiled = torch.compile(after, backend="aot_eager", fullgraph=True, dynamic=True)
    for n, items, stance in ((9, 2, "default"), (14, 3, "fail_on_recompile")):
        z, mask = inputs(32, device, (1,), n)[0], inputs(32, device, (items,), n)[1]
        with torch.compiler.set_stance(stance):
            assert_same(compiled(z, mask), before(z, mask))


@torch.no_grad()
def test_a_compiled_layer_sees_a_later_change():
    layers, (z, mask) = before_and_after(stand_ins.BoltzOutgoing(16)), inputs(16)
    torch.compiler.reset()
    compiled = torch.compile(layers[1], backend="eager", fullgraph=True)
    compiled(z, mask)
    for layer in layers:
        layer.p_out = nn.Sequential(layer.p_out, nn.Tanh())
    assert_same(compiled(z, mask), layers[0](z, mask))


@each_model("esm")
@pytest.mark.parametrize("strict", [False, True])
def test_exports(model, strict):
    before, after = before_and_after(model.build(16, 16, True))
    program = torch.export.export(after, arguments := inputs(16), strict=strict)
    assert "cudakern.trimul" in str(program.graph)
    assert_same(program.module()(*arguments), before(*arguments))
