"""Boltz's confidence module, whose layers save memory while it runs."""

import pytest
import torch
from torch import nn

import cudakern as ck
from cudakern.acceleration.folding import Accelerated, overwrite
from tests.accelerate.folding.blocks import BLOCKS, PAIR, SINGLE, assert_all_same, tensors
from tests.accelerate.folding.models import assert_same, before_and_after, real
from tests.fixtures.recorder import Recorder

pytestmark = pytest.mark.usefixtures("untuned")


class RelativePositionEncoder(nn.Module):
    def __init__(self, is_relative_to_the_last=False):
        super().__init__()
        self.linear_layer, self.is_relative_to_the_last = nn.Linear(2, 8), is_relative_to_the_last

    def forward(self, feats):
        index, chain = feats["residue_index"].float(), feats["asym_id"]
        index = index * index[:, -1:] if self.is_relative_to_the_last else index
        index = index * feats.get("spacing", 1)
        pairs = index[:, :, None] - index[:, None], chain[:, :, None] == chain[:, None]
        return self.linear_layer(torch.stack(pairs, -1))


class ConfidenceModule(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.pairformer_stack, self.confidence_heads = layer, nn.Identity()

    def forward(self, *inputs):
        return self.pairformer_stack(*inputs)


def features(n, device="cpu"):
    names = "asym_id", "entity_id", "sym_id", "residue_index", "token_index"
    found = {name: torch.randint(2 if name.endswith("_id") else 50, (2, n)) for name in names}
    found |= {"cyclic_period": torch.zeros(2, n), "contact_threshold": 20 * torch.rand(2, n, n)}
    found["contact_conditioning"] = nn.functional.one_hot(torch.randint(5, (2, n, n)), 5)
    return {name: each.to(device) for name, each in found.items()}


def _positions():
    return real("boltz.model.modules.encodersv2").RelativePositionEncoder(8, 32, 2, True, True)


EMBEDDINGS = [
    RelativePositionEncoder,
    pytest.param(_positions, marks=pytest.mark.models),
    pytest.param(
        lambda: real("boltz.model.modules.trunkv2").ContactConditioning(8, 4.0, 20.0),
        marks=pytest.mark.models,
    ),
]


def most_rows(function):
    """Of the pairs that any of its products takes."""
    with Recorder() as recorder:
        function()
    products = [x for op, x in recorder.calls if op.name() in ("aten::addmm", "aten::mm")]
    return max(len(each[-2]) for each in products)


@pytest.mark.parametrize("build", EMBEDDINGS)
@torch.no_grad()
def test_an_embedding_goes_by_parts_there_alone(build, device):
    before, after = before_and_after(ConfidenceModule(build()), device, "folding")
    for n in (1, 2, 13, 12):
        given = features(n, device)
        assert_same(after(given), before(given), n)
    assert most_rows(lambda: after(given)) == 2 * 8 * 8
    assert most_rows(lambda: after.pairformer_stack(given)) == 2 * 12 * 12


@torch.no_grad()
def test_a_hook_within_it_still_sees_all_the_pairs_once():
    after, seen = ck.accelerate(ConfidenceModule(RelativePositionEncoder()), only="folding"), []
    after.pairformer_stack.linear_layer.register_forward_hook(lambda _, __, y: seen.append(y.shape))
    after(features(12))
    assert seen == [(2, 12, 12, 8)]


@pytest.mark.parametrize("shape", [(2, 1), (2, 12)])
@torch.no_grad()
def test_an_optional_feature_of_a_fork_is_not_lost(shape):
    before, after = before_and_after(ConfidenceModule(RelativePositionEncoder()), "cpu", "folding")
    given = features(12) | {"spacing": 2 + torch.rand(shape)}
    assert_same(after(given), before(given))


def test_one_whose_pairs_read_other_tokens_is_left_alone():
    after = ck.accelerate(ConfidenceModule(RelativePositionEncoder(True)), only="folding")
    assert isinstance(after, Accelerated) and not isinstance(after.pairformer_stack, Accelerated)


@pytest.mark.models
@torch.no_grad()
def test_a_cyclic_chain_wraps_the_other_chains_too():
    before, after = before_and_after(ConfidenceModule(_positions()), "cpu", "folding")
    given = {name: each[:1] for name, each in features(12).items()}
    given["cyclic_period"][0, 0], given["residue_index"] = 3, given["residue_index"] * 200
    assert torch.equal(after(given), before(given))


@torch.no_grad()
def test_its_blocks_work_in_place_on_a_copy(device, monkeypatch):
    block, update, modes = BLOCKS["like-boltz"], overwrite.update, []
    before, after = before_and_after(ConfidenceModule(block.build()), device, "folding")
    monkeypatch.setattr(
        overwrite, "update", lambda *x, **named: modes.append(named) or update(*x, **named)
    )
    inputs = tensors(block, device)
    kept = [each.clone() for each in inputs]
    assert_all_same(after(*inputs), before(*inputs))
    assert modes == [{"inplace": True}] * 2 and all(map(torch.equal, inputs, kept))
    assert not overwrite.is_saving_memory()


class Stack(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.layers = nn.ModuleList(BLOCKS["like-boltz"].build() for _ in range(3))
        self.habit = habit

    def forward(self, s, z, mask, pair_mask):
        extras = []
        for layer in self.layers:
            s, new = layer(s, z, mask, pair_mask)
            if self.habit == "keeps":
                extras.append(new)
            elif self.habit == "compares":
                extras.append(new - z)
            z = new
        return s, z, *extras


def _real_stack():
    return real("boltz.model.layers.pairformer").PairformerModule(SINGLE, PAIR, 3, 2, v2=True)


@pytest.mark.parametrize(
    "habit",
    ["usual", "keeps", "compares", "hooked", pytest.param("real", marks=pytest.mark.models)],
)
@torch.no_grad()
def test_only_the_first_block_copies_unless_a_result_may_be_read(habit, device, monkeypatch):
    stack, update, written = (
        _real_stack() if habit == "real" else Stack(habit),
        overwrite.update,
        [],
    )
    before, after = before_and_after(ConfidenceModule(stack), device, "folding")
    if habit == "hooked":
        after.pairformer_stack.layers[0].register_forward_hook(lambda *_: None)
    monkeypatch.setattr(
        overwrite, "update", lambda z, *x, **named: written.append(z) or update(z, *x, **named)
    )
    inputs = tensors(BLOCKS["like-boltz"], device)
    kept = [each.clone() for each in inputs]
    assert_all_same(after(*inputs), before(*inputs))
    assert len({x.data_ptr() for x in written}) == (1 if habit in ("usual", "real") else 3)
    assert all(map(torch.equal, inputs, kept))
