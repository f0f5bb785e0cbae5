"""The packages that some suites need. None is a dependency, so each is imported when asked for."""

import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterable
from typing import Any
from unittest import mock

from torch import nn

CUEQUIVARIANCE = ("cuequivariance_torch", "cuequivariance_ops_torch")

_UNUSED = {
    "boltz": (
        *("einx", "rdkit", "rdkit.Chem", "torchmetrics", "pytorch_lightning"),
        *("pytorch_lightning.utilities.exceptions", "pytorch_lightning.utilities.types"),
    ),
    "protenix": ("optree", "rdkit", "rdkit.Chem"),
    "openfold3": ("biotite", "biotite.structure", "gemmi"),
}
"""What each folding model imports on the way to its forward pass, which can do without it."""
_DISTRIBUTIONS = {
    **dict.fromkeys(CUEQUIVARIANCE, "cuequivariance-torch cuequivariance-ops-torch-cu13"),
    **dict.fromkeys(_UNUSED, "--no-deps -r requirements/models.txt"),
}


class _LightningModule(nn.Module):
    """Boltz's base class, where Lightning is not installed."""

    def save_hyperparameters(self, **_: object) -> None:
        pass


def imported(module: str) -> Any:
    """A folding model's package may be installed without its dependencies.

    Each absent one has a stand-in during the import, and any new use of that raises afterwards.
    """
    if (unused := _UNUSED.get(module.partition(".")[0])) is None:
        return importlib.import_module(module)
    absent = [name for name in unused if not importlib.util.find_spec(name.partition(".")[0])]
    stand_ins = {name: mock.MagicMock(name=name, __version__="0") for name in absent}
    if lightning := stand_ins.get("pytorch_lightning"):
        lightning.configure_mock(LightningModule=_LightningModule, Callback=object)
    sys.modules.update(stand_ins)
    log_level = logging.root.level
    try:
        with (
            mock.patch.dict(os.environ, LAYERNORM_TYPE="torch"),  # or Protenix compiles a kernel
            mock.patch.object(logging.root, "handlers", []),  # it also sets up the root logger
        ):
            return importlib.import_module(module)
    finally:
        logging.root.setLevel(log_level)
        for name in absent:
            mock.seal(sys.modules.pop(name))


def versions(modules: Iterable[str]) -> dict[str, str]:
    """Import each of these modules, or say how to get it."""
    found = {}
    for name in modules:
        try:
            found[name] = str(getattr(imported(name), "__version__", "unknown"))
        except (ImportError, OSError) as error:
            raise RuntimeError(
                f"this benchmark needs {name}, which cannot be imported ({error}). "
                f"Run `pip install {_DISTRIBUTIONS.get(name, name)}`."
            ) from error
    return found
