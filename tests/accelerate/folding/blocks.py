"""The blocks under test, real and stand-in, and the ways in which their models call them."""

import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from tests.accelerate.folding import stand_in_blocks as like
from tests.accelerate.folding.models import assert_same, before_and_after, real

SINGLE, PAIR, MSA = 48, 64, 32


class Block(NamedTuple):
    build: Callable
    inputs: str
    """The names of its arguments in `tensors`."""
    calls: tuple[dict, ...] = ({},)
    """Flags that the model's own code can run anywhere."""
    kernels: tuple[dict, ...] = ()
    """Flags that choose a kernel. The first needs cuEquivariance."""
    width: int = PAIR
    single_width: int = SINGLE


def tensors(block, device, n=13, dtype=torch.float32):
    """A batch of two, whose second item is padded. The pair mask also has holes."""
    mask = (torch.arange(n) < torch.tensor([[n], [n - 4]])).float()
    pair_mask = mask[:, :, None] * mask[:, None] * (torch.rand(2, n, n) < 0.9)
    z, m = torch.randn(2, n, n, block.width), torch.randn(2, 3, n, MSA)
    found = {
        "s": torch.randn(2, n, block.single_width),
        "z": z,
        "m": m,
        "m_by_residue": m.transpose(1, 2),
    }
    found |= {"templates": torch.randn(2, 3, n, n, block.width), "s0": found["s"][0], "z0": z[0]}
    found = {name: each.to(device, dtype) for name, each in found.items()}
    masks = {"mask": mask, "pair_mask": pair_mask, "visible": pair_mask.bool()}
    masks |= {
        "msa_mask": mask[:, None].repeat(1, 3, 1),
        "by_residue": mask[..., None].repeat(1, 1, 3),
    }
    masks |= {"template_mask": pair_mask[:, None] * (torch.rand(2, 3, n, n) < 0.9)}
    found |= {name: each.to(device) for name, each in masks.items()} | {"None": None}
    return [found[name] for name in block.inputs.split()]


def copies(inputs):
    return [None if each is None else each.clone() for each in inputs]


def as_tuple(result):
    return tuple(x for x in (result if isinstance(result, tuple) else [result]) if x is not None)


def assert_all_same(results, expected, note=""):
    for pair in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert_same(*pair, note)


def both_forms(block, device="cpu", only="folding"):
    return before_and_after(block.build(), device, only)


def _product(**choices):
    return tuple(dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values()))


def esmfold(single=SINGLE, pair=PAIR):
    config = real("transformers.models.esm.configuration_esm").TrunkConfig(
        sequence_state_dim=single, sequence_head_width=24, pairwise_state_dim=pair, dropout=0.1
    )
    module = real("transformers.models.esm.modeling_esmfold")
    return module.EsmFoldTriangularSelfAttentionBlock(config)


def esmfold2(name, *arguments, width=PAIR):
    module = real("transformers.models.esmfold2.modeling_esmfold2")
    config = module.EsmFold2Config(
        pairwise_hidden_size=width, pair_transition_intermediate_size=4 * width
    )
    config.msa_encoder.hidden_size, config.chunk_size = MSA, 8
    return getattr(module, name)(config, *arguments)


def boltz(module, name, *arguments, **options):
    unused = ("fairscale", "fairscale.nn", "fairscale.nn.checkpoint")
    unused += ("fairscale.nn.checkpoint.checkpoint_activations",)
    if module == "modules.trunk":
        sys.modules.update({name: sys.modules.get(name, mock.MagicMock()) for name in unused})
    return getattr(real(f"boltz.model.{module}"), name)(*arguments, **options)


def protenix(**options):
    return real("protenix.model.modules.pairformer").PairformerBlock(**options)


def openfold3(module, name, *arguments):
    return getattr(real(f"openfold3.core.model.latent.{module}"), name)(*arguments)


_TRACKS = "s z mask pair_mask"
_BOLTZ = {
    "calls": _product(chunk_size_tri_attn=[None, 4]),
    "kernels": ({"use_kernels": True},),
}
_BOLTZ2 = _BOLTZ | {
    "kernels": ({"use_kernels": True}, {"use_cuequiv_mul": True}, {"use_cuequiv_attn": True})
}
_BOLTZ_MSA = {
    "inputs": "z m pair_mask msa_mask",
    "calls": (
        {},
        {"chunk_heads_pwa": True, "chunk_size_outer_product": 4, "chunk_size_tri_attn": 4}
        | {"chunk_size_transition_z": 64, "chunk_size_transition_msa": 32},
    ),
    "kernels": _BOLTZ["kernels"],
}
_PROTENIX = {
    "calls": _product(inplace_safe=[False, True]),
    "kernels": (
        {"triangle_attention": "cuequivariance", "triangle_multiplicative": "cuequivariance"},
        {"triangle_attention": "triattention"},
        {"triangle_attention": "deepspeed"},
        {"chunk_size": 4},  # its own chunks need optree
    ),
}
_FLAGS = _product(inplace_safe=[False, True], _mask_trans=[True, False], chunk_size=[None, 4])
_OPENFOLD = {"calls": _FLAGS, "kernels": ({"use_cuequivariance_attention": True},)}
_CUEQ = {"use_cueq_triangle_kernels": True}
_OTHERS = "use_triton_triangle_kernels", "use_deepspeed_evo_attention", "use_lma"
_OPENFOLD3 = {"calls": _FLAGS, "kernels": (_CUEQ, *({name: True} for name in _OTHERS))}
_PAIR_BLOCK = PAIR, PAIR, 16, 4

