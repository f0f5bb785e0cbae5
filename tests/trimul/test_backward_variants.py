"""Every trimul_grad variant, forced, in whole backward passes."""

import pytest
import torch

import cudakern as ck
from tests.fixtures.calls import SETTINGS
from tests.fixtures.guards import guarded
from tests.trimul.backward_oracle import (
    NO_BIASES,
    assert_same_bits,
    check_gradients,
    differentiable,
    expected_gradients,
    float_mask,
    gradients,
    run_apart,
    upstream_for,
)
from tests.trimul.backward_variants import SERVED, VARIANTS, every_variant, for_variants
from tests.trimul.oracle import DIRECTIONS, GATES, PARAMETERS, random_call, run

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")

every_setting = pytest.mark.parametrize("setting", SERVED)
each_dtype_of_x = pytest.mark.parametrize("setting", SERVED[:2])
composed = for_variants([each for each in VARIANTS if each.schedule == "composed"])

# N, the batch and the widths. N = 190 has over two pairs of tiles for each SM of an H100.
SHAPES = {
    "full": (64, (2,), "full"),
    "wide": (37, (3,), "wide"),
    "tall": (45, (), "tall"),
    "many": (190, (), "full"),
}


def call_for(tested, setting="bf16", shape="wide", **keywords):
    n, batch, widths = SHAPES.get(shape, shape)
    call = random_call(
        tested.device, tested.setting(setting), n, *tested.widths[widths], batch, **keywords
    )
    return call | {"mask": float_mask(call)}


def check_forced(tested, call, names=None, note="", arguments="", **keywords):
    with tested.forced(call.get("gate"), arguments):
        check_gradients(call, names, note=f"{note} {arguments}", **keywords)


def test_a_build_with_trimul_has_its_gradients():
    """Otherwise the tests below would pass on the CPU alone."""
    forward = ck.variants("trimul")
    assert {each.architecture for each in VARIANTS} == {each.architecture for each in forward}


@pytest.mark.parametrize("name", ["x", "mask", *PARAMETERS])
def test_a_tenth_too_much_of_any_gradient_is_noticed(name):
    def faulty(call):
        call[name].register_hook(lambda grad: grad * 1.1)
        return run(call)

    with pytest.raises(AssertionError, match=f"WRONG: .*{name}"):
        check_gradients(random_call("cpu", "autocast-bf16", c=40, h=37), function=faulty)


@every_variant
@every_setting
@pytest.mark.parametrize("shape", SHAPES)
def test_full_ragged_and_many_tiles(tested, setting, shape):
    turn = SERVED.index(setting) + [*SHAPES].index(shape)
    for gate, residual in [("output", False), ("output", True), ("hidden", turn % 2 == 0)]:
        options = {"direction": DIRECTIONS[(turn + residual) % 2], "residual": residual}
        check_forced(tested, call_for(tested, setting, shape, gate=gate, **options))


@every_variant
@each_dtype_of_x
@pytest.mark.parametrize(("n", "items"), [(1, 70), (3, 23), (16, 1)])
def test_items_of_a_few_pixels(tested, setting, n, items):
    """At N = 1 the last norm cancels the mask, whose gradient is then only rounding."""
    call = call_for(tested, setting, (n, (items,), "tall"), residual=n == 3)
    check_forced(tested, call, ["x", *PARAMETERS, *(["mask"] if n > 1 else [])])


@every_variant
@pytest.mark.parametrize("widths", [(8, 34), (48, 6), (16, 16)])
def test_widths_far_under_the_tiles(tested, widths):
    check_forced(tested, random_call(tested.device, tested.setting("bf16"), 33, *widths))


@every_variant
@each_dtype_of_x
def test_masks(tested, setting):
    call = call_for(tested, setting)
    mask = float_mask(call, torch.float32)
    masks = {
        "none": None,
        "bool": mask > 0,
        "int64": (mask > 0).long(),
        "fp32": mask,
        "transposed": mask.bfloat16().mT,
        "shared by the items": mask[0],
        "shared by the rows": mask[:, :1],
    }
    for note, each in masks.items():
        check_forced(tested, call | {"mask": each}, note=note)


@every_variant
@pytest.mark.parametrize("gate", GATES)
def test_absent_parameters(tested, gate):
    call = call_for(tested, gate=gate)
    check_forced(tested, call | NO_BIASES, note="no biases")
    check_forced(tested, call | {n: None for n in PARAMETERS if "norm" in n}, note="plain norms")
    projections = {name: None for name in NO_BIASES if "norm" not in name}
    check_forced(tested, call | projections, note="the norms' biases alone")


@every_variant
@pytest.mark.parametrize("shape", ["full", "wide"])
def test_the_weights_of_a_and_b_apart(tested, shape):
    check_forced(tested, call_for(tested, shape=shape), function=run_apart)
    check_forced(tested, call_for(tested, "mixed", shape, **NO_BIASES), function=run_apart)


@every_variant
def test_views_of_the_parameters(tested):
    call = call_for(tested)
    views = {name: torch.stack([call[name]] * 2, -1)[..., 1] for name in PARAMETERS}
    check_forced(tested, call | views, note="stepped")
    check_forced(tested, call | {n: call[n].t().contiguous().t() for n in PARAMETERS}, note="t()")


@every_variant
@each_dtype_of_x
def test_frozen_tensors(tested, setting):
    call = call_for(tested, setting, residual=True)
    for names in (["x"], ["x", "mask"], ["mask"], PARAMETERS, PARAMETERS[2:6], PARAMETERS[6:]):
        check_forced(tested, call, names, f"only {names}")
    check_forced(tested, call_for(tested, setting, "many"), ["x"], "only x")


