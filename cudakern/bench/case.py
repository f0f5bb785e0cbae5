"""One row of a benchmark. The drivers know nothing else of an op family."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Case:
    label: str
    ours: Callable[..., Tensor]
    peer: Callable[..., Tensor]
    """PyTorch's way, on the same arguments. On float64 copies it is also the reference."""
    make_inputs: Callable[[str], tuple[Tensor, ...]]
    """Fresh random arguments on a device."""
    flops: int
    moved_bytes: int
    """Each input read once and the output written once."""
