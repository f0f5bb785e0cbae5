"""An accelerated layer gives what the model's own gives, however the model calls it."""

import copy
import inspect
import itertools

import pytest
import torch

import cudakern as ck
from cudakern.bench.accuracy import judge
from tests.nn.folding.models import (
    IN_PLACE,
    assert_same,
    before_and_after,
    each_model,
    inputs,
    randomised,
)
from tests.recorder import Recorder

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
