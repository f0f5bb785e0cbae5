"""OpenFold3, as `run_openfold predict` runs it, but with its own Triton kernels off."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cudakern.bench.packages import imported
from cudakern.bench.prediction.chain import ATOMS_PER_RESIDUE, TEMPLATES, Chain
from cudakern.bench.prediction.program import (
    Features,
    Prediction,
    Program,
    at_most,
    with_random_weights,
)

_PROJECT = "openfold3.projects.of3_all_atom"
_RESIDUE_TYPES, _GAP, _ELEMENTS = 32, 31, 119
_PREDICT_PRESET = {
    "chunk_size": 1024,
    "offload_inference": {"confidence_heads": True, "token_cutoff": 2800},
}


def build(depth: int | None = None) -> nn.Module:
    model = imported(f"{_PROJECT}.model").OpenFold3
    config = copy.deepcopy(imported(f"{_PROJECT}.config.model_config").model_config)
    config.settings.memory.eval.update(_PREDICT_PRESET, use_triton_triangle_kernels=False)
    parts, denoiser = config.architecture, config.architecture.diffusion_module
    for stack in (
        *(parts.input_embedder.atom_attn_enc, parts.template.template_pair_stack),
        *(parts.msa.msa_module, parts.pairformer, parts.heads.pairformer_embedding.pairformer),
        *(denoiser.atom_attn_enc, denoiser.diffusion_transformer, denoiser.atom_attn_dec),
    ):
        stack.no_blocks = at_most(depth, stack.no_blocks)
    initialiser = "openfold3.core.model.primitives.initialization"
    return with_random_weights(lambda: model(config), initialiser)


def features(n: int, sequences: int, device: str, seed: int = 0) -> Features:
    chain, atoms = Chain.random(n, sequences, device, seed), n * ATOMS_PER_RESIDUE
    found = chain.features(_RESIDUE_TYPES, _ELEMENTS)
    with torch.device(device):
        for name in ("is_protein", "is_dna", "is_rna", "is_ligand", "is_atomized"):
            found[name] = torch.full((n,), int(name == "is_protein"))
        found |= {
            "restype": F.one_hot(chain.msa[0], _RESIDUE_TYPES),
            "token_mask": torch.ones(n),
            "token_bonds": torch.zeros(n, n, dtype=torch.int32),
            "num_atoms_per_token": torch.full((n,), ATOMS_PER_RESIDUE),
            "start_atom_index": torch.arange(n) * ATOMS_PER_RESIDUE,
            "msa": F.one_hot(chain.msa, _RESIDUE_TYPES),
            "msa_mask": torch.ones(sequences, n),
            "atom_mask": torch.ones(atoms),
            "ref_mask": torch.ones(atoms, dtype=torch.int32),
            "atom_to_token_index": chain.residue_of_atom,
            "template_restype": F.one_hot(torch.full((TEMPLATES, n), _GAP), _RESIDUE_TYPES),
            "template_distogram": torch.zeros(TEMPLATES, n, n, 39),
            "template_unit_vector": torch.zeros(TEMPLATES, n, n, 3),
            "template_pseudo_beta_mask": torch.zeros(TEMPLATES, n),
            "template_backbone_frame_mask": torch.zeros(TEMPLATES, n),
        }
    return {name: (x if x.is_floating_point() else x.int())[None] for name, x in found.items()}


def _forward(
    model: Any, features: Features, kernels: bool, passes: int, steps: int, samples: int
) -> Prediction:
    model.settings.memory.eval.use_cueq_triangle_kernels = kernels
    model.shared.num_recycles = passes - 1
    model.shared.diffusion.update(no_full_rollout_steps=steps, no_full_rollout_samples=samples)
    _, found = model(features)
    coordinates = found["atom_positions_predicted"][0]
    return Prediction(found["si_trunk"][0, 0], found["zij_trunk"][0, 0], coordinates)


PROGRAM = Program(
    build,
    features,
    _forward,
    trunk="pairformer_stack",
    denoiser="diffusion_module",
    confidence="aux_heads",
    autocast=False,
    tf32=True,
)
