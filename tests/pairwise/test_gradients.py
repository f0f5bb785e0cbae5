"""The four ops' backward kernels against float64: each variant, size, mask and kind of value."""

import itertools

import pytest
import torch

import cudakern as ck
from tests.fixtures.activations import ACTIVATIONS
from tests.fixtures.calls import ARITHMETICS, SETTINGS, having, input_name
from tests.fixtures.recorder import Recorder
from tests.fixtures.variants import runs_here
from tests.pairwise.calls import every_op, random_call, without_extras
from tests.pairwise.gradients import (
    check_all,
    check_gradients,
    floats_of,
    gradients,
    random_upstream,
)
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION, exact, run
from tests.pairwise.test_results import SIZES
from tests.pairwise.values import MASKS, VALUES
from tests.pairwise.variants import GRADIENT_VARIANTS, gradient_settings, sizes_for

pytestmark = pytest.mark.usefixtures("untuned")
on_gpu = pytest.mark.gpu
each_variant = pytest.mark.parametrize("variant", GRADIENT_VARIANTS, ids=lambda each: each.name)


@pytest.fixture
def forced(variant, poisoned):
    """The settings that it takes."""
    if not runs_here(variant):
        pytest.skip("needs a Hopper GPU")
    with ck.force(variant.name):
        yield gradient_settings(variant)


def call_for(variant, setting, n, is_ragged=False, **keywords):
    return random_call(CORE, "cuda", setting, n, **sizes_for(variant, CORE, is_ragged) | keywords)


@on_gpu
@each_variant
def test_full_ragged_and_many_tiles(variant, forced):
    for setting in forced:
        check_gradients(without_extras(call_for(variant, setting, 256, rows=2)))
        check_gradients(call_for(variant, setting, 37, True, keys=139, rows=7))
        check_gradients(call_for(variant, setting, 203, batch=(), rows=101, heads=4))


@on_gpu
@each_variant
def test_each_mask_and_kind_of_logits(variant, forced):
    call = call_for(variant, forced[0], 70, keys=300, rows=7, batch=())
    overflows = {"large v"} if forced[0] == "fp16" else ()  # in PyTorch's dP
    values = {name: change for name, change in VALUES[CORE].items() if name not in overflows}
    lengths = torch.tensor([0, 1, 31, 64, 65, 299, 301], device="cuda").view(7, 1, 1, 1)
    check_all(
        [
            *((name, change(call)) for name, change in values.items()),
            *((name, call | {"mask": MASKS[name](call["mask"])}) for name in [*MASKS][:9]),
            ("lengths", call | {"mask": None, "kv_lengths": lengths}),
            ("offsets in both", having(call, k=call["k"] + 5, v=call["v"] + 5)),
        ]
    )


@on_gpu
@each_variant
@pytest.mark.parametrize("keys", [11, 150])
def test_if_every_key_has_the_same_value_q_has_no_gradient(variant, forced, keys):
    call = call_for(variant, forced[0], 70, keys=keys)
    call["v"] = call["v"][..., :1, :].expand_as(call["v"])
    found = gradients(run, call, [*floats_of(call)], random_upstream(call))
    assert found["v"].any() and found["q"].abs().max() < 2**-14


@on_gpu
@each_variant
def test_huge_values_of_masked_first_keys_cost_no_digits(variant, forced):
    call = call_for(variant, forced[0], 70, keys=150)
    call["mask"][..., :70] = 0
    names, upstream = [*floats_of(call)], random_upstream(call)
    expected = gradients(run, call, names, upstream)
    call["v"][..., :70, :] *= 100 if forced[0] == "fp16" else 1e20
    torch.testing.assert_close(gradients(run, call, names, upstream), expected)


@on_gpu
@pytest.mark.parametrize(
    "variant",
    [each for each in GRADIENT_VARIANTS if "fp16" in gradient_settings(each)],
    ids=lambda each: each.name,
)
@pytest.mark.parametrize("scale", [2.0**-16, 0.0])
@pytest.mark.parametrize("kind", ["peaked", "a rising bias", "a late peak in the bias"])
def test_in_fp16_the_logits_gradient_may_be_out_of_range(variant, forced, scale, kind):
    call = VALUES[CORE][kind](call_for(variant, "fp16", 70, keys=300)) | {"scale": scale}
    call, upstream = having(call, v=call["v"] * 2**12), random_upstream(call)
    upstream[..., 10:, :] *= 2**11  # the first queries stay in range
    wide = call | {name: call[name].double() for name in ("q", "k", "bias")}
    truths = gradients(exact, wide, ["q", "k", "bias"], upstream)
    assert truths["bias"].abs().max() > 10 * torch.finfo(torch.float16).max
    found = gradients(run, call, ["q", "k"], upstream)
    for name, positions in (("q", slice(10)), ("q", slice(10, None)), ("k", slice(None))):
        ours, truth = (each[name][..., positions, :] for each in (found, truths))
        assert (ours - truth).norm() <= 2**-9 * truth.norm(), (name, positions)


