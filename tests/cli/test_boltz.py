"""`boltz predict`, from a sequence to a structure file, on the CPU: `make test-boltz`."""

import dataclasses
import importlib.util
import pickle
import sysconfig
from pathlib import Path

import pytest
import torch

from cudakern.bench.pairwise.models import randomised
from tests.cli.summaries import taken_over
from tests.fixtures.processes import ROOT, python_process

Chem, AllChem, gemmi, np, omegaconf, lightning, boltz = (
    pytest.importorskip(name, reason="needs Boltz's dependencies; run `make test-boltz`")
    for name in (
        *("rdkit.Chem", "rdkit.Chem.AllChem", "gemmi", "numpy", "omegaconf"),
        *("pytorch_lightning", "boltz.main"),
    )
)

SEQUENCE = "MKTAYIWGQHDC"
BOLTZ = Path(sysconfig.get_path("scripts"), "boltz")
RUN = "-m", "cudakern", "run"
FP32_TOLERANCE = 2e-4

# Without a GPU, Boltz turns `use_kernels` off, and its fp32 sections fall under bf16 autocast.
WITH_KERNELS_IN_FP32 = """
from boltz import main

trainer = main.Trainer
main.Trainer = lambda **options: trainer(**options | {"precision": 32})
main.Boltz2.setup = lambda self, stage: None
main.cli()
"""


def write_residues(folder):
    folder.mkdir()
    for name in boltz.const.canonical_tokens:
        letter = "A" if name == "UNK" else boltz.const.prot_token_to_letter[name]
        residue = Chem.AddHs(Chem.MolFromSequence(letter))
        assert AllChem.EmbedMolecule(residue, randomSeed=1) == 0
        residue = Chem.RemoveHs(residue)
        for atom in residue.GetAtoms():
            atom.SetProp("name", atom.GetPDBResidueInfo().GetName().strip())
        Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(residue))


