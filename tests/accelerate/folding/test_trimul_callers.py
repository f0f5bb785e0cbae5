"""The models' own blocks call the accelerated layers, and do with the results what they will."""

import pytest
import torch

from tests.accelerate.folding.models import assert_same, before_and_after, inputs, real

in_place = pytest.mark.parametrize("inplace_safe", [False, True])


@pytest.fixture(autouse=True, params=[torch.no_grad, torch.inference_mode])
def mode(request):
    with request.param():
        yield


def test_esmfold(device):
    module = real("transformers.models.esm.modeling_esmfold")
    trunk = real("transformers.models.esm.configuration_esm").TrunkConfig
    config = trunk(sequence_state_dim=64, pairwise_state_dim=128)
    before, after = before_and_after(module.EsmFoldTriangularSelfAttentionBlock(config), device)
    s, (z, _) = torch.randn(2, 13, 64, device=device), inputs(128, device, (2,))
    mask = (torch.arange(13, device=device) < torch.tensor([[13], [9]], device=device)).float()
    assert_same(after(s, z, mask)[1], before(s, z, mask)[1])


def test_esmfold2(device):
    module = real("transformers.models.esmfold2.modeling_esmfold2")
    stack = module.EsmFold2PairUpdateStack(module.EsmFold2Config(), 2)
    (before, after), (z, mask) = before_and_after(stack, device), inputs(256, device)
    assert_same(after(z, mask), before(z, mask))


@pytest.mark.models
def test_boltz(device):
    block = real("boltz.model.layers.pairformer").PairformerNoSeqLayer(128)
    (before, after), (z, mask) = before_and_after(block, device), inputs(128, device)
    assert_same(after(z, mask, use_cuequiv_mul=True), before(z, mask))


@pytest.mark.models
@in_place
@pytest.mark.parametrize("c", [128, 64])
def test_protenix(c, inplace_safe, device):
    block = real("protenix.model.modules.pairformer").PairformerBlock(c_z=c, c_s=0)
    (before, after), (z, _) = before_and_after(block, device), inputs(c, device, ())
    _, expected = before(None, z.clone(), None, inplace_safe=inplace_safe)
    for kernel in ("torch", "cuequivariance"):
        _, result = after(None, z.clone(), None, kernel, inplace_safe=inplace_safe)
        assert_same(result, expected)


@pytest.mark.models
@in_place
@pytest.mark.parametrize("fused", [False, True])
def test_openfold3(fused, inplace_safe, device):
    kind = real("openfold3.core.model.latent.base_blocks").PairBlock
    before, after = before_and_after(kind(128, 128, 32, 4, "swiglu", 2, 0.25, fused, 1e9), device)
    z, mask = inputs(128, device)
    expected = before(z.clone(), mask, inplace_safe=inplace_safe)
    assert_same(after(z.clone(), mask, inplace_safe=inplace_safe), expected)
    expected = before.tri_mul_out_in(z.clone(), mask, inplace_safe)
    for kernels in ((True, False), (False, True), (True, True)):
        assert_same(after.tri_mul_out_in(z.clone(), mask, inplace_safe, *kernels), expected)


@pytest.mark.models
@in_place
@pytest.mark.parametrize("tri_mul_first", [False, True])
def test_openfold3s_templates(tri_mul_first, inplace_safe, device):
    kind = real("openfold3.core.model.latent.template_module").TemplatePairBlock
    block = kind(64, 64, 16, 4, "swiglu", 2, 0.25, tri_mul_first, False, False, 1e9)
    (before, after), (t, mask) = before_and_after(block, device), inputs(64, device, (1, 3))
    results = [layer(t.clone(), mask, inplace_safe=inplace_safe) for layer in (after, before)]
    assert_same(*results)