@on_gpu
@each_variant
def test_any_splits_and_any_subset_give_the_same_bits_each_time(variant, forced):
    call = call_for(variant, forced[0], 100, rows=41, batch=())
    names, upstream = [*floats_of(call)], random_upstream(call)
    expected = gradients(run, call, names, upstream)
    takes_all = variant.name.endswith("_r3_s4")  # it has two passes
    for some in (names, *([name] for name in names if not takes_all)):
        for name, found in gradients(run, call, some, upstream).items():
            assert torch.equal(found, expected[name]), some
    for splits in (1, 3, 64) * ("_sm" in variant.name):
        with ck.force(f"{variant.name} splits={splits}"):
            check_gradients(call, names=names if takes_all else ["bias"])


@every_op
@pytest.mark.parametrize("setting", SETTINGS)
def test_each_precision(target, op, setting):
    call = random_call(op, target, setting, 37 if target == "cuda" else 12)
    check_gradients(call)
    check_gradients(without_extras(call))


@on_gpu
@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(("op", "index"), [(op, i) for op in SIZES for i in range(len(SIZES[op]))])
def test_each_size(op, index):
    sizes = SIZES[op][index]
    check_all((sizes, random_call(op, "cuda", each, **sizes)) for each in ("bf16", "tf32", "ieee"))


@on_gpu
@pytest.mark.parametrize(
    ("op", "kind"), [(op, x) for op in VALUES if op != CORE for x in VALUES[op]]
)
def test_values_like_a_trained_models(op, kind):
    calls = (random_call(op, "cuda", each, 37, ()) for each in ("bf16", "ieee", "autocast-bf16"))
    check_all((kind, VALUES[op][kind](call)) for call in calls)


@pytest.mark.parametrize("node", ["starting", "ending"])
@pytest.mark.parametrize("n", [16, 21])
def test_the_layers_options(target, node, n):
    """The registered op saves no o, so its backward pass attends again."""

    def unsaved(function, *args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cudakern.ops.attention.layer.reads_aux_outputs", lambda *_: False)
            return gradients(function, *args)

    call = random_call(LAYER, target, n=n, node=node)
    for flag, through in itertools.product((False, True), (gradients, unsaved)):
        check_gradients(call | {"transpose_bias": flag, "residual": flag}, through=through)


def is_clear_of_corners(call):
    """For each pair. At an activation's corner, the order of a sum decides the slope."""
    first = "up" if call.get("gate_weight") is None else "gate"
    names = "x", "norm_weight", "norm_bias", f"{first}_weight", f"{first}_bias"
    x, gain, shift, weight, bias = (call[name].double() for name in names)
    inputs = torch.nn.functional.layer_norm(x, x.shape[-1:], gain, shift) @ weight.T + bias
    distances = inputs[..., None] - inputs.new_tensor([-3, 0, 3, 6])
    return distances.abs().amin((-2, -1)) > 1e-5


@on_gpu
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
@pytest.mark.parametrize("gated", [False, True])
def test_each_activation(activation, gated):
    options = {"gated": gated, "activation": activation, "masked": True, "residual": gated}
    for setting in (*ARITHMETICS, "fp64"):
        call = random_call(TRANSITION, "cuda", setting, 19, **options)
        call |= {"norm_weight": call["norm_weight"] * 3}
        check_gradients(call | {"mask": call["mask"] * is_clear_of_corners(call)})


@pytest.mark.parametrize("op", [LAYER, TRANSITION, PAIR_BIAS])
def test_frozen_weights_get_no_sums_and_any_rank_is_taken(target, op):
    call = random_call(op, target, "fp64", 5, (2, 1, 3), width=8)
    with Recorder() as recorder:
        check_gradients(call, names=["x"])
    (arguments,) = (args for each, args in recorder.calls if each.name() == f"cudakern::{op}_grad")
    assert next(each for each in arguments if isinstance(each, bool)) is False
    check_gradients(call)


@on_gpu
@every_op
def test_autotuning(op):
    with ck.tuning("full"):
        check_gradients(random_call(op, "cuda", n=43))


@on_gpu
@every_op
def test_a_captured_step_replays_with_the_same_bits(op):
    call = random_call(op, "cuda", n=70, batch=())
    question = run, call, [*floats_of(call)], random_upstream(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        gradients(*question)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        found = gradients(*question)
    call[input_name(call)].normal_()
    graph.replay()
    for name, expected in gradients(*question).items():
        assert expected.any() and torch.equal(found[name], expected), name
