"""Which variants take the four ops' backward passes, planned without a GPU."""

import pytest

from cudakern.bench import cublas
from cudakern.dispatch.operator import OPERATORS
from cudakern.dispatch.problem import query_for
from cudakern.selection import devices, selector
from cudakern.selection.settings import Settings
from tests.fixtures.recorder import Recorder
from tests.fixtures.variants import needs_all
from tests.pairwise.calls import every_op, random_call
from tests.pairwise.gradients import floats_of, gradients, random_upstream
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION, run

pytestmark = needs_all


@pytest.fixture(autouse=True)
def _built_for_all(built_as):
    built_as(architectures=[(80, True), (90, False)])


def selection_for(op, card, setting, n=301, **keywords):
    call = random_call(op, "meta", setting, n, **keywords)
    with Recorder() as recorder:
        gradients(run, call, [*floats_of(call)], random_upstream(call))
    name = f"{op}_grad"
    (arguments,) = (args for each, args in recorder.calls if each.name() == f"cudakern::{name}")
    query = query_for(OPERATORS[name], arguments, devices.described(card))
    return selector.select(query, Settings("off"))


def planned(*call, **keywords):
    """The names of the variant and of its parts' families."""
    selection = selection_for(*call, **keywords)
    return selection.choice.variant, {key.op for key in selection.part_keys()}


@pytest.mark.parametrize(
    ("card", "kind"), [("H100", "_sm90_"), ("A100", "_sm80_"), ("4090", "_sm80_")]
)
@pytest.mark.parametrize("width", [16, 24, 32, 48, 64])
def test_the_core_runs_on_the_cards_own_tensor_cores(card, kind, width):
    for setting in ("bf16", "fp16"):
        assert kind in planned(CORE, card, setting, width=width)[0]
    with cublas.tf32(True):
        assert "_tf32_" in planned(CORE, card, "tf32", width=width)[0]
    assert "_tf32x3_" in planned(CORE, card, "ieee", width=width)[0]


def test_other_heads_are_left_to_the_catch_all():
    for setting, width in (("bf16", 7), ("bf16", 96), ("fp64", 32)):
        assert planned(CORE, "H100", setting, width=width)[0] == "attention_grad_plain"


@every_op
@pytest.mark.parametrize("setting", ["bf16", "fp16", "mixed", "tf32", "ieee", "fp64"])
def test_each_op_is_one_call_whose_layer_does_not_attend_again(op, setting):
    _, parts = planned(op, "H100", setting, 37)
    own = {"attention_grad"} if op == LAYER else set()
    has_none = op == CORE or (op == PAIR_BIAS and setting != "fp64")
    assert parts - {"projection"} == (set() if has_none else {"matmul", *own})


@pytest.mark.parametrize("op", [LAYER, TRANSITION])
@pytest.mark.parametrize("setting", ["bf16", "fp16", "tf32", "bfloat16"])
def test_the_models_layers_are_fused(op, setting):
    for card, width, kind in (("H100", 128, "wgmma"), ("H100", 256, "wgmma"), ("4090", 128, "mma")):
        name = planned(op, card, setting, width=width)[0]
        assert name.startswith(f"pairwise_grad_{kind}_") and f"_64x{width}_" in name


@pytest.mark.parametrize(
    "keywords",
    [{"setting": "ieee"}, {"width": 264}, {"width": 100}, {"activation": "gelu"}],
    ids=str,
)
def test_other_layers_are_composed(keywords):
    name, _ = planned(TRANSITION, "H100", **{"setting": "bf16"} | keywords)
    assert name == "pairwise_grad_composed"


@pytest.mark.parametrize(("width", "expected"), [(64, {False}), (128, {True})])
def test_exact_products_over_a_short_k_stay_on_the_cuda_cores(width, expected):
    """The tensor cores truncate, and over a chain of products that error would pass PyTorch's."""
    parts = selection_for(LAYER, "H100", "ieee", width=width, heads=width // 32).parts
    over_width = [part for query, part in parts if query.traits.get("k") == width]
    assert {"tf32x3" in part.choice.variant for part in over_width} == expected
