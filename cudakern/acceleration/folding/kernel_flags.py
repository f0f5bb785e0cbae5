"""The models' arguments that choose a kernel or a chunk size, and the packages that they need."""

import functools
import importlib.util
import sys
from typing import Any

from cudakern.compat import constant_in_graphs

CUEQUIVARIANCE = "cuequivariance_torch cuequivariance_ops_torch"

_SWITCHES = {
    "use_kernels": CUEQUIVARIANCE,
    "use_cueq_triangle_kernels": CUEQUIVARIANCE,
    "use_cuequivariance_attention": CUEQUIVARIANCE,
    "use_deepspeed_evo_attention": "deepspeed",
    "use_memory_efficient_kernel": "attn_core_inplace_cuda",
    "use_trifast": "trifast",
    "use_triton_triangle_kernels": "triton",
}
_CHOICE = "triangle_attention"  # Protenix's
_CHOICES = {"cuequivariance": CUEQUIVARIANCE, "deepspeed": "deepspeed", "triattention": "triton"}

FLAGS = (
    *(*_SWITCHES, _CHOICE, "triangle_multiplicative", "use_cuequivariance_multiplicative_update"),
    *("use_cuequiv_mul", "use_cuequiv_attn", "use_lma", "use_high_precision_attention"),
    *("chunk_size", "chunk_size_tri_attn", "_attn_chunk_size", "inplace_safe"),
)
"""Any convention accepts these, since they change only how a result is computed."""


@constant_in_graphs
def is_installed(packages: str) -> bool:
    return all(sys.modules.get(name) or _is_found(name) for name in packages.split())


@functools.cache
def _is_found(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def turned_off(given: dict[str, Any]) -> dict[str, Any]:
    """New values for the flags that would make the model import a package that is not installed."""
    absent = [name for name, packages in _asked(given) if not is_installed(packages)]
    return {name: "torch" if name == _CHOICE else False for name in absent}


def _asked(given: dict[str, Any]) -> list[tuple[str, str]]:
    asked = [(name, packages) for name, packages in _SWITCHES.items() if given.get(name)]
    choice = given.get(_CHOICE, "")
    return [*asked, (_CHOICE, _CHOICES[choice])] if choice in _CHOICES else asked
