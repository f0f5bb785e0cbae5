"""`run_openfold predict`, from a sequence and a ligand to a structure file, on the CPU."""

import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from cudakern.bench.pairwise.models import randomised
from tests.cli.predictions import (
    LIGAND,
    MSA,
    RUN,
    SEQUENCE,
    Arrays,
    atoms_in,
    command,
    largest_errors,
    python,
    zeroed,
)
from tests.cli.summaries import taken_over

runners = pytest.importorskip("openfold3.entry_points.experiment_runner")
project = pytest.importorskip("openfold3.projects.of3_all_atom.project_entry")
model = pytest.importorskip("openfold3.projects.of3_all_atom.model")

TOLERANCE = 2e-3  # in angstroms, and in points of pLDDT
NO_KERNELS = {"use_triton_triangle_kernels": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """A query with its MSA, and random weights for the whole model."""
    assert not any(map(importlib.util.find_spec, ("cuequivariance_torch", "deepspeed", "triton")))
    folder = tmp_path_factory.mktemp("openfold3")
    config = project.OF3ProjectEntry().get_model_config_with_presets(["predict"])
    torch.manual_seed(0)
    with runners.skip_random_init(), torch.no_grad():
        torch.save(randomised(model.OpenFold3(config)).state_dict(), folder / "random.pt")
    (folder / "colabfold_main.a3m").write_text(MSA)
    protein = {"sequence": SEQUENCE, "main_msa_file_paths": ["colabfold_main.a3m"]}
    chains = [
        {"molecule_type": "protein", "chain_ids": "A", **protein},
        {"molecule_type": "ligand", "chain_ids": "B", "smiles": LIGAND},
    ]
    (folder / "query.json").write_text(json.dumps({"queries": {"query": {"chains": chains}}}))
    yield folder
    (folder / "random.pt").unlink()


def start(folder: Path, out: Path, launcher: tuple[str, ...], flags: dict[str, bool]) -> str:
    custom = {
        "settings": {"memory": {"eval": flags}},
        "architecture": {"shared": {"num_recycles": 1, "diffusion": {"no_full_rollout_steps": 5}}},
    }
    settings = {
        "pl_trainer_args": {"accelerator": "cpu"},
        "data_module_args": {"num_workers": 1},  # with none, no two runs agree
        "model_update": {"presets": ["predict"], "custom": custom},
        "output_writer_settings": {"full_confidence_output_dtype": "float32"},
    }
    out.mkdir(exist_ok=True)
    (out / "runner.yml").write_text(json.dumps(settings))
    return python(
        folder,
        *(*launcher, command("run_openfold"), "predict", "--query-json", "query.json"),
        *("--inference-ckpt-path", "random.pt", "--runner-yaml", out / "runner.yml"),
        *("--use-msa-server", "false", "--use-templates", "false"),
        *("--num-diffusion-samples", "2", "--output-dir", out),
        OPENFOLD_CACHE=str(folder / "cache"),
        WANDB_MODE="disabled",
    )


def arrays_in(out: Path, stderr: str) -> Arrays:
    prefix = out / "query/seed_42/query_seed_42_sample_2"
    assert Path(f"{prefix}_model.cif").exists(), stderr
    confidences = json.loads(Path(f"{prefix}_confidences.json").read_text())
    return atoms_in(Path(f"{prefix}_model.cif")) | {
        x: confidences[x] for x in ("plddt", "pae", "pde")
    }


@pytest.fixture(scope="module")
def exact(folder: Path) -> Arrays:
    """With no cudakern."""
    return arrays_in(folder / "exact", start(folder, folder / "exact", (), NO_KERNELS))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({}, id="triton-by-default"),
        pytest.param(NO_KERNELS | {"use_cueq_triangle_kernels": True}, id="cuequivariance"),
        pytest.param(NO_KERNELS | {"use_deepspeed_evo_attention": True}, id="deepspeed"),
    ],
)
def test_the_unedited_command(
    folder: Path, exact: Arrays, flags: dict[str, bool], tmp_path: Path
) -> None:
    stderr = start(folder, tmp_path, RUN, flags)
    errors = largest_errors(arrays_in(tmp_path, stderr), exact)
    assert max(errors.values()) < TOLERANCE, errors

    counts = taken_over(stderr)
    assert (counts["PairFormerBlock"], counts["TemplatePairBlock"]) == (52, 2)
    assert (counts["TriangleAttention"], counts["DiffusionAttentionPairBias"]) == (116, 24)
    assert "cudakern: left" not in stderr


def test_one_wrong_layer_would_fail(folder: Path, exact: Arrays, tmp_path: Path) -> None:
    name = "pairformer_stack.blocks.30.pair_stack.tri_mul_in.linear_z.weight"
    with zeroed(folder / "random.pt", name):
        stderr = start(folder, tmp_path, RUN, {})
    errors = largest_errors(arrays_in(tmp_path, stderr), exact)
    assert min(errors.values()) > TOLERANCE, errors
