"""Each of TriMul's stages alone, on rectangular inputs. A failure names the wrong results."""

import pytest
import torch

import cudakern as ck
from cudakern.dispatch.problem import query_for
from cudakern.selection import devices
from tests.fixtures.selections import recording_selections
from tests.pairwise.calls import with_dropout
from tests.trimul.backward_variants import SERVED, every_variant
from tests.trimul.oracle import GATES
from tests.trimul.stage_oracle import STAGES, Stage

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")

each_dtype_of_x = pytest.mark.parametrize("setting", SERVED[:2])

# (B, R, N) and the widths. The last has over two pairs of tiles for each SM of an H100.
SHAPES = {
    "full": ((1, 16, 128), "full"),
    "wide": ((2, 19, 45), "wide"),
    "tall": ((3, 70, 9), "tall"),
    "row": ((1, 1, 1100), "full"),
    "many": ((1, 150, 251), "full"),
}


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("gate", GATES)
def test_in_float64_a_stage_is_its_formula(device, name, gate):
    options = {"gate": gate, "residual": gate == "output"}
    stage = Stage.random(name, device, "fp64", (2, 19, 29), 12, 7, **options)
    stage.assert_right(stage.run())


@every_variant
@each_dtype_of_x
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", STAGES[2:])
def test_the_gradients_stages(tested, setting, shape, name):
    sizes, widths = SHAPES[shape]
    for trains in (True, False):
        wants_mask = residual = trains == (shape in ("full", "tall", "many"))
        arguments = tested.setting(setting), sizes, *tested.widths[widths], trains, wants_mask
        stage = Stage.random(name, tested.device, *arguments, residual=residual)
        with tested.forced():
            found = stage.run()
        stage.assert_right(found, note=f"trains={trains}")


@pytest.mark.parametrize("setting", [*SERVED[:2], "fp16", "tf32", "ieee"])
@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (256, 256), (104, 70), (40, 61)], ids=str)
@pytest.mark.parametrize("name", STAGES[:2])
def test_the_forward_stages_on_each_variant_that_offers(device, setting, widths, name):
    for sizes, gate in [((2, 19, 45), "output"), ((1, 80, 16), "hidden")]:
        options = {"gate": gate, "residual": gate == "output"}
        stage = Stage.random(name, device, setting, sizes, *widths, **options)
        stage = (
            stage._replace(call=with_dropout(stage.call)["by rows"]) if gate == "output" else stage
        )
        expected = stage.expected()
        stage.assert_right(stage.run(), expected)
        if device == "cpu":
            continue
        gpu = devices.present(torch.cuda.current_device())
        ranking = query_for(stage.operator, stage.arguments, gpu).ranking
        for _, choice in ranking:
            with recording_selections() as chosen, ck.force(str(choice)):
                found = stage.run()
            assert chosen == {(choice.variant, "forced")}
            stage.assert_right(found, expected, str(choice))
