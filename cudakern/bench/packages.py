"""The packages that some suites need. None is a dependency, so each is imported when asked for."""

import importlib
from collections.abc import Iterable

CUEQUIVARIANCE = ("cuequivariance_torch", "cuequivariance_ops_torch")

_DISTRIBUTIONS = {
    **dict.fromkeys(CUEQUIVARIANCE, "cuequivariance-torch cuequivariance-ops-torch-cu13"),
    **dict.fromkeys(("boltz", "protenix", "openfold3"), "--no-deps -r requirements/models.txt"),
}


def versions(modules: Iterable[str]) -> dict[str, str]:
    """Import each of these modules, or say how to get it."""
    found = {}
    for name in modules:
        try:
            found[name] = str(getattr(importlib.import_module(name), "__version__", "unknown"))
        except (ImportError, OSError) as error:
            raise RuntimeError(
                f"this benchmark needs {name}, which cannot be imported ({error}). "
                f"Run `pip install {_DISTRIBUTIONS.get(name, name)}`."
            ) from error
    return found
