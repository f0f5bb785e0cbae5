"""The dropout mask of the two triangle layers, which the kernels apply before the residual add."""

import pytest
import torch

import cudakern as ck
from tests.fixtures.calls import SETTINGS
from tests.fixtures.variants import runs_here
from tests.pairwise.calls import random_call, with_dropout
from tests.pairwise.gradients import check_all
from tests.pairwise.oracle import LAYER, check
from tests.pairwise.variants import modes_of, sizes_for
from tests.trimul import backward_oracle
from tests.trimul import oracle as trimul
from tests.trimul.backward_variants import SERVED, every_variant

pytestmark = pytest.mark.usefixtures("untuned")
each_layer = pytest.mark.parametrize(
    "kind", [ck.nn.TriangleMultiplication, ck.nn.TriangleAttention]
)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("node", ["starting", "ending"])
def test_attention(device, setting, node):
    calls = with_dropout(random_call(LAYER, device, setting, 13, node=node))
    for note, call in calls.items():
        check(call, note)
    check_all(calls.items())


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ck.variants("transition"), ids=lambda each: each.name)
def test_each_variant_of_attentions_last_stage(variant, poisoned):
    if not runs_here(variant):
        pytest.skip("needs a Hopper GPU")
    for setting in (each for op, each in modes_of(variant) if op == LAYER):
        call = random_call(LAYER, "cuda", setting, 37, **sizes_for(variant, LAYER, True))
        with ck.force(variant.name):
            check(with_dropout(call)["by rows"])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("gate", "batch"), [("output", (2, 1, 2)), ("hidden", ())])
def test_trimul(device, setting, gate, batch):
    call = trimul.random_call(device, setting, 19, batch=batch, gate=gate)
    for note, each in with_dropout(call).items():
        trimul.check(each, note, trimul.through_layer)
        backward_oracle.check_gradients(each, note=note, function=_run_layer)


@every_variant
@pytest.mark.parametrize("setting", SERVED)
def test_each_variant_of_trimuls_gradient(tested, setting, poisoned):
    call = trimul.random_call(tested.device, tested.setting(setting), 37, *tested.widths["wide"])
    with tested.forced():
        backward_oracle.check_gradients(with_dropout(call)["by rows"], function=_run_layer)


def _run_layer(call):
    return trimul.run(call, trimul.through_layer)


@each_layer
def test_second_derivatives_and_forward_mode(kind):
    layer, x = kind(4, dtype=torch.float64), torch.randn(3, 3, 4, dtype=torch.float64)
    kept = torch.rand(3, 4, dtype=torch.float64)

    def function(x):
        return layer(x, residual=True, dropout_mask=kept)

    assert torch.autograd.gradcheck(function, x.requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
    torch.testing.assert_close(torch.vmap(function)(x[None])[0], x + kept * layer(x))


@each_layer
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"residual": False}, ValueError, "needs residual=True"),
        ({"inplace": True}, ValueError, "and inplace=False"),
        ({"dropout_mask": torch.ones(2, 8)}, ValueError, r"dropout_mask has shape \(2, 8\)"),
        ({"dropout_mask": torch.ones(8).bool()}, TypeError, "dropout_mask"),
        ({"dropout_mask": torch.ones(8, requires_grad=True)}, ValueError, "must be a constant"),
    ],
)
def test_an_unfit_mask_is_refused(kind, keywords, error, message):
    with pytest.raises(error, match=message):
        kind(8)(torch.ones(3, 3, 8), **{"residual": True, "dropout_mask": torch.ones(8)} | keywords)
