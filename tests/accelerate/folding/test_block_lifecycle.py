"""What programs do to their models, done to accelerated blocks."""

import copy
import logging
import pickle

import pytest
import torch
from torch import nn

import cudakern as ck
from cudakern.acceleration.folding import Accelerated, PairTrack
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_in_blocks as like
from tests.accelerate.folding.blocks import (
    BLOCKS,
    assert_all_same,
    both_forms,
    copies,
    each_block,
    tensors,
)
from tests.accelerate.folding.test_recognition import Linear as Adapter

pytestmark = pytest.mark.usefixtures("untuned")


def kinds(model):
    return [type(each) for each in model.modules()]


@each_block()
@torch.no_grad()
def test_survives_copies_and_pickles_and_is_restored(block):
    before, inputs = randomised(block.build()), tensors(block, "cpu", 7)
    after, random = copy.deepcopy(before), torch.get_rng_state()
    ck.accelerate(after)
    assert torch.equal(torch.get_rng_state(), random)
    assert list(after.state_dict()) == list(before.state_dict())
    for twin in (copy.deepcopy(after), pickle.loads(pickle.dumps(after))):
        assert kinds(twin) == kinds(after) != kinds(before)
        twin.load_state_dict(randomised(before).state_dict())
        assert_all_same(twin(*inputs), before(*inputs))
    assert kinds(ck.restore(after)) == kinds(before)


@each_block("like", "esm")
def test_takes_a_model_before_its_weights_are_loaded(block):
    block.build()  # its imports
    with torch.device("meta"):
        assert isinstance(ck.accelerate(block.build()), PairTrack)


def _doubled(_, inputs, result):
    return (result[0], 2 * result[1]) if isinstance(result, tuple) else 2 * result


@each_block()
@torch.no_grad()
def test_a_later_hook_on_any_module_is_called(block):
    (before, after), inputs = both_forms(block), tensors(block, "cpu", 5)
    for pair in zip(before.modules(), after.modules(), strict=True):
        with pair[0].register_forward_hook(_doubled), pair[1].register_forward_hook(_doubled):
            found, expected = (each(*inputs) for each in (after, before))
        for ours, theirs in zip(found, expected, strict=True):  # sharp softmaxes grow the rounding
            assert ours is theirs or (ours - theirs).norm() <= 1e-3 * theirs.norm(), pair[0]


def _adapt(layer, name):
    setattr(layer, name, Adapter(getattr(layer, name)))


CHANGES = {
    "mha.linear_v is not just": lambda m: _adapt(m.tri_att_end.mha, "linear_v"),
    "fc1 is not just": lambda m: _adapt(m.transition_z, "fc1"),
    "proj_o is not just": lambda m: _adapt(m.attention, "proj_o"),
    "silu is a GELU": lambda m: setattr(m.transition_z, "silu", nn.GELU()),
    "transition_z is not accelerated": lambda m: setattr(m, "transition_z", nn.Tanh()),
    "other nodes": lambda m: setattr(m.tri_att_end, "starting", True),
    "inf is only 1": lambda m: setattr(m.tri_att_start, "inf", 1),
    "a bias on q": lambda m: setattr(m.tri_att_start.mha, "linear_q", nn.Linear(64, 64)),
    "tri_mul_in has hooks": lambda m: m.tri_mul_in.register_forward_hook(_doubled),
}


@pytest.mark.parametrize("reason", CHANGES)
@pytest.mark.parametrize("is_later", [False, True])
@torch.no_grad()
def test_a_change_keeps_the_models_code_and_says_why(reason, is_later, caplog):
    block = BLOCKS["like-boltz"]
    (before, after), inputs = both_forms(block), tensors(block, "cpu")
    for each in (before, after if is_later else ck.restore(after)):
        torch.manual_seed(2)
        CHANGES[reason](each)
    with caplog.at_level(logging.INFO, "cudakern"):
        after = after if is_later else ck.accelerate(after, only="folding")
        assert_all_same(after(*inputs), before(*inputs))
    assert reason in caplog.text and isinstance(after.tri_mul_out, Accelerated)


@torch.no_grad()
def test_a_class_that_is_patched_later(monkeypatch):
    block = BLOCKS["like-boltz"]
    (before, after), inputs = both_forms(block), tensors(block, "cpu")
    monkeypatch.setattr(like.BoltzTransition, "forward", lambda self, x: x.tanh())
    assert_all_same(after(*inputs), before(*inputs))


