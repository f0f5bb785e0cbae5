"""cuDNN's switches. It keeps the first plan that it makes for a problem, searched for or not."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch


def at_its_best(tf32: bool = False) -> AbstractContextManager[None]:
    """For a peer: it times its algorithms on each new problem."""
    return _switches(True, tf32)


def as_reference() -> AbstractContextManager[None]:
    """For a result in a wider dtype, which is made once: no search, and no TF32."""
    return _switches(False, False)


def unused() -> AbstractContextManager[None]:
    """For one step of a whole model, where making cuDNN's plans takes longer than doing without."""
    return _switches(False, False, enabled=False)


@contextlib.contextmanager
def _switches(benchmark: bool, tf32: bool, enabled: bool = True) -> Iterator[None]:
    backend = torch.backends.cudnn
    before = backend.benchmark, backend.allow_tf32, backend.enabled
    backend.benchmark, backend.allow_tf32, backend.enabled = benchmark, tf32, enabled
    try:
        yield
    finally:
        backend.benchmark, backend.allow_tf32, backend.enabled = before
