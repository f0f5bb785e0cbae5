"""trimul on values that strain its norms, its gates and the range of fp16."""

import pytest
import torch

from tests.trimul_oracle import (
    ARITHMETICS,
    DIRECTIONS,
    GATES,
    assert_accurate,
    check,
    check_heavy_tailed,
    describe,
    eager,
    exact,
    random_call,
    run,
    scaled,
)

pytestmark = [
    pytest.mark.usefixtures("poisoned", "untuned"),
    # Each of these widths has a pipeline of its own.
    pytest.mark.parametrize(("c", "h"), [(128, 128), (384, 128), (100, 72)]),
]


@pytest.fixture
def call_of(device, c, h):
    def make(setting, n=13, **keywords):
        return random_call(device, setting, n, c, h, **keywords)

    return make


@pytest.mark.parametrize("setting", [*ARITHMETICS, "autocast-bf16"])
def test_a_mean_of_1000(call_of, setting):
    call = call_of(setting)
    spread = 8 if setting == "bf16" else 1  # bf16's steps are 4 there
    check(call | {"x": call["x"] * spread + 1000})


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_neighbouring_pixels_of_every_mean(call_of, setting):
    """bf16 takes a short cut for a pixel whose mean is under half its spread."""
    call = call_of(setting)
    means = torch.tensor([0, 0.3, 0.45, 0.55, -1, 4, -30], device=call["x"].device)
    chosen = torch.randint_like(call["x"][..., :1], len(means), dtype=torch.int64)
    check(call | {"x": call["x"] + means[chosen].to(call["x"])})


@pytest.mark.parametrize("setting", ARITHMETICS)
@pytest.mark.parametrize("channel", [0, 37])
def test_one_channel_far_larger_than_the_rest(call_of, setting, channel):
    """Deviations are measured from the first channels, and bf16 sums some squares in bf16."""
    call = call_of(setting)
    for size in (22, 1000):
        call["x"][..., channel] = size
        check_heavy_tailed(call, f"channel {channel} is {size}")


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_a_contraction_with_a_mean_far_from_zero(call_of, setting):
    """Here it shows that "tf32" keeps t in fp16, so it is held to PyTorch's result in fp16."""
    call = call_of(setting, mask=None)
    call |= {"p_in_bias": call["p_in_bias"] + 10, "g_in_bias": call["g_in_bias"] + 4}
    if setting == "tf32":
        assert_accurate(run(call), eager(call | {"autocast": torch.float16}).float(), exact(call))
    else:
        check(call)


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_pixels_of_zeros_and_cauchy_inputs(call_of, setting):
    call = call_of(setting)
    call["x"].cauchy_(0, 2).clamp_(-6e4, 6e4)[:, 9:] = 0
    check(call)


@pytest.mark.parametrize("setting", ["fp16", "autocast-fp16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("factor", [200, 3000])
def test_fp16_sums_that_would_overflow(call_of, setting, direction, factor):
    call = scaled(call_of(setting, n=40, batch=(), direction=direction), p_in=factor)
    assert not eager(call).isfinite().all()
    assert_accurate(run(call), eager(call, wide_sums=True), exact(call), describe(call))


@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
@pytest.mark.parametrize(
    "factors",
    [
        {"p_in": 1e6},
        {"p_in": 1e-6},
        {"p_out": 1e8},
        {"p_out": 1e-8},
        {"norm_out": 1e7},
        {"norm_out": 1e-7, "p_out": 1e7},
        {"norm_in": 1e6, "p_in": 1e-6, "g_in": 1e-6, "g_out": 1e-6},
    ],
    ids=lambda factors: "-".join(f"{name}*{factor:g}" for name, factor in factors.items()),
)
def test_weights_beyond_the_range_of_fp16(call_of, setting, factors):
    """eps is small enough that a tiny contraction still decides the result."""
    for gate in GATES:
        check(scaled(call_of(setting, gate=gate, eps=1e-30, p_out_bias=None), **factors))


@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
def test_a_tiny_norm_before_huge_projections(call_of, setting):
    call = scaled(call_of(setting), norm_in=1e-7)
    check(call | {f"{n}_weight": call[f"{n}_weight"] * 1e7 for n in ("p_in", "g_in", "g_out")})


@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
def test_a_huge_beside_b_tiny(call_of, setting, h):
    call = call_of(setting)
    for name in ("p_in_weight", "p_in_bias"):
        call[name][:h] *= 1e6
        call[name][h:] *= 1e-6
    check(call)


@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
def test_x_beyond_the_range_of_fp16(call_of, setting):
    call = call_of(setting, eps=1e-30)
    for factor in (1e12, 1e-9):
        check(call | {"x": call["x"] * factor}, f"x * {factor}")


@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
@pytest.mark.parametrize("factor", [1000, 0.001])
def test_a_float_mask_far_from_one(call_of, setting, factor):
    call = call_of(setting, eps=1e-30)
    check(call | {"mask": call["mask"] * factor})


@pytest.mark.parametrize("setting", ARITHMETICS)
@pytest.mark.parametrize(("name", "shift"), [("g_in_bias", -6), ("g_out_bias", -8)])
def test_nearly_closed_gates(call_of, setting, name, shift):
    """With no later bias, the result is in proportion to what the gates let through."""
    for gate in GATES:
        call = call_of(setting, gate=gate, norm_out_bias=None, p_out_bias=None)
        check_heavy_tailed(call | {name: call[name] + shift}, f"{name} {shift}")


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_saturated_gates(call_of, setting):
    call = call_of(setting)
    for size in (200, torch.inf):
        for name in ("g_in_bias", "g_out_bias"):
            call[name][::3], call[name][1::3] = size, -size
        check(call, f"biases of {size}")


@pytest.mark.parametrize("setting", ["bf16", "tf32"])
def test_gates_that_are_steps(call_of, setting):
    """Rounding flips a few, here and in PyTorch, so only the L2 norm can tell."""
    call = scaled(call_of(setting, n=30), g_in=1e7)
    truth = exact(call)
    assert (run(call) - truth).norm() <= 2 * (eager(call) - truth).norm()


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_a_fresh_layer_gives_zeros(call_of, setting):
    call = call_of(setting)
    assert not run(scaled(call, p_out=0)).any()
    check(scaled(call, p_in=0, g_in=0, g_out=0))


@pytest.mark.parametrize("setting", ARITHMETICS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_what_is_not_finite_stays_so_and_spreads_no_further(call_of, setting, direction):
    """It reaches one row and one column of its batch item, even from under the mask."""
    call = call_of(setting, batch=(5,), direction=direction)
    call["x"][1, 12, 0, 5], call["mask"][1, 12, 0] = torch.nan, 0
    call["x"][2, 0, 12, -1], call["mask"][2, 0, 12] = torch.inf, 1
    call["mask"][3, 4, 7] = torch.nan
    ours, pytorchs, truth = run(call), eager(call), exact(call)
    finite = truth.isfinite()
    assert finite[[0, 4]].all() and (~finite[1:4, ..., 0]).sum() == 3 * (2 * 13 - 1)
    assert torch.equal(ours.isfinite(), finite)
    finite &= pytorchs.isfinite()
    assert_accurate(ours[finite], pytorchs[finite], truth[finite], describe(call))


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_a_nan_in_a_weight_is_not_hidden(call_of, setting):
    for name in ("norm_in_weight", "p_in_weight", "g_in_bias", "p_out_weight", "g_out_weight"):
        call = call_of(setting, n=5)
        call[name].view(-1)[3] = torch.nan
        spoilt = ~exact(call).isfinite()
        assert spoilt.any() and not run(call)[spoilt].isfinite().any(), name
