"""Boltz-2, as `boltz predict` runs it. It has no template or affinity module."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from cudakern.bench.packages import imported
from cudakern.bench.prediction.chain import ATOMS_PER_RESIDUE, Chain
from cudakern.bench.prediction.program import (
    Features,
    Prediction,
    Program,
    at_most,
    with_random_weights,
)

WIDTHS = {"token_s": 384, "token_z": 128}

_INITIALISER = "boltz.model.layers.initialize"
_ATOM_WINDOW = 32
_PARALLEL_SAMPLES = 5
_SAMPLER = {
    "gamma_0": 0.8,
    "gamma_min": 1.0,
    "noise_scale": 1.003,
    "step_scale": 1.5,
    "sigma_min": 1e-4,
    "alignment_reverse_diff": True,
    "synchronize_sigmas": True,
}
# The command always has contact guidance on, though without constraints it moves no atom.
_STEERING = {
    "fk_steering": False,
    "physical_guidance_update": False,
    "contact_guidance_update": True,
    "num_gd_steps": 20,
}


def build(depth: int | None = None) -> nn.Module:
    def pairformer(blocks: int) -> dict[str, Any]:
        return {"num_blocks": at_most(depth, blocks), "num_heads": 16, "dropout": 0.0, "v2": True}

    def transformer(name: str, blocks: int, heads: int) -> dict[str, int]:
        return {f"{name}_depth": at_most(depth, blocks), f"{name}_heads": heads}

    encoder = transformer("atom_encoder", 3, 4)
    denoiser = (
        encoder | transformer("token_transformer", 24, 16) | transformer("atom_decoder", 3, 4)
    )
    confidence = {
        "pairformer_args": pairformer(8),
        "confidence_args": {"num_plddt_bins": 50, "num_pde_bins": 64, "num_pae_bins": 64},
        **dict.fromkeys(("add_s_to_z_prod", "add_s_input_to_s", "add_z_input_to_z"), True),
    }
    construct = partial(
        imported("boltz.model.models.boltz2").Boltz2,
        **WIDTHS,
        atom_s=128,
        atom_z=16,
        atom_feature_dim=388,
        num_bins=64,
        embedder_args=encoder,
        msa_args=_msa_arguments(depth),
        pairformer_args=pairformer(64),
        score_model_args=denoiser | {"conditioning_transition_layers": 2},
        diffusion_process_args=_SAMPLER,
        steering_args=dict(_STEERING),
        confidence_model_args=confidence,
        alpha_pae=1,
        training_args={},
        validation_args={},
        diffusion_loss_args={},
        validate_structure=False,
    )
    return with_random_weights(construct, _INITIALISER)


def build_msa_module(depth: int | None = None) -> nn.Module:
    module = imported("boltz.model.modules.trunkv2").MSAModule
    return with_random_weights(partial(module, **WIDTHS, **_msa_arguments(depth)), _INITIALISER)


def _msa_arguments(depth: int | None) -> dict[str, Any]:
    return {"msa_s": 64, "msa_blocks": at_most(depth, 4), "msa_dropout": 0.0, "z_dropout": 0.0}


def features(n: int, sequences: int, device: str, seed: int = 0) -> Features:
    const, chain = imported("boltz.data.const"), Chain.random(n, sequences, device, seed)
    first_type, atoms = const.token_ids["ALA"], n * ATOMS_PER_RESIDUE
    found = chain.features(const.num_tokens, const.num_elements, first_type)
    with torch.device(device):
        first_atom, padding = torch.arange(n) * ATOMS_PER_RESIDUE, -atoms % _ATOM_WINDOW
        no_contacts = torch.zeros(n, n, dtype=torch.long)
        of_atoms = {name: x for name, x in found.items() if name.startswith("ref_")}
        of_atoms["atom_pad_mask"] = torch.ones(atoms)
        of_atoms["atom_to_token"] = F.one_hot(chain.residue_of_atom, n)
        for name, x in of_atoms.items():
            found[name] = torch.cat([x, x.new_zeros(padding, *x.shape[1:])])
        found |= {
            "res_type": F.one_hot(chain.msa[0] + first_type, const.num_tokens),
            "mol_type": torch.full((n,), const.chain_type_ids["PROTEIN"]),
            "token_pad_mask": torch.ones(n),
            "token_bonds": torch.zeros(n, n, 1),
            "token_to_rep_atom": F.one_hot(first_atom + 1, atoms + padding),
            "frames_idx": first_atom[:, None] + torch.arange(3),
            "msa": chain.msa + first_type,
            "msa_mask": torch.ones_like(chain.msa),
            "msa_paired": torch.zeros(sequences, n),
            "contact_conditioning": F.one_hot(no_contacts, len(const.contact_conditioning_info)),
            "contact_threshold": torch.zeros(n, n),
            "contact_pair_index": torch.empty(2, 0, dtype=torch.long),
            "contact_union_index": torch.empty(0, dtype=torch.long),
            "contact_negation_mask": torch.empty(0, dtype=torch.bool),
            "contact_thresholds": torch.empty(0),
        }
    return {name: x[None] for name, x in found.items()}


def _forward(
    model: Any, features: Features, kernels: bool, passes: int, steps: int, samples: int
) -> Prediction:
    model.use_kernels = kernels
    found = model(
        features,
        recycling_steps=passes - 1,
        num_sampling_steps=steps,
        diffusion_samples=samples,
        max_parallel_samples=_PARALLEL_SAMPLES,
        run_confidence_sequentially=True,
    )
    s, z = found["s"][0], found["z"][0]
    return Prediction(s, z, found["sample_atom_coords"][:, : len(s) * ATOMS_PER_RESIDUE])


@contextlib.contextmanager
def two_blocks_a_stack(model: Any) -> Iterator[None]:
    """Skips the rest, which need no more memory. The denoiser's biases do grow with its depth."""
    trunk, confidence = model.pairformer_module, model.confidence_module.pairformer_stack
    with (
        mock.patch.object(trunk, "layers", trunk.layers[:2]),
        mock.patch.object(confidence, "layers", confidence.layers[:2]),
        mock.patch.object(model.msa_module, "msa_blocks", at_most(2, model.msa_module.msa_blocks)),
    ):
        yield


PROGRAM = Program(
    build,
    features,
    _forward,
    trunk="pairformer_module",
    denoiser="structure_module.score_model",
    confidence="confidence_module",
    autocast=True,
    tf32=False,
)
