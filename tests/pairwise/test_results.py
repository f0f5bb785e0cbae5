"""The four ops against float64: each precision, size, option and mask."""

import itertools

import pytest
import torch

from tests.fixtures.activations import ACTIVATIONS
from tests.fixtures.calls import ARITHMETICS, SETTINGS, tensors_of
from tests.fixtures.guards import assert_guards_intact, guarded
from tests.fixtures.tensors import DTYPES
from tests.pairwise.calls import every_op, random_call, without_extras
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION, check, eager, run
from tests.pairwise.values import MASKS

SIZES = {
    CORE: [
        *({"width": width, "n": 90} for width in (16, 24, 32, 48, 64, 1, 7, 96)),
        *({"n": n, "keys": k} for n, k in [(63, 65), (65, 63), (64, 64), (129, 31), (5, 257)]),
        {"n": 1, "keys": 131, "rows": 11},
        {"n": 131, "keys": 1},
        {"n": 67, "rows": 1, "heads": 16, "width": 24},
        {"n": 1, "rows": 1, "heads": 1, "batch": (70,)},
    ],
    LAYER: [
        *({"n": n, "batch": ()} for n in (7, 63, 64, 65)),
        *({"width": 64, "head_width": each} for each in (16, 32)),
        *({"width": 96, "heads": 2, "head_width": each} for each in (24, 48, 64, 7, 96)),
        {"width": 96, "heads": 2, "head_width": 1, "n": 64},  # enough elements to compare errors
        {"width": 256, "heads": 8},
        {"width": 384, "heads": 12},
        {"width": 100, "heads": 3},
        {"width": 48, "heads": 1},
        {"n": 1, "batch": (3, 5)},
    ],
    TRANSITION: [
        *({"width": width} for width in (64, 128, 256, 48, 100, 384)),
        *({"hidden": hidden} for hidden in (1, 65, 256, 1000)),
        *({"height": height} for height in (3, 64, 200)),
        *({"width": width, "masked": True, "residual": True} for width in (128, 100)),
        *({"n": 1, "batch": (rows,)} for rows in (11, 63, 64, 65)),
    ],
    PAIR_BIAS: [
        *({"width": width} for width in (64, 128, 256, 48, 100, 384)),
        *({"heads": heads, "n": 23} for heads in (1, 4, 8, 17, 100, 384)),
        *({"n": 3, "columns": columns} for columns in (63, 64, 65)),
        {"n": 67, "columns": 1, "batch": ()},
        {"n": 1, "batch": (7, 11)},
    ],
}


def _named(op, keywords):
    return pytest.param(op, keywords, id="-".join([op, *(f"{k}={x}" for k, x in keywords.items())]))


@every_op
@pytest.mark.parametrize("setting", SETTINGS)
def test_each_precision(target, op, setting):
    call = random_call(op, target, setting, 37)
    check(call)
    check(without_extras(call))


@pytest.mark.parametrize(("op", "sizes"), [_named(op, x) for op in SIZES for x in SIZES[op]])
def test_each_size(target, op, sizes):
    for setting in ("bf16", "tf32", "ieee"):
        check(random_call(op, target, setting, **sizes))


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        *(_named(op, sizes) for op in SIZES for sizes in ({"n": 0}, {"batch": (0,)})),
        *(_named(CORE, {name: 0}) for name in ("rows", "heads", "keys")),
        _named(PAIR_BIAS, {"columns": 0}),
    ],
)
def test_a_size_of_zero(target, op, sizes):
    """With no keys, the result is zeros."""
    call = random_call(op, target, **sizes)
    torch.testing.assert_close(run(call), eager(call), rtol=0, atol=0)


@every_op
@pytest.mark.parametrize("setting", ["bf16", "autocast-fp16", "tf32"])
def test_parameters_of_their_own_dtypes(target, op, setting):
    """Their values are those of every dtype, so PyTorch loses nothing by its cast."""
    call = random_call(op, target, setting)
    names = [name for name in tensors_of(call) if name.endswith(("weight", "bias"))]
    for turn in range(len(DTYPES)):
        dtypes = zip(names, itertools.cycle(DTYPES[turn:] + DTYPES[:turn]), strict=False)
        check(call | {name: call[name].bfloat16().half().to(dtype) for name, dtype in dtypes})