BLOCKS = {
    "esmfold": Block(esmfold, "s z mask", ({}, {"chunk_size": 4, "residue_index": None})),
    "esmfold-unmasked": Block(esmfold, "s z None"),
    "esmfold2": Block(lambda: esmfold2("EsmFold2PairUpdateLayer"), "z visible"),
    **{
        f"esmfold2-msa-{updates}": Block(
            lambda updates=updates: esmfold2("EsmFold2MSAEncoderLayer", updates),
            "m_by_residue z by_residue visible",
        )
        for updates in (True, False)
    },
    "like-boltz": Block(lambda: like.BoltzPairformerLayer(SINGLE, PAIR), _TRACKS, **_BOLTZ),
    "like-protenix": Block(
        lambda: like.ProtenixPairformerBlock(SINGLE, PAIR), "s0 z0 None", **_PROTENIX
    ),
    "like-openfold": Block(lambda: like.PairStack(PAIR), "z pair_mask", **_OPENFOLD),
    "like-openfold3": Block(lambda: like.PairBlock(PAIR), "z pair_mask", _FLAGS, (_CUEQ,)),
    **{
        f"like-openfold-template-{first}": Block(
            lambda first=first: like.TemplatePairStackBlock(PAIR, first),
            "templates template_mask",
            **_OPENFOLD,
        )
        for first in (True, False)
    },
    "boltz2": Block(
        lambda: boltz("layers.pairformer", "PairformerLayer", SINGLE, PAIR, 2, v2=True),
        *(_TRACKS, *_BOLTZ2.values()),
    ),
    "boltz2-post-norm": Block(
        lambda: boltz(
            "layers.pairformer", "PairformerLayer", SINGLE, PAIR, 2, v2=True, post_layer_norm=True
        ),
        _TRACKS,
    ),
    "boltz2-template": Block(
        lambda: boltz("layers.pairformer", "PairformerNoSeqLayer", PAIR), "z pair_mask", **_BOLTZ2
    ),
    "boltz2-msa": Block(
        lambda: boltz("modules.trunkv2", "MSALayer", MSA, PAIR, 0.15, 0.25), **_BOLTZ_MSA
    ),
    "boltz1": Block(
        lambda: boltz("modules.trunk", "PairformerLayer", SINGLE, PAIR, 2), _TRACKS, **_BOLTZ
    ),
    "boltz1-pairs-only": Block(
        lambda: boltz("modules.trunk", "PairformerLayer", SINGLE, PAIR, no_update_s=True), _TRACKS
    ),
    "boltz1-msa": Block(
        lambda: boltz("modules.trunk", "MSALayer", MSA, PAIR, 0.15, 0.25), **_BOLTZ_MSA
    ),
    "protenix": Block(
        lambda: protenix(n_heads=2, c_s=SINGLE), "s0 z0 None", width=128, **_PROTENIX
    ),
    "protenix-256": Block(
        lambda: protenix(n_heads=2, c_z=256, c_s=SINGLE, hidden_scale_up=True),
        *("s z None", _PROTENIX["calls"], _PROTENIX["kernels"][:1], 256),
    ),
    "protenix-template": Block(
        lambda: protenix(c_z=PAIR, c_s=0, num_intermediate_factor=2),
        "None z pair_mask",
        **_PROTENIX,
    ),
    "openfold3": Block(
        lambda: openfold3(
            *("pairformer", "PairFormerBlock", SINGLE, PAIR, 24, 2, *_PAIR_BLOCK[1:]),
            *("swiglu", 2, 0.25, False, 1e9),
        ),
        *(_TRACKS, *_OPENFOLD3.values()),
    ),
    "openfold3-fused-relu": Block(
        lambda: openfold3("base_blocks", "PairBlock", *_PAIR_BLOCK, "relu", 2, 0.25, True, 1e9),
        *("z pair_mask", *_OPENFOLD3.values()),
    ),
    **{
        f"openfold3-template-{first}": Block(
            lambda first=first: openfold3(
                *("template_module", "TemplatePairBlock", *_PAIR_BLOCK),
                *("swiglu", 2, 0.25, first, False, False, 1e9),
            ),
            *("templates template_mask", *_OPENFOLD3.values()),
        )
        for first in (True, False)
    },
}

_FULL = {"width": 128, "single_width": 384}
TRUNKS = {
    "boltz2": Block(
        lambda: boltz("layers.pairformer", "PairformerLayer", 384, 128, v2=True), _TRACKS, **_FULL
    ),
    "boltz1": Block(lambda: boltz("modules.trunk", "PairformerLayer", 384, 128), _TRACKS, **_FULL),
    "protenix": Block(protenix, "s0 z0 None", **_FULL),
    "openfold3": Block(
        lambda: openfold3(
            *("pairformer", "PairFormerBlock", 384, 128, 24, 16, 128, 32, 4),
            *("swiglu", 4, 0.25, False, 1e9),
        ),
        _TRACKS,
        **_FULL,
    ),
    "esmfold": Block(lambda: esmfold(384, 128), "s z mask", **_FULL),
    "esmfold2": Block(
        lambda: esmfold2("EsmFold2PairUpdateLayer", width=256), "z visible", width=256
    ),
}
"""With the models' own widths, but for ESMFold's single track."""


def each_block(*names):
    """Parametrises `block`: all of them, or those whose names start with one of these."""
    cases = [
        pytest.param(block, id=name, marks=() if name[:3] in ("esm", "lik") else pytest.mark.models)
        for name, block in BLOCKS.items()
        if name.startswith(names or "")
    ]
    return pytest.mark.parametrize("block", cases)