class Logged(like.PairBlock):
    def attend(self, *arguments):
        return super().attend(*arguments)


class DrawingPairBlock(like._Block):
    def __init__(self):
        super().__init__(
            16, like.stand_ins.OpenFold, like.BoltzTriangleAttention, like.PairTransition
        )
        self.ps_dropout_row_layer = like.DropoutRowwise()

    def forward(self, z, pair_mask):
        torch.rand(())
        shared = pair_mask, False, self.ps_dropout_row_layer
        z = self.attend(self.multiply(z, *shared), *shared, {})
        return z + self.pair_transition(z, pair_mask)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: like.PairBlock(16, transpose_bias=False), "something else"),
        (DrawingPairBlock, "something else"),
        (lambda: Logged(16), "Logged has its own attend"),
    ],
)
def test_leaves_a_lookalike_but_takes_its_layers(build, reason, caplog):
    with caplog.at_level(logging.INFO, "cudakern"):
        block = ck.accelerate(build(), only="folding")
    assert not isinstance(block, Accelerated) and reason in caplog.text
    assert isinstance(block.tri_att_end, Accelerated)


def test_no_trial_runs_code_that_is_not_the_models():
    calls = []

    class Perceptron(nn.Module):
        def __init__(self):
            super().__init__()
            for name, child in like.PairTransition(16).named_children():
                self.add_module(name, child)

        def forward(self, x, mask=None):
            calls.append(x)

    hooked = like.BoltzPairformerLayer(16, 16)
    hooked.s_post_norm.register_forward_hook(lambda *_: calls.append("hook"))
    foreign = like.BoltzPairformerLayer(16, 16)
    namespace = {"__name__": "adapters", "calls": calls}
    exec("def forward(self, x): calls.append(x)", namespace)
    foreign.s_post_norm = type("Adapted", (nn.Module,), {"forward": namespace["forward"]})()
    model = ck.accelerate(nn.ModuleList([Perceptron(), hooked, foreign]), only="folding")
    assert not calls and not any(isinstance(each, Accelerated) for each in model)


@each_block("like", "esm", "boltz2-post", "protenix-256", "openfold3-fused")
@torch.no_grad()
def test_compiles_whole(block, device):
    before, after = both_forms(block, device)
    graphs = []

    def backend(graph, example):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(after, backend=backend, fullgraph=True)
    flags = block.calls[-1] | (block.kernels[0] if block.kernels else {})
    inputs = tensors(block, device)
    assert_all_same(compiled(*copies(inputs), **flags), before(*inputs, **block.calls[-1]))
    assert len(graphs) == 1 and "cudakern.transition" in graphs[0]


@each_block("like-boltz", "like-openfold3")
@torch.no_grad()
def test_compiles_once_for_any_length_and_exports(block):
    before, after = both_forms(block)
    torch.compiler.reset()
    compiled = torch.compile(after, backend="aot_eager", fullgraph=True, dynamic=True)
    for n, stance in ((9, "default"), (14, "fail_on_recompile")):
        inputs = tensors(block, "cpu", n)
        with torch.compiler.set_stance(stance):
            assert_all_same(compiled(*inputs), before(*inputs))
    program = torch.export.export(after, tuple(inputs))
    assert "cudakern.triangle_self_attention" in str(program.graph)
    assert_all_same(program.module()(*inputs), before(*inputs))


def test_transformers_checkpointing_runs_the_block_twice():
    block = BLOCKS["esmfold2"]
    (_, after), (z, mask), calls = both_forms(block), tensors(block, "cpu"), []
    after.tri_mul_out.register_forward_hook(lambda *_: calls.append("call"))
    after.gradient_checkpointing = True
    after._gradient_checkpointing_func = lambda *x: torch.utils.checkpoint.checkpoint(
        *x, use_reentrant=True
    )
    after.train()(z.requires_grad_(), mask).sum().backward()
    assert len(calls) == 2


def test_the_report(capsys):
    ck.report(nn.ModuleList([like.BoltzPairformerLayer(16, 16)]))
    text = " ".join(capsys.readouterr().out.split())
    assert "Weights 100%" in text and "Fused 1 BoltzPairformerLayer" in text
    assert "2 BoltzTriangleAttention" in text and "Left" not in text and "Not fused" not in text
