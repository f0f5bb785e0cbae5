"""What the tests of OpenFold3's and Protenix's commands share: an input, and reading a result."""

import contextlib
import mmap
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from tests.fixtures.processes import ROOT, python_process

np, pdbx = (
    pytest.importorskip(name, reason="needs the program's dependencies; see docs/predicting.md")
    for name in ("numpy", "biotite.structure.io.pdbx")
)

SEQUENCE = "MKTAYIWGQHDCLSEVNPRF"  # at 16 tokens or fewer, the models ignore some kernel flags
LIGAND = "CC(=O)N"  # over 25 tokens, `cdist` puts rounding noise on the diagonal of Protenix's PAE
MSA = "".join(
    f">{index}\n{row}\n"
    for index, row in enumerate(
        (SEQUENCE, SEQUENCE.replace("K", "R"), SEQUENCE.replace("AY", "-F"))
    )
)
RUN = "-m", "cudakern", "run"

Arrays = dict[str, Any]


def command(name: str) -> Path:
    return Path(sysconfig.get_path("scripts"), name)


def python(folder: Path, *arguments: str | Path, **variables: str) -> str:
    """Its stderr. Both programs log a failed prediction there, and still exit with 0."""
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""} | variables
    result = python_process(arguments, folder, 900, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stderr


def atoms_in(path: Path) -> Arrays:
    atoms = pdbx.get_structure(pdbx.CIFFile.read(path), model=1, extra_fields=["b_factor"])
    return {"positions": atoms.coord, "plddt": atoms.b_factor}


def largest_errors(found: Arrays, exact: Arrays) -> dict[str, float]:
    return {name: float(np.abs(np.subtract(found[name], x)).max()) for name, x in exact.items()}


@contextlib.contextmanager
def zeroed(checkpoint: Path, name: str) -> Iterator[None]:
    """One of its weights, in the file itself, since a copy would take 1.5 GB."""
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        saved = torch.load(checkpoint, mmap=True)
    weight = saved.get("model", saved)[name]
    original = weight.clone()
    weight.zero_()
    try:
        yield
    finally:
        weight.copy_(original)
