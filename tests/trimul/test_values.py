"""trimul on values that strain its norms, its gates and the range of fp16."""

import pytest
import torch

import cudakern as ck
from tests.fixtures.calls import (
    ARITHMETICS,
    assert_accurate,
    scaled,
    tensors_of,
    with_offset_channels,
)
from tests.fixtures.guards import guarded_copy
from tests.trimul.backward_oracle import NO_BIASES, check_gradients, upstream_for
from tests.trimul.oracle import DIRECTIONS, GATES, check, describe, eager, exact, random_call, run
from tests.trimul.values import (
    NO_LAST_BIASES,
    with_cancelling_bias,
    with_closed_gates,
    with_closed_pixels,
    with_offset_contraction,
)

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")

_BEFORE_OVERFLOW = 2**-7  # of PyTorch's gradients in fp16, behind large values

each_arithmetic = pytest.mark.parametrize("setting", [*ARITHMETICS, "autocast-bf16"])
each_range = pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee", "autocast-fp16"])
"""For what would underflow in fp16 weights."""


@pytest.fixture(
    params=["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cuda", "portable"))]
)
def device(request):
    """On a GPU, with the variants that it would choose, and with the portable ones."""
    if request.param != "portable":
        yield request.param
        return
    variants = [each for op in ("trimul", "trimul_grad", "matmul") for each in ck.variants(op)]
    with ck.force(*(each.name for each in variants if each.architecture == "portable")):
        yield "cuda"


@pytest.fixture(params=[(128, 128), (384, 128), (100, 72)], ids=str)
def call_of(device, request):
    """Each of these widths has a pipeline of its own."""

    def make(setting, n=13, **keywords):
        return random_call(device, setting, n, *request.param, **keywords)

    return make


@pytest.fixture
def check_layers(device, setting):
    """Checks `change(call)`, in place too, and its gradients, on each pipeline of either pass.

    The values are drawn on the CPU, so that every device gets the same.
    """

    def check_each(change, n=24, loss_scale=1, dominant=None):
        for c, h, direction, gate in [
            (128, 128, "outgoing", "output"),
            (192, 64, "incoming", "output"),
            (100, 72, "incoming", "hidden"),
        ]:
            call = change(random_call("cpu", setting, n, c, h, (), direction=direction, gate=gate))
            upstream = upstream_for(call) if dominant is None else upstream_along(call, dominant)
            upstream = guarded_copy(upstream.to(device) * loss_scale)
            call |= {name: guarded_copy(each.to(device)) for name, each in tensors_of(call).items()}
            check(call)
            check_gradients(call, upstream=upstream)
            check(call | {"inplace": True})

    return check_each


def upstream_along(call, channel):
    """For a channel of norm_in whose gradients dwarf the others', and so make all of their error.

    With a random upstream gradient they might be small by chance. This one makes them large.
    """
    bias = call["norm_in_bias"].double()
    bias[channel] += 1e-6
    change, noise = exact(call | {"norm_in_bias": bias}) - exact(call), upstream_for(call)
    return noise + (change / change.std()).to(noise.dtype)


def behind_closed_gates(call, layer, shifts, is_compensated=False):
    """A closed gate is exp() of its argument. With the usual spread, one would dwarf the rest."""
    call = scaled(call | NO_LAST_BIASES, **{layer: 0.25})
    return with_closed_gates(call, layer, shifts, is_compensated)


@pytest.mark.parametrize("setting", [*ARITHMETICS, "autocast-bf16"])
def test_a_mean_of_1000(call_of, setting):
    call = call_of(setting)
    spread = 8 if setting == "bf16" else 1  # bf16's steps are 4 there
    check(call | {"x": call["x"] * spread + 1000})


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_neighbouring_pixels_of_every_mean(call_of, setting):
    call = call_of(setting)
    means = torch.tensor([0, 0.3, 0.45, 0.55, -1, 4, -30], device=call["x"].device)
    chosen = torch.randint_like(call["x"][..., :1], len(means), dtype=torch.int64)
    check(call | {"x": call["x"] + means[chosen].to(call["x"])})


@pytest.mark.parametrize("setting", ARITHMETICS)
@pytest.mark.parametrize("channel", [0, 37])
def test_one_channel_far_larger_than_the_rest(call_of, setting, channel):
    """A kernel may measure a pixel's deviations from its first channels."""
    call = call_of(setting)
    for size in (22, 1000):
        call["x"][..., channel] = size
        check(call, f"channel {channel} is {size}")


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_a_contraction_with_a_mean_far_from_zero(call_of, setting):
    call = call_of(setting, mask=None)
    check(call | {"p_in_bias": call["p_in_bias"] + 10, "g_in_bias": call["g_in_bias"] + 4})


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
def test_a_huge_beside_b_tiny(call_of, setting):
    call = call_of(setting)
    h = call["p_out_weight"].shape[1]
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
        check(call | {name: call[name] + shift}, f"{name} {shift}")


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
        non_finite = ~exact(call).isfinite()
        assert non_finite.any() and not run(call)[non_finite].isfinite().any(), name


