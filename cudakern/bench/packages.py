"""The packages that some suites need. None is a dependency, so each is imported when asked for."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from typing import Any
from unittest import mock

CUEQUIVARIANCE = ("cuequivariance_torch", "cuequivariance_ops_torch")

_FOLDING = ("boltz", "protenix", "openfold3")
_CHEMISTRY = ("biotite", "biotite.structure", "gemmi", "optree", "rdkit", "rdkit.Chem")
"""Those import these on the way to their blocks, which use none of them."""
_DISTRIBUTIONS = {
    **dict.fromkeys(CUEQUIVARIANCE, "cuequivariance-torch cuequivariance-ops-torch-cu13"),
    **dict.fromkeys(_FOLDING, "--no-deps -r requirements/models.txt"),
}


def imported(module: str) -> Any:
    """A folding model's package may be installed without its chemistry libraries."""
    if module.partition(".")[0] not in _FOLDING:
        return importlib.import_module(module)
    absent = [name for name in _CHEMISTRY if not importlib.util.find_spec(name.partition(".")[0])]
    sys.modules.update({name: mock.MagicMock(__version__="0") for name in absent})
    try:
        with mock.patch.dict(os.environ, LAYERNORM_TYPE="torch"):  # or Protenix compiles a kernel
            return importlib.import_module(module)
    finally:
        for name in absent:
            del sys.modules[name]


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
