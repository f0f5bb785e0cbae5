"""Our own attention layer, transition and Pairformer block."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import cudakern as ck
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_in_blocks as like
from tests.accelerate.folding.blocks import BLOCKS, PAIR, SINGLE, assert_all_same, tensors
from tests.accelerate.folding.models import assert_same, inputs
from tests.fixtures.recorder import Recorder

pytestmark = pytest.mark.usefixtures("untuned")


def assert_is_the_op(layer, expected, x, *mask):
    assert_same(layer(x, *mask), expected)
    assert_same(layer(x, *mask, residual=True), x + expected)
    layer(x, *mask).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    with torch.no_grad():
        assert layer(x, *mask, inplace=True) is x
    assert_same(x, expected)


@pytest.mark.parametrize("node", ["starting", "ending"])
@pytest.mark.parametrize(("bias", "transpose_bias"), [(False, True), (True, False)])
def test_triangle_attention_is_the_op_on_its_parameters(node, bias, transpose_bias, device):
    options = {"node": node, "transpose_bias": transpose_bias, "eps": 0.1}
    layer = randomised(ck.nn.TriangleAttention(64, 2, 16, bias=bias, device=device, **options))
    x, mask = inputs(64, device)
    assert len(layer.state_dict()) == (10 if bias else 8)
    expected = ck.triangle_self_attention(x, mask=mask, **layer.state_dict(), **options)
    assert_is_the_op(layer, expected, x, mask)


@pytest.mark.parametrize(
    ("gated", "bias", "count"), [(True, False, 5), (True, True, 8), (False, True, 6)]
)
def test_the_transition_is_the_op_on_its_parameters(gated, bias, count, device):
    options = {"activation": "gelu", "eps": 0.1}
    layer = randomised(ck.nn.Transition(64, gated=gated, bias=bias, device=device, **options))
    x, _ = inputs(64, device)
    assert len(layer.state_dict()) == count and layer.up_weight.shape == (256, 64)
    assert_is_the_op(layer, ck.transition(x, **layer.state_dict(), **options), x)


def new_block(device="cpu", **options):
    block = ck.nn.PairformerBlock(PAIR, SINGLE, heads=2, single_heads=2, expansion=2, **options)
    return randomised(block).to(device)


def by_formula(block, s, z, mask, pair_mask):
    for layer in (block.tri_mul_out, block.tri_mul_in, block.tri_att_start, block.tri_att_end):
        z = z + layer(z, pair_mask)
    z = z + block.pair_transition(z)
    normal = F.layer_norm(s, [SINGLE], block.single_norm_weight, block.single_norm_bias)
    bias = (
        F.layer_norm(z, [PAIR], block.pair_norm_weight, block.pair_norm_bias) @ block.bias_weight.T
    )
    q, k, v = (
        normal @ block.q_weight.T + block.q_bias,
        normal @ block.k_weight.T,
        normal @ block.v_weight.T,
    )
    o = like.attend(q, k, v, bias, mask, 2) * torch.sigmoid(normal @ block.gate_weight.T)
    s = s + o @ block.out_weight.T
    return s + block.single_transition(s), z


def test_the_block_and_its_gradients(device):
    block, given = new_block(device), tensors(BLOCKS["like-boltz"], device)
    leaves = given[0].requires_grad_(), given[1].requires_grad_(), *block.parameters()
    found, expected = block(*given), by_formula(block, *given)
    assert_all_same(found, expected)
    upstream = [torch.randn_like(each) for each in found]
    gradients = [torch.autograd.grad(each, leaves, upstream) for each in (found, expected)]
    assert_all_same(*(torch.cat([x.flatten() for x in each]) for each in gradients))
    assert_all_same(block(*(each[1] for each in given)), tuple(each[1] for each in expected))
    assert_all_same(block(*given[:2]), by_formula(block, *given[:2], None, None))


@torch.no_grad()
def test_a_block_without_a_single_track_is_five_ops(device):
    block, (z, mask) = ck.nn.PairformerBlock(64, device=device).eval(), inputs(64, device)
    with Recorder() as recorder:
        s, result = block(None, z, pair_mask=mask)
    names = [op.name().removeprefix("cudakern::") for op in recorder.ops]
    assert names == [*["trimul"] * 2, *["triangle_self_attention"] * 2, "transition"]
    assert s is None and 0.05 < (result - z).std() < 2


@pytest.mark.parametrize(
    ("name", "shared"),
    [("tri_mul_out", -3), ("tri_mul_in", -3), ("tri_att_start", -3), ("tri_att_end", -2)],
)
@torch.no_grad()
def test_dropout_is_shared_by_rows_or_by_columns(name, shared):
    block, (z, mask) = randomised(ck.nn.PairformerBlock(16, dropout=0.5)), inputs(16)
    for other, layer in block.named_children():
        for parameter in layer.parameters() if other != name else ():
            parameter.zero_()
    whole = block(None, z, None, mask)[1] - z
    update = block.train()(None, z, None, mask)[1] - z
    is_kept = (update != 0).any(shared, keepdim=True)
    assert 0.3 < is_kept.float().mean() < 0.7
    assert_same(update, 2 * whole * is_kept)


@torch.no_grad()
def test_the_block_copies_compiles_and_follows_autocast(device):
    block, given = new_block(device), tensors(BLOCKS["like-boltz"], device)
    expected = block(*given)
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block)), compiled):
        assert_all_same(twin(*given), expected)
    with torch.autocast(device, torch.bfloat16):
        found = block(*given)
    narrow = block.bfloat16()(*(each.bfloat16() for each in given))
    for result, half, wanted in zip(found, narrow, expected, strict=True):
        assert (result.dtype, half.dtype) == (torch.float32, torch.bfloat16)
        assert all((each - wanted).norm() < 0.05 * wanted.norm() for each in (result, half))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ck.nn.TriangleAttention(8, 0), ValueError, "TriangleAttention: heads is 0"),
        (lambda: ck.nn.TriangleAttention(8, node="end"), ValueError, "node is 'end'"),
        (lambda: ck.nn.TriangleAttention(8, bias=1), TypeError, "bias is 1"),
        (lambda: ck.nn.Transition(8.0), TypeError, "Transition: width is 8.0"),
        (lambda: ck.nn.Transition(8, activation="tanh"), ValueError, "activation is 'tanh'"),
        (lambda: ck.nn.PairformerBlock(8, 24), ValueError, "multiple of single_heads, 16"),
        (lambda: ck.nn.PairformerBlock(8, dropout=2), ValueError, "dropout is 2"),
        (lambda: new_block()(None, inputs(PAIR)[0]), TypeError, "s is a NoneType"),
        (lambda: new_block()(torch.ones(1, 3, SINGLE), inputs(PAIR)[0]), ValueError, "s has shape"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()
