"""The batch_norm family's cost model: a price for each launch, and the time for the bytes."""

import math
from collections.abc import Mapping

import torch

from cudakern.selection.devices import Device
from cudakern.selection.registry import Traits, Variant

_LAUNCH_MICROSECONDS = 3.8
_EXCHANGE_MICROSECONDS = 2.0
_BANDWIDTH_SHARE = 0.88
_SM_BYTES_A_MICROSECOND = 40e3
_LARGEST_RACED_BYTES = 64 << 20  # no L2 holds more, and then there is one candidate


def is_raced(traits: Traits) -> bool:
    return bool(traits["totals"]) and 0 < _image_bytes(traits) <= _LARGEST_RACED_BYTES


def estimate(
    variant: Variant, arguments: Mapping[str, int], traits: Traits, device: Device
) -> float:
    """Microseconds. A second sweep finds its inputs in L2, and is left out for both variants."""
    moved = _image_bytes(traits) * int(traits["images"])
    memory = moved / (_BANDWIDTH_SHARE * device.bytes_per_second / 1e6)
    if variant.schedule == "sweep":
        return int(traits["launches"]) * _LAUNCH_MICROSECONDS + memory

    channels = 1
    if traits["along"] == "channels":
        channels = arguments["lanes"] * int(traits["width"])
        memory *= 1 + 12 / (channels * _element_bytes(traits))  # short lines waste some of a burst
    blocks = math.ceil(int(traits["channels"]) / channels) * arguments["cluster"]
    busiest = math.ceil(blocks / device.sm_count) * moved / blocks / _SM_BYTES_A_MICROSECOND
    return _LAUNCH_MICROSECONDS + _EXCHANGE_MICROSECONDS + max(memory, busiest)


def _element_bytes(traits: Traits) -> int:
    dtype: torch.dtype = getattr(torch, str(traits["dtype"]))
    return dtype.itemsize


def _image_bytes(traits: Traits) -> int:
    return int(traits["channels"]) * int(traits["pixels"]) * _element_bytes(traits)
