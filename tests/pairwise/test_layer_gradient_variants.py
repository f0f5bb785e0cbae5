"""Every pairwise_grad variant, forced, in the backward passes of the three ops that it serves."""

import pytest
import torch

from tests.fixtures.calls import having, scaled
from tests.pairwise.calls import random_call, with_dropout, without_extras
from tests.pairwise.gradients import check_all, floats_of, gradients, random_upstream
from tests.pairwise.oracle import LAYER, PAIR_BIAS, TRANSITION, run
from tests.pairwise.values import VALUES
from tests.pairwise.variants import (
    LAYER_GRADIENT_VARIANTS,
    forced_gradient,
    gradient_settings,
    is_tiled,
    ops_of_gradient,
    sizes_for,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("untuned", "poisoned")]


def each_variant(*ops):
    """With each of these ops that it takes."""
    pairs = [(v, op) for v in LAYER_GRADIENT_VARIANTS for op in ops_of_gradient(v) if op in ops]
    return pytest.mark.parametrize(("variant", "op"), pairs, ids=lambda x: getattr(x, "name", x))


each_op = each_variant(LAYER, TRANSITION, PAIR_BIAS)


def call_for(variant, op, setting, n=37, is_ragged=False, **keywords):
    return random_call(op, "cuda", setting, n, **sizes_for(variant, op, is_ragged) | keywords)


def check_forced(variant, calls, arguments=""):
    with forced_gradient(variant, arguments):
        check_all(calls)


@each_op
def test_full_ragged_and_many_tiles(variant, op):
    residual = {} if op == PAIR_BIAS else {"residual": True}
    for setting in gradient_settings(variant):
        calls = {
            "full": without_extras(call_for(variant, op, setting, 32)),
            "ragged": call_for(variant, op, setting, 37, True),
            "many": call_for(variant, op, setting, 181, batch=(), **residual),
        }
        check_forced(variant, calls.items())


@each_variant(TRANSITION)
def test_the_transitions_forms(variant, op):
    forms = {
        "relu": {"gated": False, "activation": "relu", "masked": True, "residual": True},
        "relu6": {"gated": False, "activation": "relu6", "hidden": 61},
        "an odd H": {"hidden": 201, "masked": True},
        "a lower last layer": {"height": 24},
    }
    for setting in gradient_settings(variant):
        calls = {name: call_for(variant, op, setting, **x) for name, x in forms.items()}
        check_forced(variant, (calls | {"relu6": scaled(calls["relu6"], up=4)}).items())


@pytest.mark.parametrize("node", ["starting", "ending"])
@each_variant(LAYER)
def test_dropout(variant, op, node):
    for setting in gradient_settings(variant):
        call = call_for(variant, op, setting, node=node, transpose_bias=node == "ending")
        check_forced(variant, with_dropout(call).items())


@each_op
def test_values_like_a_trained_models(variant, op):
    """Those with the range of fp32."""
    setting = (
        "tf32" if "_f16_" in variant.name else "autocast-bf16" if is_tiled(variant) else "ieee"
    )
    call = call_for(variant, op, setting, 64, batch=())
    check_forced(variant, ((name, change(call)) for name, change in VALUES[op].items()))


@each_variant(LAYER, TRANSITION)
def test_in_fp32_the_last_bias_sums_its_terms_unrounded(variant, op):
    name = "out_bias" if op == LAYER else "down_bias"
    if not (settings := {"tf32", "ieee"} & {*gradient_settings(variant)}):
        pytest.skip("it takes bf16 alone")
    for setting in settings:
        call = call_for(variant, op, setting, 40)
        upstream = torch.randn_like(call["x"])
        with forced_gradient(variant):
            found = gradients(run, call, [name], upstream)[name]
        expected = upstream.double().sum((0, 1, 2))
        assert (found - expected).norm() < 2**-19 * expected.norm()


@each_variant(LAYER, TRANSITION)
def test_the_zeros_of_a_fresh_model_get_their_gradients(variant, op):
    last = "out_weight" if op == LAYER else "down_weight"
    for setting in gradient_settings(variant):
        call = call_for(variant, op, setting)
        for name in ("gate_weight", "norm_weight", last):
            with forced_gradient(variant):
                check_all([(name, having(call, **{name: call[name] * 0}))], [name])


@each_variant(TRANSITION)
@pytest.mark.parametrize("bands", [2, 7])
def test_each_number_of_bands(variant, op, bands):
    call = call_for(variant, op, gradient_settings(variant)[0], 61)
    check_forced(variant, [("bands", call)], f"bands={bands}")


@each_op
def test_repeats_and_frozen_weights_give_the_same_bits(variant, op):
    call = call_for(variant, op, gradient_settings(variant)[0], 150, batch=())
    names, upstream = [*floats_of(call)], random_upstream(call)
    with forced_gradient(variant):
        expected = gradients(run, call, names, upstream)
        torch.cuda._sleep(20_000_000)  # the launches queue up, and so overlap
        for found in [gradients(run, call, some, upstream) for some in (names, names, ["x"])]:
            assert all(torch.equal(each, expected[name]) for name, each in found.items())
