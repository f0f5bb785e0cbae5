"""GPUs, present or described. Selection works the same on both."""

from __future__ import annotations

import dataclasses
import functools

from cudakern import native


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    capability: int
    """90 for compute capability 9.0."""
    sm_count: int
    shared_bytes_per_block: int
    l2_bytes: int
    bytes_per_second: int
    """The memory bus at its peak."""
    ordinal: int = -1
    """Its CUDA index, or -1 if it is only described."""

    @functools.cached_property
    def handle(self) -> native.core.Device:
        return native.core.Device(*dataclasses.astuple(self))


DESCRIBED = {
    "H100": Device("NVIDIA H100 80GB HBM3", 90, 132, 227 << 10, 50 << 20, 3352 * 10**9),
    "H200": Device("NVIDIA H200", 90, 132, 227 << 10, 60 << 20, 4814 * 10**9),
    "A100": Device("NVIDIA A100-SXM4-80GB", 80, 108, 163 << 10, 40 << 20, 2039 * 10**9),
}


def described(name: str) -> Device:
    if name not in DESCRIBED:
        raise ValueError(f"gpu is {name!r}; the described GPUs are {', '.join(DESCRIBED)}")
    return DESCRIBED[name]


@functools.cache
def present(ordinal: int) -> Device:
    native.build()
    found = native.core.query_device(ordinal)
    return Device(
        found.name,
        found.capability,
        found.sm_count,
        found.shared_bytes_per_block,
        found.l2_bytes,
        found.bytes_per_second,
        ordinal,
    )
