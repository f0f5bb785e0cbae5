"""The cost model of the portable skeleton, for every family that runs on it.

It is worked out from the cards' data sheets, and not fitted. It need only put the tiles in order
for a race.
"""

import math

from cudakern.selection.devices import Device
from cudakern.selection.registry import Variant

_LAUNCH_US = 5
_REDUCE_US = 3
_LATENCY_US = 0.8  # of a copy
_STORE_US = 1e-4  # for each output of a tile
_STEP_BYTES = 128
# An SM's 16-bit products a microsecond by mma.sync, by compute capability. New cards get the last.
_PRODUCTS = {80: 1.4e6, 86: 0.8e6, 89: 0.65e6, 90: 1.8e6}


def products_per_us(device: Device) -> float:
    """Of one SM."""
    return _PRODUCTS[max(known for known in _PRODUCTS if known <= device.capability)]


def is_multistage(variant: Variant) -> bool:
    return variant.schedule == "multistage"


def estimate(
    variant: Variant, sizes: tuple[int, int, int, int], split: int, moved: float, device: Device
) -> float:
    """Microseconds for a product of `sizes` (batch, M, N, K) that moves `moved` bytes at least."""
    batch, m, n, k = sizes
    tile_m, tile_n, tile_k = variant.tile
    stage_steps = variant.shared_bytes / variant.stages / (tile_m + tile_n) / _STEP_BYTES
    steps = math.ceil(k / tile_k / split) * stage_steps
    tiles = batch * math.ceil(m / tile_m) * math.ceil(n / tile_n) * split
    turns = max(1, math.ceil(tiles / device.sm_count))  # of the busiest SM
    together = min(turns, device.shared_bytes_per_block // variant.shared_bytes, 3)

    memory_bytes_per_us = device.bytes_per_second / 1e6
    loaded = (min(m, tile_m) + min(n, tile_n)) * _STEP_BYTES
    step_us = math.hypot(
        tile_m * tile_n * _STEP_BYTES / 2 / products_per_us(device),
        loaded * min(tiles, device.sm_count) / (3 * memory_bytes_per_us),  # through L2
        _LATENCY_US / ((variant.stages - 1) * stage_steps * together),
    )
    # Blocks that share an SM hide each other's start and end.
    ends_us = (_LATENCY_US + tile_m * tile_n * _STORE_US) / math.sqrt(together)
    busy_us = math.hypot(turns * (steps * step_us + ends_us), 1.3 * moved / memory_bytes_per_us)
    partial_bytes = 4 * split * batch * m * n
    reduce_us = (split > 1) * (_REDUCE_US + 1.5 * partial_bytes / memory_bytes_per_us)
    return _LAUNCH_US + busy_us + reduce_us
