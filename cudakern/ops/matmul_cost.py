"""The matmul family's cost model: count what a candidate does, then price the counts.

`price` uses arithmetic alone, so tools/fit_cost.py can run it on arrays to fit `FITTED`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cudakern.ops import multistage_cost
from cudakern.selection.devices import Device
from cudakern.selection.registry import Traits, Variant


class Counts(NamedTuple):
    """A step is 128 bytes of K, which take the tensor cores as long in any dtype.

    Unless said, the counts are those of one block."""

    steps: float
    """Of one tile, or of one split of it."""
    waves: float
    """The tiles of the busiest block."""
    busy: float
    """The share of the SMs that work."""
    tile_area: float
    stored_area: float
    """The part of a tile that lies inside the output."""
    operand_rows: float
    """That the tensor cores read from shared memory in a step."""
    loaded_rows: float
    """That arrive in shared memory in a step."""
    l2_rows: float
    """Those of them that this block fetches itself."""
    stage_steps: float
    stages: float
    pingpong: float
    solo: float
    direct: float
    """1 if the epilogue stores the output from registers, and not by TMA."""
    transposed: float
    """1 if it stores the tile's columns, which are short."""
    split: float
    """1 if a reduction follows."""
    partial_megabytes: float
    """Of the whole launch."""
    memory_us: float
    """The whole problem's bytes at the memory's peak."""
    other_us: float = 0
    """Of passes before and after, which have no price to fit."""


class Prices(NamedTuple):
    """Microseconds, or nanoseconds where the name says so."""

    launch: float
    multiply_ns: float
    throttle: float
    operand_row_ns: float
    solo_stage_ns: float
    loaded_row_ns: float
    l2_row_ns: float
    latency_ns: float
    tile: float
    store_ns: float
    transposed_store_ns: float
    hidden_store: float
    reduce: float
    partial_megabyte: float
    memory: float
    step_sharpness: float
    sharpness: float


# The sweep has only plain 16-bit products, so these are guesses, which a race corrects.
_DIRECT_STORE_PENALTY = 2
_FUSION_STORES = {"activation": 2, "residual": 2, "kept": 1}  # each costs as much as this many
_PROMOTION_PENALTY = 0.1
_TRANSPOSITION_ROWS = 144  # a warpgroup transposes a stage of B in the time of this many of A
_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int32": 4}  # others have 1

FITTED = Prices(
    launch=2.25,
    multiply_ns=0.0147,
    throttle=0.295,
    operand_row_ns=0.463,
    solo_stage_ns=59.0,
    loaded_row_ns=0.75,
    l2_row_ns=0.926,
    latency_ns=819.0,
    tile=0.481,
    store_ns=0.0349,
    transposed_store_ns=0.0157,
    hidden_store=0.421,
    reduce=2.05,
    partial_megabyte=0.538,
    memory=1.15,
    step_sharpness=4.52,
    sharpness=2.89,
)


def estimate(
    variant: Variant, arguments: Mapping[str, int], traits: Traits, device: Device
) -> float:
    if multistage_cost.is_multistage(variant):
        batch, m, n, k = _sizes(traits)
        sizes, split = (batch, m, n * (1 + ("up" in traits)), k), arguments["split"]
        product = multistage_cost.estimate(variant, sizes, split, _moved(traits), device)
        return product + _packing(variant, arguments, traits, device)
    if variant.architecture == "portable":
        return _simt(variant, traits, device)
    return price(count(variant, arguments, traits, device), FITTED)