def test_under_autocast_each_of_q_k_and_v_may_be_narrow_already(target):
    call = random_call(CORE, target, "autocast-bf16")
    for names in ("q", "kv", "v", "qkv"):
        check(call | {name: call[name].bfloat16() for name in names})


@pytest.mark.parametrize("name", MASKS)
def test_each_mask_of_the_core(target, name):
    for setting in ARITHMETICS:
        call = random_call(CORE, target, setting, 40, keys=200, rows=7)
        check(call | {"mask": MASKS[name](call["mask"])}, name)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("node", ["starting", "ending"])
def test_each_mask_of_the_layer(target, node, name):
    call = random_call(LAYER, target, n=70, batch=(1,), width=64, head_width=16, node=node)
    check(call | {"mask": MASKS[name](call["mask"])}, name)


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_kv_lengths(target, setting):
    lengths = torch.tensor([0, 1, 31, 64, 65, 149, 150, 151, 2**31 - 1, -3], device=target)
    call = random_call(CORE, target, setting, keys=150, rows=5, mask=None)
    for each in (lengths.int().view(2, 5, 1, 1, 1), lengths[:5].view(5, 1, 1, 1), lengths[4]):
        check(call | {"kv_lengths": each})


@pytest.mark.parametrize("scale", [0.0, -0.3, 1, 8.0, 1e-30])
def test_each_scale(target, scale):
    for setting in ARITHMETICS:
        check(random_call(CORE, target, setting, keys=150, scale=scale))


def test_the_cores_missing_and_broadcast_dimensions(target):
    call = random_call(CORE, target, n=70, batch=(1,))
    for dims in (1, 2, 3):
        check(call | {name: each[(0,) * dims] for name, each in tensors_of(call).items()})
    call = random_call(CORE, target, n=70)
    for dim in (0, 2, 3, 4):
        check(call | {"bias": call["bias"].narrow(dim, 0, 1)})


@pytest.mark.parametrize("node", ["starting", "ending"])
@pytest.mark.parametrize("setting", [*ARITHMETICS, "autocast-bf16"])
def test_the_layers_options(target, node, setting):
    call = random_call(LAYER, target, setting, node=node)
    for transposes, adds in itertools.product((False, True), repeat=2):
        check(call | {"transpose_bias": transposes, "residual": adds, "eps": 0.5 * adds})


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
@pytest.mark.parametrize("gated", [False, True])
def test_each_activation(target, activation, gated):
    for setting in ARITHMETICS:
        call = random_call(TRANSITION, target, setting, 9, gated=gated, activation=activation)
        call["norm_weight"] = call["norm_weight"] * 3  # past the corners at 3 and 6
        check(call | {"residual": setting == "fp16", "eps": 0.5 * gated})


def test_a_transition_of_any_rank(target):
    call = random_call(TRANSITION, target, height=1024)
    for x in (call["x"][0, 0, 0], call["x"][0, 0], call["x"].view(2, 3, 7, 3, 7, -1)):
        check(call | {"x": x})


@pytest.mark.parametrize(
    ("op", "options"),
    [
        _named(LAYER, {"node": "starting"}),
        _named(LAYER, {"node": "ending", "transpose_bias": True}),
        _named(TRANSITION, {}),
        _named(TRANSITION, {"width": 100}),
    ],
)
@pytest.mark.parametrize("setting", [*ARITHMETICS, "autocast-bf16"])
def test_in_place(target, op, options, setting):
    """On a GPU the layer has several bands."""
    n, batch = (141, (2,)) if target == "cuda" else (21, (2,))
    for adds in (False, True):
        call = random_call(op, target, setting, n, batch, residual=adds, **options)
        x = guarded(*call["x"].shape, dtype=call["x"].dtype, device=target).copy_(call["x"])
        apart = run(call)
        check(call | {"x": x, "inplace": True})
        assert_guards_intact(x)
        difference = (x.double() - apart).norm() / apart.double().norm()
        assert difference < 4 * torch.finfo(torch.bfloat16).eps, difference
