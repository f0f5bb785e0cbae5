"""An accelerated layer gives what the model's own gives, however the model calls it."""

import copy
import inspect
import itertools
import sys

import pytest
import torch

import cudakern as ck
from cudakern.bench.accuracy import judge
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_ins
from tests.accelerate.folding.models import (
    IN_PLACE,
    assert_same,
    before_and_after,
    each_model,
    inputs,
)
from tests.fixtures.recorder import Recorder
from tests.trimul import oracle

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # ESMFold's indexing
directions = pytest.mark.parametrize("outgoing", [True, False], ids=["outgoing", "incoming"])


@each_model()
@directions
@torch.no_grad()
def test_every_combination_of_flags(model, outgoing, device):
    for (c, h), batch in itertools.product(model.widths, model.batches):
        before, after = before_and_after(model.build(c, h, outgoing), device)
        z, full = inputs(c, device, batch)
        masks = (
            [full]
            if model.needs_mask
            else [full, None, full.flatten(0, -3)[0] if batch else full.T]
        )
        for mask, flags in itertools.product(masks, model.calls):
            theirs = z.clone()
            expected = before(theirs, mask, **flags)
            for kernel in model.kernels:
                ours, note = z.clone(), f"{c}/{h} {batch} {flags} {kernel}"
                result = after(ours, mask, **flags, **kernel)
                assert_same(result, expected, note)
                assert_same(ours, theirs, note)
                assert (result is ours) == (expected is theirs), note


@each_model()
@directions
@pytest.mark.parametrize("mode", ["autocast", "autocast-bf16-input", "bf16", "fp16"])
@torch.inference_mode()
def test_narrow_types(model, outgoing, mode, device):
    c, h = model.widths[0]
    dtype = torch.float16 if mode == "fp16" else torch.bfloat16
    exact = randomised(model.build(c, h, outgoing)).to(device, dtype).float()
    before, is_autocast = copy.deepcopy(exact), mode.startswith("autocast")
    if not is_autocast:
        if type(before).__module__.startswith("boltz"):
            pytest.skip("Boltz's layer runs 16-bit types under autocast alone")
        for name, sublayer in before.named_children():
            sublayer.to(torch.float32 if name in ("norm_start", "norm_mix") else dtype)
    after = ck.accelerate(copy.deepcopy(before), only="trimul")
    z, mask = inputs(c, device, n=37)
    z, mask = (
        each.to(dtype).to(torch.float32 if mode == "autocast" else dtype) for each in (z, mask)
    )
    for flags in model.calls[:4]:
        truth = exact(z.float().clone(), mask.float(), **flags).double()
        with torch.autocast(device, dtype, enabled=is_autocast):
            result, expected = after(z.clone(), mask, **flags), before(z.clone(), mask, **flags)
        assert result.dtype == expected.dtype, flags
        assert truth.any() and (verdict := judge(result, expected, truth)).accurate, (
            flags,
            verdict,
        )


@each_model("openfold", "protenix")
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16, torch.float32])
@torch.no_grad()
def test_bf16_inputs_to_fp32_weights(model, mask_dtype, device):
    before, after = before_and_after(model.build(64, 64, True), device)
    z, mask = inputs(64, device)
    z, mask = z.bfloat16(), mask.to(mask_dtype)
    truth = before(z.float(), mask.float()).double()
    result, expected = after(z, mask), before(z, mask)
    assert result.dtype == expected.dtype
    assert judge(result.bfloat16(), expected.bfloat16(), truth).accurate


@each_model("openfold3")
@pytest.mark.parametrize("inplace_safe", [False, True])
@torch.no_grad()
def test_openfold3s_cuequivariance_flag_gives_the_bare_update(model, inplace_safe, device):
    before, after = before_and_after(model.build(64, 64, False), device)
    z, mask = inputs(64, device, (2, 1))
    kept = z.clone()
    flags = {"use_cueq_triangle_kernels": True, "_add_with_inplace": True}
    assert_same(after(z, mask, inplace_safe, **flags), before(kept, mask))
    assert torch.equal(z, kept)


@each_model("openfold3-fused")
@torch.no_grad()
def test_openfold3s_triton_flag_has_the_fused_form_write_z(model, device):
    before, after = before_and_after(model.build(64, 64, False), device)
    z, mask = inputs(64, device)
    for add in (False, True):
        expected = before(z, mask) + add * z
        assert after(z, mask, True, use_triton_triangle_kernels=True, _add_with_inplace=add) is z
        assert_same(z, expected)


@each_model("protenix")
@torch.no_grad()
def test_protenixs_cuequivariance_flag_leaves_z_where_it_is_heeded(model, monkeypatch, device):
    def kernel(x, **keywords):
        return oracle.exact({"x": x} | keywords).float()

    for (c, h), flags in itertools.product(model.widths[:2], model.calls):
        before, after = before_and_after(model.build(c, h, True), device)
        module = sys.modules[type(before).__module__]
        monkeypatch.setattr(module, "kernel_triangular_mult", kernel, raising=False)
        z, mask = inputs(c, device, ())
        ours, theirs = z.clone(), z.clone()
        options = flags | {"triangle_multiplicative": "cuequivariance"}
        assert_same(after(ours, mask, **options), before(theirs, mask, **options), (c, flags))
        assert_same(ours, theirs, (c, flags))
        assert torch.equal(ours, z) == (c == h or "inplace_safe" not in flags)


