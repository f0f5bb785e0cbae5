"""Which variants take the stages of trimul's backward pass, planned without a GPU."""

import pytest

import cudakern as ck
from cudakern import native
from cudakern.dispatch.problem import query_for
from cudakern.selection import devices, selector
from cudakern.selection.choice import Choice
from cudakern.selection.settings import Settings
from tests.fixtures.variants import needs_all, needs_wgmma
from tests.trimul.stage_oracle import STAGES, Stage

pytestmark = pytest.mark.skipif(not ck.variants("trimul_grad"), reason="needs trimul's kernels")
both_stages = pytest.mark.parametrize("stage", ["emit_grad", "project_grad"])

HELD, COMPOSED = "trimul_grad_wgmma_sm90_bf16_64x128_held", "trimul_grad_composed"
SLICED = "trimul_grad_wgmma_sm90_bf16_64x256_sliced"


def stage_of(stage, setting="bf16", c=128, h=128, n=384, **keywords):
    return Stage.random(stage, "meta", setting, (1, n, n), c, h, **keywords)


def query_of(*arguments, card="H100", **keywords):
    stage = stage_of(*arguments, **keywords)
    return query_for(stage.operator, stage.arguments, devices.described(card))


def selection_of(*arguments, **keywords):
    return selector.select(query_of(*arguments, **keywords), Settings("off"))


@needs_wgmma
@both_stages
@pytest.mark.parametrize("setting", ["bf16", "mixed", "autocast-bf16"])
def test_bf16_is_fused_on_hopper(stage, setting):
    assert selection_of(stage, setting).choice.variant == HELD


@needs_wgmma
@pytest.mark.parametrize(
    ("stage", "keywords", "reason"),
    [
        ("project_grad", {"setting": "ieee"}, "computes to bf16"),
        ("project_grad", {"c": 264}, "up to 128"),
        ("emit_grad", {"h": 264}, "up to 128"),
        ("emit_grad", {"c": 100}, "aligned"),
        ("emit_grad", {"gate": "hidden"}, "hidden gate"),
    ],
)
def test_what_the_fused_variant_refuses_is_composed(stage, keywords, reason):
    assert reason in query_of(stage, **keywords).refusals[HELD]
    assert selection_of(stage, **keywords).choice.variant == COMPOSED


@pytest.mark.skipif(SLICED not in [each.name for each in ck.variants()], reason="needs it built")
@pytest.mark.parametrize(
    ("stage", "keywords", "reason"),
    [
        ("project_grad", {"c": 256, "h": 256}, "up to 128"),
        ("emit_grad", {"h": 136, "setting": "autocast-bf16"}, "up to 128"),
        ("project_grad", {"c": 100}, "aligned"),
        ("emit_grad", {"h": 127}, "even H"),
    ],
)
def test_other_widths_up_to_256_are_sliced(stage, keywords, reason):
    assert reason in query_of(stage, **keywords).refusals[HELD]
    assert selection_of(stage, **keywords).choice.variant == SLICED


@needs_all
@both_stages
@pytest.mark.parametrize("setting", ["fp16", "tf32"])
@pytest.mark.parametrize("width", [128, 256])
def test_fp16_and_tf32_are_fused_on_hopper(stage, setting, width):
    name = selection_of(stage, setting, width, width).choice.variant
    assert name.startswith(f"trimul_grad_wgmma_sm90_f16_64x{width}_")


@pytest.mark.skipif(not ck.variants() or native.build().starter, reason="needs every variant")
@pytest.mark.parametrize("card", ["A6000", "A100", "4090"])
@pytest.mark.parametrize("setting", ["bf16", "fp16", "tf32", "autocast-bf16"])
@pytest.mark.parametrize("stage", STAGES)
def test_on_ampere_and_ada_every_product_is_on_the_tensor_cores(built_as, card, setting, stage):
    built_as(architectures=[(80, True)])
    selection = selection_of(stage, setting, card=card)
    names = [chosen.choice.variant for _, chosen in selection.parts] or [selection.choice.variant]
    assert all("_mma_sm80_" in name for name in names), names


@both_stages
def test_more_bands_need_less_workspace(stage):
    query = query_of(stage, n=1024, c=256, h=256)
    sizes = [
        selector.planned(
            query, Settings("off"), False, Choice.of(COMPOSED, {"bands": bands}), ""
        ).plan.workspace_bytes
        for bands in (1, 4, 16)
    ]
    assert sizes[0] > 2 * sizes[1] > 4 * sizes[2]


@needs_all
@both_stages
@pytest.mark.parametrize(("card", "setting"), [("A6000", "bf16"), ("H100", "fp16")])
def test_the_streamed_variants_workspace_is_under_twice_x(built_as, stage, card, setting):
    built_as(architectures=[(80, True), (90, False)])
    selection = selection_of(stage, setting, n=768, card=card)
    assert "_64x128_w" in selection.choice.variant
    assert selection.plan.workspace_bytes < 2 * 768 * 768 * 128 * 2


@needs_wgmma
@both_stages
def test_frozen_parameters_need_no_room_for_sums(stage):
    trained, frozen = (selection_of(stage, trains=each).plan for each in (True, False))
    assert frozen.workspace_bytes < trained.workspace_bytes / 10
