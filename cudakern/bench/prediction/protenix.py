"""Protenix's default model, as `protenix pred` runs it, but with PyTorch's layer norm."""

import contextlib
import importlib.util
import io
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from cudakern.bench import cublas
from cudakern.bench.packages import imported
from cudakern.bench.prediction.chain import ATOMS_PER_RESIDUE, TEMPLATES, Chain
from cudakern.bench.prediction.program import (
    Features,
    Prediction,
    Program,
    at_most,
    with_random_weights,
)

_INITIALISERS = "protenix.model.triangular.layers", "protenix.model.modules.primitives"
_RESIDUE_TYPES, _GAP, _ELEMENTS = 32, 31, 128
# Above these lengths, the command leaves autocast on in these stages.
_LONGEST_IN_FP32 = {"confidence_head": 2560, "sample_diffusion": 3840}


def build(depth: int | None = None) -> nn.Module:
    model, configs = imported("protenix.model.protenix").Protenix, _configs()
    parts, denoiser = configs.model, configs.model.diffusion_module
    for stack in (
        *(parts.template_embedder, parts.msa_module, parts.pairformer, parts.confidence_head),
        *(denoiser.atom_encoder, denoiser.transformer, denoiser.atom_decoder),
    ):
        stack.n_blocks = at_most(depth, stack.n_blocks)
    # The constructor prints, and turns TF32 on for the whole process.
    with contextlib.redirect_stdout(io.StringIO()), cublas.tf32(True):
        return with_random_weights(lambda: model(configs), *_INITIALISERS)


def _configs() -> Any:
    """Protenix installs these as a package of their own, named `configs`."""
    defaults = {
        **imported("configs.configs_base").configs,
        "data": imported("configs.configs_data").data_configs,
        **imported("configs.configs_inference").inference_configs,
    }
    parse = imported("protenix.config.config").parse_configs
    configs = parse(defaults, fill_required_with_null=True)
    configs.update(imported("configs.configs_model_type").model_configs[configs.model_name])
    if not importlib.util.find_spec("optree"):  # its chunked layers need that
        configs.infer_setting.update(chunk_size=None, dynamic_chunk_size=False)
    return configs


def features(n: int, sequences: int, device: str, seed: int = 0) -> Features:
    chain, atoms = Chain.random(n, sequences, device, seed), n * ATOMS_PER_RESIDUE
    found = chain.features(_RESIDUE_TYPES, _ELEMENTS)
    with torch.device(device):
        place_in_residue = torch.arange(atoms) % ATOMS_PER_RESIDUE
        return found | {
            "restype": F.one_hot(chain.msa[0], _RESIDUE_TYPES).float(),
            "token_bonds": torch.zeros(n, n),
            "has_frame": torch.ones(n, dtype=torch.long),
            "msa": chain.msa,
            "ref_mask": torch.ones(atoms, dtype=torch.long),
            "is_ligand": torch.zeros(atoms, dtype=torch.long),
            "atom_to_token_idx": chain.residue_of_atom,
            "atom_to_tokatom_idx": place_in_residue,
            "distogram_rep_atom_mask": (place_in_residue == 1).long(),
            "template_aatype": torch.full((TEMPLATES, n), _GAP),
            "template_distogram": torch.zeros(TEMPLATES, n, n, 39),
            "template_unit_vector": torch.zeros(TEMPLATES, n, n, 3),
            "template_pseudo_beta_mask": torch.zeros(TEMPLATES, n, n),
            "template_backbone_frame_mask": torch.zeros(TEMPLATES, n, n),
        }


def _forward(
    model: Any, features: Features, kernels: bool, passes: int, steps: int, samples: int
) -> Prediction:
    configs, run_trunk, trunk_outputs = model.configs, model.get_pairformer_output, []
    model.N_cycle = passes
    configs.sample_diffusion.update(N_step=steps, N_sample=samples)
    kind = "cuequivariance" if kernels else "torch"
    configs.update(triangle_attention=kind, triangle_multiplicative=kind)
    for stage, longest in _LONGEST_IN_FP32.items():
        configs.skip_amp[stage] = len(features["restype"]) <= longest

    def run_and_keep_trunk(**arguments: Any) -> Any:
        trunk_outputs.extend(run_trunk(**arguments))
        return trunk_outputs

    with mock.patch.object(model, "get_pairformer_output", run_and_keep_trunk):
        found, _, _ = model(features, None, None, mode="inference")
    _, s, z = trunk_outputs
    return Prediction(s, z, found["coordinate"])


PROGRAM = Program(
    build,
    features,
    _forward,
    trunk="pairformer_stack",
    denoiser="diffusion_module",
    confidence="confidence_head",
    autocast=True,
    tf32=True,
    grad_mode=torch.no_grad,
)
