"""`outer_product_mean` and `pair_weighted_averaging`: results, gradients, memory and errors."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cudakern as ck
from cudakern.bench import cublas
from cudakern.dispatch.explain import query_of_call
from cudakern.ops.msa import banded
from cudakern.selection.selector import select
from cudakern.selection.settings import Settings
from tests.fixtures import calls
from tests.fixtures.calls import assert_accurate, scaled, tensors_of
from tests.fixtures.recorder import Recorder
from tests.fixtures.variants import needs_all
from tests.msa.oracle import (
    AVERAGING,
    MEAN,
    OPS,
    VALUES,
    check,
    eager,
    exact,
    random_call,
    run,
)

pytestmark = pytest.mark.usefixtures("untuned", "poisoned")

every_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(banded, "BAND_BYTES", 1 << 15)


@every_op
@pytest.mark.parametrize("setting", calls.SETTINGS)
def test_each_precision(op, setting, device):
    check(random_call(op, device, setting))


@every_op
@pytest.mark.parametrize(
    "sizes",
    [
        {"depth": 1, "n": 33},
        {"depth": 64, "n": 32, "batch": ()},
        {"depth": 300, "n": 7, "batch": (1,)},
        {"depth": 2, "n": 1, "batch": (3, 8)},
        {"c": 50, "h": 3},
        {"c": 300, "h": 8, "eps": 0.0},
    ],
)
def test_each_size(op, sizes, device):
    check(random_call(op, device, **sizes))


@every_op
@pytest.mark.usefixtures("small_bands")
def test_the_reference_in_bands(op):
    check(random_call(op, "cpu"))


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("setting", ["bf16", "tf32"])
@pytest.mark.parametrize("bands", [2, 5, 100])
def test_in_bands(op, setting, bands):
    with ck.force(f"msa_composed bands={bands}"):
        check(random_call(op, "cuda", setting))


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("setting", ["autocast-bf16", "tf32"])
def test_on_the_portable_variants(op, setting):
    portable = [each.name for each in ck.variants() if each.architecture == "portable"]
    with ck.force(*portable):
        check(random_call(op, "cuda", setting, depth=70, n=75))


@pytest.mark.gpu
@every_op
def test_a_models_sizes_tuned_and_then_captured(op):
    call, graph = random_call(op, "cuda", "autocast-bf16", 1030, 201, ()), torch.cuda.CUDAGraph()
    with ck.tuning("auto"):
        check(call)
        with torch.cuda.graph(graph):
            result = run(call)
        call["x"].normal_()
        graph.replay()
        assert torch.equal(result, run(call))


@pytest.mark.parametrize("count_eps", [None, 1e-3])
@pytest.mark.parametrize("divide_last", [False, True])
def test_each_models_division_where_pairs_have_no_sequence(count_eps, divide_last, device):
    call = random_call(MEAN, device, "ieee", count_eps=count_eps, divide_last=divide_last)
    call["mask"][..., 15:] = 0
    check(call)


@every_op
def test_masks(op, device):
    call = random_call(op, device)
    hidden = call["mask"].clone()
    hidden[:, 3] = 0
    masks = {"none": None, "bool": call["mask"] != 0, "long": hidden.long(), "one": hidden[0]}
    for name, mask in masks.items():
        check(call | {"mask": mask}, name)


@pytest.mark.parametrize("inf", [3.0, 1e6])
def test_with_inf_a_masked_logit_is_only_lowered(inf, device):
    call = random_call(AVERAGING, device, "fp64" if inf < 1e3 else "ieee", inf=inf)
    call["mask"][:, 3] = 0
    assert (check(call) - run(call | {"inf": None}))[:, :, 3].abs().mean() > 0.01


@every_op
def test_optional_parameters(op, device):
    call = random_call(op, device)
    optional = [name for name in call if name.endswith("_bias") or "norm" in name]
    for left_out in (optional, *([each] for each in optional)):
        check({name: x for name, x in call.items() if name not in left_out}, left_out)


@every_op
def test_views_give_what_copies_give(op, device):
    call = random_call(op, device, "ieee")
    views = {name: x.mT.contiguous().mT for name, x in tensors_of(call).items() if x.dim() > 1}
    check(call | views)
    check(call | {name: call[name][:, :1].expand_as(call[name]) for name in {"x", "z"} & {*call}})


@every_op
@pytest.mark.parametrize("setting", ["bf16", "ieee"])
def test_values_like_a_trained_models(op, setting, device):
    call = random_call(op, device, setting, depth=40)
    for name, change in VALUES[op].items():
        check(change(call), name)


def test_fp16_holds_a_deep_sum_whose_projection_is_beyond_its_range(device):
    call = random_call(MEAN, device, "fp16", depth=2000, n=8, batch=(), h=8)
    check(scaled(call, out=100))


@every_op
@pytest.mark.parametrize("sizes", [{"depth": 0}, {"n": 0}, {"batch": (0,)}])
def test_empty(op, sizes, device):
    call = random_call(op, device, "ieee", **sizes)
    torch.testing.assert_close(run(call), exact(call).float())


@every_op
def test_what_is_not_finite_spoils_only_its_own_item(op, device):
    call = random_call(op, device)
    expected = run(call)
    call["x"][0, 0, 0, 0] = torch.nan
    found = run(call)
    assert torch.equal(found[1], expected[1]) and found[0].isnan().any()
    assert torch.equal(found[0, 1:, 1:], expected[0, 1:, 1:])


def gradients(function, call, upstream):
    leaves = {k: x.detach().requires_grad_() for k, x in tensors_of(call).items() if k != "mask"}
    result = function(call | leaves)
    with cublas.tf32(call.get("precision") == "tf32"):
        found = torch.autograd.grad(result, [*leaves.values()], upstream.to(result))
    return dict(zip(leaves, found, strict=True))


@every_op
@pytest.mark.parametrize("setting", ["bf16", "autocast-bf16", "tf32", "ieee", "fp64"])
@pytest.mark.usefixtures("small_bands")
def test_gradients(op, setting, device):
    """The small ones of three calls are judged together, each at its own scale."""
    small = []
    for _ in range(3):
        call = random_call(op, device, setting, c=128)
        call.pop("pair_norm_bias", None)  # a softmax ignores it
        upstream = torch.randn_like(eager(call)).bfloat16()
        doubles = call | {name: each.double() for name, each in tensors_of(call).items()}
        found = [gradients(*x, upstream) for x in ((run, call), (eager, call), (exact, doubles))]
        for name, truth in found[2].items():
            if truth.numel() >= 1024:
                assert_accurate(*(each[name] for each in found), name)
            else:
                scale = 2 ** truth.std().log2().round().item()
                small.append([each[name].flatten() / scale for each in found])
    assert_accurate(*map(torch.cat, zip(*small, strict=True)), "the small ones")


@every_op
@pytest.mark.usefixtures("small_bands")
def test_each_gradient_alone(op, device):
    call = random_call(op, device, "fp64", h=4)
    call["mask"] = call["mask"] * torch.rand_like(call["mask"])
    upstream = torch.randn_like(exact(call))
    for name in tensors_of(call).keys() - {"mask"} if op == AVERAGING else tensors_of(call):
        leaf = call[name].detach().requires_grad_()
        found = (torch.autograd.grad(f(call | {name: leaf}), leaf, upstream) for f in (run, exact))
        torch.testing.assert_close(*found, msg=name)


@every_op
@pytest.mark.parametrize(("setting", "requires_grad"), [("autocast-bf16", False), ("ieee", True)])
def test_opcheck(op, setting, requires_grad, device):
    call = random_call(op, device, setting, 3, 5, c=16, h=4)
    call |= {name: each.clone() for name, each in tensors_of(call).items()}
    with Recorder() as recorder:
        run(call)
    ((registered, arguments),) = recorder.calls
    assert registered is getattr(torch.ops.cudakern, op).default
    call["x"].requires_grad_(requires_grad)
    assert set(torch.library.opcheck(registered, arguments).values()) == {"SUCCESS"}


@needs_all
@every_op
@pytest.mark.parametrize(("gpu", "kind"), [("H100", "_sm90_"), ("A100", "_sm80_")])
@pytest.mark.parametrize("n", [400, 1501])
def test_every_part_is_on_the_cards_own_tensor_cores(op, gpu, kind, n, built_as):
    built_as(architectures=[(80, True), (90, False)])
    found = run(random_call(op, "meta", "mixed", 1001, n), partial(ck.explain, gpu=gpu))
    assert len(found.parts) > 3 and all(kind in each.chosen for each in found.parts), found


@needs_all
@every_op
def test_the_workspace_is_a_few_times_the_calls_tensors(op):
    call = random_call(op, "meta", "bf16", 1024, 3000, ())
    query = run(call, query_of_call)
    own = call["x"].nbytes + 3000 * 3000 * 48 * 2
    assert 0 < select(query, Settings()).plan.workspace_bytes < own


@every_op
def test_forward_mode_vmap_and_second_derivatives(op):
    call = random_call(op, "cpu", "fp64", 3, 4, (), 5, 2)
    x, function = call["x"].clone().requires_grad_(), lambda x: run(call | {"x": x})
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
    batched = torch.func.vmap(function)(torch.stack([x, -x]))
    torch.testing.assert_close(batched, torch.stack([function(x), function(-x)]))


@every_op
@pytest.mark.parametrize("trains", [False, True])
def test_compiles_whole_with_dynamic_sizes(op, trains, device):
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for depth, n in ((5, 9), (8, 16)):
        call = random_call(op, device, "fp64", depth, n, h=4)
        call["x"] = call["x"].clone().requires_grad_(trains)
        torch.testing.assert_close(compiled(call), exact(call))


@pytest.mark.usefixtures("small_bands")
def test_the_outer_product_is_never_whole_nor_saved():
    call, saved = random_call(MEAN, "cpu", n=24, batch=()), []
    call["x"], whole = call["x"].clone().requires_grad_(), 24 * 24 * 32 * 33

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with Recorder() as recorder:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            result = run(call)
        result.sum().backward()
    sizes = [x.numel() for _, args in recorder.calls for x in args if torch.is_tensor(x)]
    kept = {each.untyped_storage().data_ptr(): each.numel() for each in saved}
    assert max(sizes) < whole / 4 and sum(kept.values()) < whole / 2


@every_op
def test_flops_are_those_of_the_formula(op):
    call, counts = random_call(op, "cpu", "ieee", 8, 16, mask=None), []
    for function in (run, eager):
        with FlopCounterMode(display=False) as counter:
            function(call)
        counts.append(counter.get_total_flops())
    assert counts[0] == pytest.approx(counts[1], rel=1e-3)


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [
        (MEAN, {"x": torch.ones(4, 64)}, ValueError, r"m has shape \(4, 64\)"),
        (MEAN, {"mask": torch.ones(5, 5)}, ValueError, "mask has shape"),
        (MEAN, {"a_weight": None}, TypeError, "a_weight"),
        (MEAN, {"out_weight": torch.ones(48, 1024)}, ValueError, r"must be \[Cz, 1056\]"),
        (MEAN, {"b_bias": torch.ones(32)}, ValueError, r"b_bias has shape \(32,\)"),
        (MEAN, {"count_eps": -1.0}, ValueError, "count_eps is -1.0"),
        (MEAN, {"divide_last": 1}, TypeError, "divide_last is 1"),
        (AVERAGING, {"z": torch.ones(21, 21, 48)}, ValueError, r"z has shape \(21, 21, 48\)"),
        (AVERAGING, {"z": torch.ones(2, 21, 21, 48)}, TypeError, "z is torch.float32"),
        (AVERAGING, {"bias_weight": torch.ones(3, 48)}, ValueError, "multiple of bias_weight's 3"),
        (AVERAGING, {"gate_weight": torch.ones(5, 64)}, ValueError, "gate_weight has shape"),
        (AVERAGING, {"inf": 0}, ValueError, "inf is 0; it must be from 1"),
        (AVERAGING, {"eps": "small"}, TypeError, "eps is 'small'"),
    ],
)
def test_errors(op, change, error, message):
    with pytest.raises(error, match=f"{op}: .*{message}"):
        run(random_call(op, "cpu") | change)