def views_of(tensor):
    def amid_nan(**options):
        options |= {"dtype": tensor.dtype, "device": tensor.device}
        return guarded(*tensor.shape, **options).copy_(tensor)

    return {
        "with gaps": amid_nan(),
        "misaligned": amid_nan(offset=1, pitch_step=1),
        "transposed": tensor.transpose(1, 2),
        "channels first": tensor.movedim(-1, 1).contiguous().movedim(1, -1),
        "one item expanded": tensor[:1].expand_as(tensor),
    }


@every_variant
@each_dtype_of_x
def test_views_of_x(tested, setting):
    call = call_for(tested, setting, residual=True)
    for note, x in views_of(call["x"]).items():
        check_forced(tested, call | {"x": x}, note=note)


@every_variant
@each_dtype_of_x
@pytest.mark.parametrize("residual", [False, True])
def test_a_view_of_the_upstream_gradient_gives_the_bits_of_a_copy(tested, setting, residual):
    call = call_for(tested, setting, residual=residual)
    names, upstream = differentiable(call), upstream_for(call)
    views = views_of(upstream) | {
        "one pixel expanded": upstream[0, 0, 0].expand_as(upstream),
        "one value expanded": upstream[0, 0, 0, 0].expand_as(upstream),
    }
    with tested.forced():
        for note, view in views.items():
            found = [gradients(run, call, names, each) for each in (view, view.contiguous())]
            assert_same_bits(*found, note)


@every_variant
@each_dtype_of_x
def test_means_far_from_zero(tested, setting):
    call = call_for(tested, setting)
    x, spread = call["x"], 8 if setting == "bf16" else 1  # bf16's steps are 4 at 1000
    check_forced(tested, call | {"x": x * spread + 1000}, note="a mean of 1000")
    means = torch.tensor([0, 0.3, 0.45, 0.55, -1, 4, -30], dtype=x.dtype, device=x.device)
    chosen = torch.randint_like(x[..., :1], len(means), dtype=torch.int64)
    check_forced(tested, call | {"x": x + means[chosen]}, note="neighbours of every mean")


@every_variant
@pytest.mark.parametrize("gate", GATES)
def test_without_eps_the_padding_makes_no_nan(tested, gate):
    """A pixel of padding has no variance."""
    check_forced(tested, call_for(tested, gate=gate, eps=0.0))


@every_variant
def test_a_large_eps(tested):
    check_forced(tested, call_for(tested, eps=2.0))


@every_variant
@pytest.mark.parametrize("source", ["x", "upstream"])
def test_nan_shows_in_its_own_item_and_in_no_other(tested, source):
    call = call_for(tested)
    names, upstream = differentiable(call), upstream_for(call)
    with tested.forced():
        clean = gradients(run, call, names, upstream)
        item = (call["x"] if source == "x" else upstream)[1]
        item[0, 0, 0] = item[-1, -1, -1] = torch.nan  # next to the other items
        ours = gradients(run, call, names, upstream)
    for name in ("x", "mask"):
        assert torch.equal(ours[name][::2], clean[name][::2]), name
    # Not PyTorch's in bf16, which on some CPUs have NaN in the other items too.
    for name, truth in expected_gradients(call, names, upstream)[1].items():
        assert not (ours[name].isfinite() & truth.isnan()).any(), name


@every_variant
def test_an_infinite_weight_spoils_no_other_channels_bias(tested):
    call = call_for(tested, gate="output")
    call["p_out_weight"][-1, 0] = torch.inf
    with tested.forced():
        ours = gradients(run, call, differentiable(call), upstream_for(call))["g_out_bias"]
    assert ours[:-1].isfinite().all() and not ours[-1].isfinite()


@every_variant
@each_dtype_of_x
def test_repeats_give_the_same_bits(tested, setting):
    call = call_for(tested, setting, "many")
    question = call, differentiable(call), upstream_for(call)
    with tested.forced():
        first = gradients(run, *question)
        if tested.variant:
            torch.cuda._sleep(20_000_000)  # the launches queue up, and so overlap
        for later in [gradients(run, *question) for _ in range(8 if tested.variant else 1)]:
            assert_same_bits(later, first)


@for_variants([each for each in VARIANTS if each.schedule != "held"])
@pytest.mark.parametrize("bands", [1, 2, 3, 5, 1024])
def test_each_number_of_bands(tested, bands):
    for setting, shape in zip(SERVED, ["wide", (101, (), "full"), "tall"], strict=True):
        call = call_for(tested, setting, shape, residual=True, gate=GATES[bands % 2])
        check_forced(tested, call, arguments=f"bands={bands}")


@composed
@pytest.mark.parametrize("widths", [(300, 72), (40, 530)], ids=str)
def test_widths_with_more_groups_than_a_team_has_warps(tested, widths):
    for setting in ("bf16", "ieee"):
        check_forced(tested, random_call(tested.device, setting, 17, *widths, residual=True))


@composed
@pytest.mark.parametrize("setting", [each for each in SETTINGS if each not in SERVED])
@pytest.mark.parametrize("gate", GATES)
def test_the_other_precisions(tested, setting, gate):
    for shape in ("wide", "tall", "full"):
        call = call_for(tested, setting, shape, gate=gate, residual=shape != "tall")
        check_forced(tested, call, arguments="bands=2")