def write_checkpoint(path):
    """It is narrow. The command fixes the depths: 64 Pairformer blocks and 4 MSA blocks."""
    encoder = {"atom_encoder_depth": 1, "atom_encoder_heads": 2}
    training = ("max_lr", "weight_decay", "diffusion_multiplicity", "recycling_steps")
    settings = {
        "atom_s": 32,
        "atom_z": 8,
        "token_s": 64,
        "token_z": 32,
        "num_bins": 64,
        "atom_feature_dim": 388,
        "alpha_pae": 1,
        "validate_structure": False,
        "training_args": omegaconf.DictConfig(dict.fromkeys(training, 1)),
        "validation_args": {},
        "diffusion_loss_args": {},
        "embedder_args": encoder,
        "msa_args": dataclasses.asdict(boltz.MSAModuleArgs()),
        "pairformer_args": dataclasses.asdict(boltz.PairformerArgsV2()),
        "diffusion_process_args": dataclasses.asdict(boltz.Boltz2DiffusionParams()),
        "score_model_args": {
            **encoder,
            "token_transformer_depth": 2,
            "token_transformer_heads": 4,
            "atom_decoder_depth": 1,
            "atom_decoder_heads": 2,
            "conditioning_transition_layers": 1,
        },
        "confidence_model_args": {
            "pairformer_args": {"num_blocks": 1, "num_heads": 4},
            "confidence_args": {},
        },
    }
    torch.manual_seed(0)
    with torch.no_grad():
        weights = randomised(boltz.Boltz2(**settings)).state_dict()
    version = {"pytorch-lightning_version": lightning.__version__}
    torch.save({"state_dict": weights, "hyper_parameters": settings, **version}, path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An input with its MSA, and a cache in which Boltz finds all that it would download."""
    assert not importlib.util.find_spec("cuequivariance_torch")
    folder = tmp_path_factory.mktemp("boltz")
    (folder / "cache").mkdir()
    write_residues(folder / "cache/mols")
    write_checkpoint(folder / "cache/boltz2_conf.ckpt")
    for unused in ("mols.tar", "boltz2_aff.ckpt"):
        (folder / "cache" / unused).touch()
    msa = SEQUENCE, SEQUENCE.replace("K", "R"), SEQUENCE.replace("AY", "-F")
    (folder / "msa.a3m").write_text("".join(f">{i}\n{row}\n" for i, row in enumerate(msa)))
    protein = f"{{id: A, sequence: {SEQUENCE}, msa: msa.a3m}}"
    (folder / "input.yaml").write_text(f"sequences:\n- protein: {protein}\n")
    (folder / "with_kernels.py").write_text(WITH_KERNELS_IN_FP32)
    return folder


def start(folder, out, program, *options):
    arguments = [
        *(*program, "predict", "input.yaml", "--out_dir", out),
        *("--cache", "cache", "--accelerator", "cpu", "--seed", "1", "--write_embeddings"),
        *("--recycling_steps", "1", "--sampling_steps", "10", *options),
    ]
    return python_process(arguments, folder, 600, PYTHONPATH=str(ROOT))


def predict(folder, out, program, *options):
    """The arrays in its files, and its stderr."""
    result = start(folder, out, program, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    files = out / "boltz_results_input/predictions/input"
    (chain,) = gemmi.read_structure(str(files / "input_model_0.cif"))[0]
    assert gemmi.one_letter_code([residue.name for residue in chain]) == SEQUENCE
    arrays = {"positions": np.array([atom.pos.tolist() for each in chain for atom in each])}
    for name in ("embeddings_input", "pae_input_model_0", "plddt_input_model_0"):
        arrays |= np.load(files / f"{name}.npz")
    return arrays, result.stderr


@pytest.fixture(scope="module")
def errors(folder):
    """Of each array, against Boltz alone in fp32, and relative to its standard deviation."""
    exact, _ = predict(folder, folder / "exact", ["with_kernels.py"], "--no_kernels")
    return lambda found: {
        name: float(np.sqrt(np.mean((found[name] - x) ** 2)) / x.std()) for name, x in exact.items()
    }


@pytest.fixture(scope="module")
def own_errors(folder, errors):
    """Those of the unedited command, in bf16, with no cudakern."""
    return errors(predict(folder, folder / "own", [BOLTZ], "--no_kernels")[0])


def test_the_unedited_command(folder, errors, own_errors, tmp_path):
    found, stderr = predict(folder, tmp_path, [*RUN, "boltz"])
    for name, error in errors(found).items():
        assert error <= 2 * own_errors[name], name

    counts = taken_over(stderr)
    assert (counts["PairformerLayer"], counts["PairformerNoSeqLayer"]) == (65, 4)
    assert counts["TriangleMultiplicationIncoming"] == counts["TriangleAttentionEndingNode"] == 69


def test_with_the_kernel_flag_on(folder, errors, tmp_path):
    alone = start(folder, tmp_path / "alone", ["with_kernels.py"])
    assert "No module named 'cuequivariance_torch'" in alone.stderr
    found, _ = predict(folder, tmp_path / "ours", [*RUN, "with_kernels.py"])
    assert max(errors(found).values()) < FP32_TOLERANCE


def test_one_wrong_layer_would_fail_both(folder, errors, own_errors, tmp_path):
    saved = torch.load(folder / "cache/boltz2_conf.ckpt", weights_only=False)
    saved["state_dict"]["pairformer_module.layers.30.tri_mul_in.p_out.weight"].zero_()
    torch.save(saved, tmp_path / "wrong.ckpt")
    options = "--checkpoint", tmp_path / "wrong.ckpt"
    wrong = errors(predict(folder, tmp_path, [*RUN, "with_kernels.py"], *options)[0])
    assert min(wrong.values()) > FP32_TOLERANCE and wrong["z"] > 2 * own_errors["z"]