@each_model("protenix", "esmfold")
@torch.no_grad()
def test_fp16_autocast_behind_nearly_closed_gates(model, device):
    """There eps outweighs the variance of t, unless the model rescales a and b."""
    before, after = before_and_after(model.build(32, 32, True), device)
    z, mask = inputs(32, device)
    mask *= 0.02
    for flags in model.calls[:4]:
        torch.set_autocast_enabled("cuda", True)  # the context manager would need a GPU
        try:
            with Recorder() as recorder:
                result = after(z.clone(), mask, **flags)
            expected = before(z.clone(), mask, **flags)
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.clear_autocast_cache()
        assert (result - expected).float().norm() < 0.02 * expected.float().norm(), flags
        rescales = "triangle_multiplicative" in inspect.signature(before.forward).parameters
        is_ours = not rescales or "inplace_safe" in flags
        assert (torch.ops.cudakern.trimul.default in recorder.ops) == is_ours, flags


@each_model()
@pytest.mark.parametrize(
    ("batch", "mask_shape"),
    [
        ((), (1, 9, 9)),
        ((), (2, 9, 9)),
        ((1,), (2, 9, 9)),
        ((1,), (2, 1, 9)),
        ((1,), (0, 9, 9)),
        ((3, 1), (3, 9, 9)),
        ((2,), (3, 1, 9, 9)),
    ],
    ids=str,
)
def test_z_broadcasts_against_the_mask(model, batch, mask_shape, device):
    layers = before_and_after(model.build(32, 32, False), device)
    z = inputs(32, device, batch, n=9)[0].requires_grad_()
    mask = torch.rand(mask_shape, device=device, requires_grad=True)
    shape = torch.broadcast_shapes(z.shape, (*mask_shape, 1))
    result = layers[1](z, mask)
    assert result.shape == shape
    if not result.numel():
        return
    if len(shape) == 4:
        expected = layers[0](z, mask)
    else:  # some of the layers take just one batch dimension
        flat = z.expand(shape).flatten(0, -4), mask.expand(shape[:-1]).flatten(0, -3)
        expected = layers[0](*flat).view(shape)
    upstream = torch.randn_like(expected)
    found, wanted = (
        (y, *torch.autograd.grad(y, (z, mask, *layer.parameters()), upstream))
        for y, layer in ((result, layers[1]), (expected, layers[0]))
    )
    for pair in zip(found, wanted, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (stand_ins.BoltzOutgoing, {"use_kernels": True}),
        (stand_ins.OpenFold3, {"use_cueq_triangle_kernels": True}),
        (stand_ins.OpenFold3WithoutTriton, {"use_cueq_triangle_kernels": True}),
        (stand_ins.OpenFoldWithKernels, {"use_cuequivariance_multiplicative_update": True}),
        (stand_ins.Protenix, {"triangle_multiplicative": "cuequivariance"}),
    ],
)
@torch.no_grad()
def test_a_cuequivariance_flag_brings_its_rule_for_masks(kind, flags, device):
    layer = kind(32) if kind is stand_ins.BoltzOutgoing else kind(32, 32, True)
    before, after = before_and_after(layer, device)
    z, mask = inputs(32, device, (3, 1))
    assert_same(after(z, mask[:, 0], **flags), before(z, mask))
    assert_same(after(z[0, 0], mask[0], **flags), before(z, mask)[0, 0])


@torch.no_grad()
def test_masks_that_no_layer_takes(device):
    _, after = before_and_after(stand_ins.OpenFold(32, 32, True), device)
    z, mask = inputs(32, device, (6,))
    kept = z.clone()
    for items, flags in ((2, {}), (1, IN_PLACE)):
        with pytest.raises(ValueError, match=r"mask has shape \(6, 13, 13\); it must broadcast"):
            after(z[:items], mask, **flags)
    assert torch.equal(z, kept)


@each_model()
@torch.no_grad()
def test_the_signature_stays(model):
    before, after = before_and_after(model.build(16, 16, True))
    old, new = (inspect.signature(layer.forward).parameters.values() for layer in (before, after))
    assert [(p.name, p.kind, p.default) for p in old] == [(p.name, p.kind, p.default) for p in new]
    z, mask = inputs(16)
    for flags in model.calls:
        by_position = [flags.get(p.name, p.default) for p in list(old)[2:]]
        assert_same(after(z.clone(), mask, *by_position), before(z.clone(), mask, **flags))


@each_model()
def test_gradients(model, device):
    layers = before_and_after(model.build(32, 32, False), device)
    z, mask = inputs(32, device)
    upstream = torch.randn_like(z)

    def gradients(layer, call):
        leaf = z.clone().requires_grad_()
        return torch.autograd.grad(call(layer, leaf), (leaf, *layer.parameters()), upstream)

    def added(layer, x):
        return x + layer(x, mask)

    expected = gradients(layers[0], added)
    calls = [added] + [lambda layer, x: layer(x * 1, mask, **IN_PLACE)] * (IN_PLACE in model.calls)
    for call in calls:
        for found, wanted in zip(gradients(layers[1], call), expected, strict=True):
            assert_same(found, wanted)


@each_model()
@torch.no_grad()
def test_a_call_is_one_op_and_views(model, device):
    _, after = before_and_after(model.build(64, 64, True), device)
    z, mask = inputs(64, device)
    with torch.autocast(device, torch.bfloat16), Recorder() as recorder:
        after(z, mask)
    assert [op for op in recorder.ops if not op.is_view] == [torch.ops.cudakern.trimul.default]
