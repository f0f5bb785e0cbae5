"""The other array libraries, each on one device."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU

LIBRARIES = [
    "numpy",
    "jax-cpu",
    pytest.param("cupy", marks=pytest.mark.gpu),
    pytest.param("jax-cuda", marks=pytest.mark.gpu),
]


class Library(NamedTuple):
    name: str
    device: str
    put: Callable
    """Copies a NumPy array."""


def library_named(name):
    if name == "numpy":
        return Library(name, "cpu", np.array)
    if name == "cupy":
        return Library(name, "cuda", pytest.importorskip("cupy").array)
    jax, device = pytest.importorskip("jax"), name.removeprefix("jax-")
    try:
        where = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip(f"this JAX has no {device} backend")
    return Library(name, device, lambda array: jax.device_put(array, where))


def address(array):
    """As the array's own library tells it."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.data.ptr if hasattr(array, "data") else array.unsafe_buffer_pointer()


def to_torch(array):
    return torch.from_dlpack(array)


class Bare:
    """Speaks DLPack, and nothing else."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()