def count(variant: Variant, arguments: Mapping[str, int], traits: Traits, device: Device) -> Counts:
    batch, m, n, k = _sizes(traits)
    in_bytes, out_bytes = _element_bytes(traits)
    halves = 2 if "up" in traits else 1
    terms = 2 if "tf32x3" in variant.name else 1
    tile_m, tile_n, tile_k = variant.tile
    cluster_m, cluster_n = arguments["cluster_m"], arguments["cluster_n"]
    swap, split = arguments.get("swap", 0), arguments.get("split", 1)
    m, n = (n, m) if swap else (m, halves * n)
    cluster = cluster_m * cluster_n
    tile_rows = batch * ceil_div(m, tile_m * cluster_m)
    if traits.get("groups") == "m":  # a group's last tile is half full, on average
        tile_rows = max(tile_rows, batch * m // (tile_m * cluster_m) + batch // 2)
    items = tile_rows * ceil_div(n, tile_n * cluster_n) * split
    # As resident_clusters() in csrc/matmul/tiles.cpp.
    resident = max(1, (device.sm_count * 10 // 11 if cluster == 4 else device.sm_count) // cluster)
    waves = ceil_div(items, resident)
    rows, columns = min(m, tile_m), min(n, tile_n)
    by_tma = split == 1 and out_bytes == 2 and traits["out"] != "strided"
    stores = 1 + sum([cost for part, cost in _FUSION_STORES.items() if part in traits])
    stage_steps = tile_k * in_bytes / 128
    products = 2 * terms - 1 + ("_fp8_" in variant.name) * _PROMOTION_PENALTY
    warpgroups = 2 if variant.schedule == "coop" else 1
    transposition = arguments.get("transpose", 0) * _TRANSPOSITION_ROWS / warpgroups
    return Counts(
        ceil_div(k, tile_k * split) * stage_steps,
        waves,
        items * cluster / (waves * device.sm_count),
        (tile_m * products + transposition) * tile_n,
        rows * columns / halves * (stores if split == 1 else 1),
        tile_m / 64 * (64 + tile_n * products),
        rows + columns * terms,
        rows / cluster_n + columns * terms / cluster_m,
        stage_steps,
        variant.stages,
        variant.schedule == "pingpong",
        variant.schedule == "solo",
        split == 1 and not by_tma,
        by_tma and traits["out"] != ("rows", "columns")[swap],
        split > 1,
        (split > 1) * split * batch * m * n * 4e-6,
        1e6 * _moved(traits) / device.bytes_per_second,
        _packing(variant, arguments, traits, device),
    )


def price(c: Counts, p: Prices) -> float:
    # A step takes as long as the slowest of: the tensor cores, which slow down as the card nears
    # its power limit; the SM's port; its share of L2; and the round trip that the stages must hide.
    clock = 1 + c.busy * p.throttle
    step_ns = _soft_max(
        p.step_sharpness,
        c.tile_area * p.multiply_ns * clock,
        c.operand_rows * p.operand_row_ns + c.solo * p.solo_stage_ns / c.stage_steps,
        c.loaded_rows * p.loaded_row_ns,
        c.l2_rows * c.busy * p.l2_row_ns,
        p.latency_ns / ((c.stages - 1) * c.stage_steps),
    )
    main_loop = c.steps * step_ns / 1e3
    store_ns = (
        p.store_ns * (1 + c.direct * _DIRECT_STORE_PENALTY) + c.transposed * p.transposed_store_ns
    )
    epilogue = p.tile + c.stored_area * store_ns / 1e3

    # In ping-pong, all epilogues but the last run beside the other warpgroup's main loop.
    overlapped = _soft_max(p.sharpness, main_loop, epilogue / 2) + p.hidden_store * epilogue
    each = c.pingpong * overlapped + (1 - c.pingpong) * (main_loop + epilogue)
    memory = c.memory_us * p.memory
    body = _soft_max(p.sharpness, (c.waves - 1) * each + main_loop, memory) + epilogue
    reduction = c.split * p.reduce + c.partial_megabytes * p.partial_megabyte
    return p.launch + body + reduction + c.other_us


def _soft_max(sharpness: float, *times: float) -> float:
    """Two limits that are near each other cost more than either."""
    total: float = sum([time**sharpness for time in times]) ** (1 / sharpness)
    return total


def _packing(
    variant: Variant, arguments: Mapping[str, int], traits: Traits, device: Device
) -> float:
    """Roughly as csrc/matmul/wgmma.cpp decides it. It weighs on `swap`, and against SIMT."""
    if arguments.get("transpose"):
        return 0
    batch, m, n, k = _sizes(traits)
    size, _ = _element_bytes(traits)

    def is_packed(name: str) -> bool:
        is_first = name == "ab"[arguments.get("swap", 0)] and variant.architecture == "sm90"
        if "tf32x3" in variant.name and not is_first:
            return True
        return traits[name] == "strided" or (
            traits[name] == "mn-major" and (size == 1 or (size == 4 and not is_first))
        )

    operands = (m, "a"), (n, "b"), (n, "up")
    packed = [rows for rows, name in operands if name in traits and is_packed(name)]
    return sum([2 + 2.5e6 * batch * rows * k * size / device.bytes_per_second for rows in packed])


def _simt(variant: Variant, traits: Traits, device: Device) -> float:
    """Rough: a block's time for one element of K, two blocks an SM, and no fit."""
    batch, m, n, k = _sizes(traits)
    tile_m, tile_n, tile_k = variant.tile
    tiles = batch * ceil_div(m, tile_m) * ceil_div(n, tile_n) * (1 + ("up" in traits))
    busy = max(1, tiles / (2 * device.sm_count)) * (0.5 + ceil_div(k, tile_k) * tile_k * 0.06)
    return 3 + math.hypot(busy, 1.3e6 * _moved(traits) / device.bytes_per_second)


def _element_bytes(traits: Traits) -> list[int]:
    """Of the inputs, and of the output."""
    return [_ELEMENT_BYTES.get(str(traits[name]), 1) for name in ("dtype", "out_dtype")]


def _moved(traits: Traits) -> int:
    (batch, m, n, k), (in_bytes, out_bytes) = _sizes(traits), _element_bytes(traits)
    inputs, outputs = (m + (1 + ("up" in traits)) * n) * k, (1 + ("residual" in traits)) * m * n
    return batch * (in_bytes * inputs + out_bytes * outputs)


def _sizes(traits: Traits) -> tuple[int, int, int, int]:
    """Groups count as a batch of even ones."""
    sizes = {name: int(traits[name]) for name in ("batch", "m", "n", "k")}
    if shared := str(traits.get("groups", "")):
        sizes[shared] = ceil_div(sizes[shared], max(sizes["batch"], 1))
    return sizes["batch"], sizes["m"], sizes["n"], sizes["k"]


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)
