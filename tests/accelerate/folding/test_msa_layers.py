"""The models' outer product means and pair-weighted averaging."""

import pytest
import torch
from torch import nn

from cudakern.acceleration.folding import Accelerated
from tests.accelerate.folding.models import assert_same, before_and_after, inputs, real
from tests.accelerate.folding.test_layers import assert_alike, ops_of, options_of
from tests.fixtures.variants import has_hopper_variants

pytestmark = pytest.mark.usefixtures("untuned")

C, C_Z = 24, 16


class OuterProductMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.layer_norm, self.linear_out = 1e-3, nn.LayerNorm(C), nn.Linear(64, C_Z)
        self.linear_1, self.linear_2 = nn.Linear(C, 8), nn.Linear(C, 8)

    def forward(self, m, mask=None, chunk_size=None):
        mask = torch.ones_like(m[..., :1]) if mask is None else mask[..., None]
        a, b = (each(self.layer_norm(m)) * mask for each in (self.linear_1, self.linear_2))
        outer = torch.einsum("...sic,...sjd->...ijcd", a, b).flatten(-2)
        count = torch.einsum("...sic,...sjc->...ijc", mask, mask)
        return self.linear_out(outer) / (count + self.eps)


class PairWeightedAveraging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_m, self.norm_z, self.proj_z = (
            nn.LayerNorm(C),
            nn.LayerNorm(C_Z),
            nn.Linear(C_Z, 2),
        )
        self.proj_m, self.proj_g, self.proj_o = nn.Linear(C, 16), nn.Linear(C, 16), nn.Linear(16, C)

    def forward(self, m, z, mask, chunk_heads=False):
        m, logits = self.norm_m(m), self.proj_z(self.norm_z(z)) + 1e6 * (mask[..., None] - 1)
        v = self.proj_m(m).unflatten(-1, (2, -1))
        o = torch.einsum("bijh,bsjhd->bsihd", logits.softmax(-2), v).flatten(-2)
        return self.proj_o(self.proj_g(m).sigmoid() * o)


_OPENFOLD3 = "openfold3.core.model.layers"
LAYERS = {
    "like-mean": OuterProductMean,
    "like-averaging": PairWeightedAveraging,
    "boltz-mean": lambda: real("boltz.model.layers.outer_product_mean").OuterProductMean(C, 8, C_Z),
    "boltz-averaging": lambda: real("boltz.model.layers.pair_averaging").PairWeightedAveraging(
        C, C_Z, 8, 2
    ),
    "protenix-mean": lambda: real("protenix.model.triangular.layers").OuterProductMean(C, C_Z, 8),
    "protenix-averaging": lambda: real(
        "protenix.model.modules.pairformer"
    ).MSAPairWeightedAveraging(C, 8, C_Z, 2),
    "openfold3-mean": lambda: real(f"{_OPENFOLD3}.outer_product_mean").OuterProductMean(C, C_Z, 8),
    "openfold3-averaging": lambda: real(f"{_OPENFOLD3}.msa").MSAPairWeightedAveraging(C, 8, C_Z, 2),
}
each_layer = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if "like" in x else pytest.mark.models) for x in LAYERS]
)


def forms_and_inputs(name, device):
    before, after = before_and_after(LAYERS[name](), device, "folding")
    assert isinstance(after, Accelerated)
    m, (z, pair_mask) = torch.randn(2, 5, 13, C, device=device), inputs(C_Z, device, (2,))
    if name.endswith("mean"):
        mask = (torch.rand_like(m[..., 0]) < 0.8).float()
        mask[1, :, 10:] = 0
        return before, after, (m, mask)
    return before, after, (m, z) if "protenix" in name else (m, z, pair_mask)


@each_layer
@torch.no_grad()
def test_inference_runs_on_our_ops(name, device):
    before, after, given = forms_and_inputs(name, device)
    op = "outer_product_mean" if name.endswith("mean") else "pair_weighted_averaging"
    chunk = None if "protenix" in name else 4  # its chunks need optree
    is_ours = device == "cpu" or has_hopper_variants()
    for options in options_of(before, chunk_size=chunk, chunk_heads=True, inplace_safe=True):
        assert_alike(before, after, device, *given, **options)
        assert (op in ops_of(lambda: after(*given, **options))) == is_ours  # noqa: B023
    if name.endswith("mean") and "boltz" not in name:
        assert_same(after(given[0]), before(given[0]))


@each_layer
def test_training_and_fp16_are_the_models(name, device):
    before, after, given = forms_and_inputs(name, device)
    assert torch.equal(after(*given), before(*given))
    with torch.no_grad(), torch.autocast(device, torch.float16):
        assert torch.equal(after(*given), before(*given))