@each_arithmetic
@pytest.mark.parametrize("ratio", [10, 30])
def test_norm_ins_bias_cancels_the_channels_offsets(check_layers, ratio):
    check_layers(lambda x: with_cancelling_bias(with_offset_channels(x, ratio), "norm_in", ratio))


@each_arithmetic
def test_norm_outs_bias_cancels_the_channels_offsets(check_layers):
    check_layers(lambda x: with_cancelling_bias(with_offset_contraction(x, 10), "norm_out", 30), 40)


@each_arithmetic
@pytest.mark.parametrize("ratio", [30, 1000])
def test_a_bias_cancels_one_massive_channel(check_layers, ratio):
    """With the larger gain, the norm's gradient cancels in that channel too."""

    def change(call):
        call["x"][..., 37] += 100
        return with_cancelling_bias(call, "norm_in", ratio)

    check_layers(change, loss_scale=_BEFORE_OVERFLOW, dominant=37)


@each_arithmetic
def test_gains_of_zero(check_layers):
    """Their gradients are not zero, and cannot be found from the norm's result."""

    def change(call):
        call["norm_in_weight"][::5] = call["norm_out_weight"][1::5] = 0
        return call

    check_layers(change)


@each_arithmetic
def test_biases_far_larger_than_their_gains(check_layers):
    """Nothing cancels them, so a norm's rounded result has few digits of the normalised rows."""

    def change(call):
        for layer in ("norm_in", "norm_out"):
            bias = call[f"{layer}_bias"]
            call[f"{layer}_weight"] = bias / torch.empty_like(bias).uniform_(10, 20)
        return call

    check_layers(change)


def closed_by(depth, setting):
    """Far below -12, PyTorch's own gates are 0 in fp16, and any result would meet the rule."""
    if setting == "autocast-fp16" and depth > 12:
        pytest.skip("PyTorch's gates underflow")
    return -depth


@each_range
@pytest.mark.parametrize("depth", [9, 12, 30])
@pytest.mark.parametrize("layer", ["g_in", "g_out"])
def test_closed_gates_before_values_that_make_up_for_them(check_layers, setting, layer, depth):
    shift = closed_by(depth, setting)
    check_layers(lambda x: behind_closed_gates(x, layer, shift, True), loss_scale=_BEFORE_OVERFLOW)


@each_range
@pytest.mark.parametrize("depth", [6, 30])
@pytest.mark.parametrize("layer", ["g_in", "g_out"])
def test_closed_gates_before_ordinary_values(check_layers, setting, layer, depth):
    shift = closed_by(depth, setting)
    check_layers(lambda call: behind_closed_gates(call, layer, shift))


@each_range
def test_the_closed_gates_of_some_channels(check_layers, setting):
    def change(call):
        depths = torch.rand(call["g_in_bias"].shape) * (12 if "fp16" in setting else 30)
        return behind_closed_gates(call, "g_in", -depths, True)

    check_layers(change, loss_scale=_BEFORE_OVERFLOW)


@each_range
@pytest.mark.parametrize("lines", ["rows", "columns"])
def test_the_closed_gates_of_some_rows_or_columns(check_layers, lines):
    """The last norm brings back to 1 what is left of them, beside lines that are far larger."""
    is_closed = torch.arange(24) % 3 > 0
    is_closed = is_closed[:, None] if lines == "rows" else is_closed

    def change(call):
        call = with_closed_pixels(scaled(call, g_in=0.25), "g_in", -12, is_closed)
        return call | {"eps": 1e-30} if call.get("autocast") is None else call

    check_layers(change, loss_scale=_BEFORE_OVERFLOW, dominant=0)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["tf32", "ieee"])
def test_a_few_closed_rows_of_a_long_protein(setting):
    """A block has many tiles, and at most one of them in such a row."""
    call = scaled(random_call("cuda", setting, 512, 64, 64, (), eps=1e-30), g_in=0.25)
    is_closed = torch.arange(512, device="cuda")[:, None] % 67 == 3
    check(with_closed_pixels(call, "g_in", -20, is_closed))


@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
@pytest.mark.parametrize("factor", [2e-5, 1e-6, 1e-12])
def test_a_tiny_x_with_no_biases(check_layers, factor):
    """Under sqrt(eps) no norm restores it, so t is in proportion to its square."""
    check_layers(lambda call: call | NO_BIASES | {"x": call["x"] * factor})


@each_range
def test_the_contractions_channels_share_a_mean(check_layers):
    """Its sum averages out the rounding of a and b, but not its own."""
    check_layers(lambda call: with_offset_contraction(call, 10, is_shared=True), 48)
