"""`protenix pred`, from a sequence and a ligand to a structure file, on the CPU."""

import importlib.util
import json
import pickle
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.cli.predictions import (
    LIGAND,
    MSA,
    RUN,
    SEQUENCE,
    Arrays,
    atoms_in,
    command,
    largest_errors,
    np,
    pdbx,
    python,
    zeroed,
)
from tests.cli.summaries import taken_over

_, info, rdkit, sequence = (
    pytest.importorskip(name, reason="needs Protenix; see docs/predicting.md")
    for name in (
        "protenix",
        "biotite.structure.info",
        "biotite.interface.rdkit",
        "biotite.sequence",
    )
)

TOLERANCE = 0.015  # the confidences are written with two decimals
CHECKPOINT = "checkpoint/protenix_base_default_v1.0.0.pt"
NO_KERNELS = "--trimul_kernel", "torch", "--triatt_kernel", "torch"

# In a process of its own, since Protenix reads its variables on import.
WRITE_CHECKPOINT = """
import torch
from cudakern.bench.pairwise.models import randomised
from protenix.model.modules import primitives
from protenix.model.triangular import layers
from runner import batch_inference, inference

def save(runner):
    with torch.no_grad():
        weights = randomised(runner.model).state_dict()
    torch.save({"model": weights}, f"checkpoint/{runner.configs.model_name}.pt")

torch.manual_seed(0)
layers.trunc_normal_init_ = primitives.trunc_normal_init_ = lambda *_, **__: None  # slow
batch_inference.download_inference_cache = lambda configs: None
inference.InferenceRunner.load_checkpoint = save
batch_inference.get_default_runner()
"""


def write_residues(folder: Path) -> None:
    """Those of the sequence, from biotite's copy of the Chemical Component Dictionary."""
    components, molecules = pdbx.CIFFile(), {}
    for name in map(sequence.ProteinSequence.convert_letter_1to3, SEQUENCE):
        components[name] = pdbx.CIFBlock()
        for category in ("chem_comp", "chem_comp_atom", "chem_comp_bond"):
            columns = info.get_from_ccd(category, name).items()
            components[name][category] = pdbx.CIFCategory({x: y.as_array(str) for x, y in columns})
        atoms = info.residue(name)
        molecule = molecules[name] = rdkit.to_mol(atoms)
        molecule.atom_map = {str(atom): index for index, atom in enumerate(atoms.atom_name)}
        molecule.ref_conf_id, molecule.ref_mask = 0, np.ones(len(atoms), bool)
    components.write(folder / "components.cif")
    (folder / "components.cif.rdkit_mol.pkl").write_bytes(pickle.dumps(molecules))


def variables(folder: Path) -> dict[str, str]:
    return {"PROTENIX_ROOT_DIR": str(folder), "LAYERNORM_TYPE": "torch"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """An input with its MSA, and all that Protenix would download."""
    assert not any(map(importlib.util.find_spec, ("cuequivariance_torch", "deepspeed", "triton")))
    folder = tmp_path_factory.mktemp("protenix")
    for name in ("common", "checkpoint"):
        (folder / name).mkdir()
    write_residues(folder / "common")
    for unused in ("obsolete_release_date.csv", "clusters-by-entity-40.txt"):
        (folder / "common" / unused).touch()
    python(folder, "-c", WRITE_CHECKPOINT, **variables(folder))
    (folder / "msa.a3m").write_text(MSA)
    protein = {"sequence": SEQUENCE, "count": 1, "unpairedMsaPath": str(folder / "msa.a3m")}
    chains = [{"proteinChain": protein}, {"ligand": {"ligand": LIGAND, "count": 1}}]
    (folder / "input.json").write_text(json.dumps([{"name": "input", "sequences": chains}]))
    yield folder
    (folder / CHECKPOINT).unlink()


def start(folder: Path, out: Path, launcher: tuple[str, ...], *options: str) -> str:
    return python(
        folder,
        *(*launcher, command("protenix"), "pred", "--input", "input.json", "--out_dir", out),
        *(
            "--cycle",
            "2",
            "--step",
            "5",
            "--sample",
            "2",
            "--need_atom_confidence",
            "true",
            *options,
        ),
        **variables(folder),
    )


def arrays_in(out: Path, stderr: str) -> Arrays:
    files = out / "input/seed_101/predictions"
    assert (files / "input_sample_0.cif").exists(), stderr
    confidences = json.loads((files / "input_full_data_sample_0.json").read_text())
    return atoms_in(files / "input_sample_0.cif") | {
        x: confidences[x] for x in ("token_pair_pae", "token_pair_pde")
    }


@pytest.fixture(scope="module")
def exact(folder: Path) -> Arrays:
    """With no cudakern."""
    return arrays_in(folder / "exact", start(folder, folder / "exact", (), *NO_KERNELS))


def test_the_unedited_command(folder: Path, exact: Arrays, tmp_path: Path) -> None:
    stderr = start(folder, tmp_path, RUN)
    assert "Triangle_attention kernel: cuequivariance" in stderr
    errors = largest_errors(arrays_in(tmp_path, stderr), exact)
    assert max(errors.values()) < TOLERANCE, errors

    counts = taken_over(stderr)
    assert (counts["PairformerBlock"], counts["TriangleAttention"]) == (58, 116)
    assert (counts["AttentionPairBias"], counts["DiffusionModule"]) == (85, 1)
    assert "cudakern: left " not in stderr


def test_one_wrong_layer_would_fail(folder: Path, exact: Arrays, tmp_path: Path) -> None:
    with zeroed(folder / CHECKPOINT, "pairformer_stack.blocks.30.tri_mul_in.linear_z.weight"):
        stderr = start(folder, tmp_path, RUN)
    errors = largest_errors(arrays_in(tmp_path, stderr), exact)
    assert errors["positions"] > TOLERANCE and errors["token_pair_pae"] > TOLERANCE, errors
