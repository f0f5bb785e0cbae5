"""The batch_norm family's cost model. It only has to order the candidates for small tensors.

The constants are a least-squares fit to training passes of 0.4 to 51 MB in bf16, on an H100.
"""

import math
from collections.abc import Mapping

import torch

from cudakern.selection.devices import Device
from cudakern.selection.registry import Traits, Variant

_LAUNCH_US = 3.3
_EXCHANGE_US = 3.5
_BANDWIDTH_SHARE = 0.47  # of the peak, counting each tensor once
_ACCESS_US = 0.47e-3  # one thread's load or store, in a block that has an SM to itself
_SHARED_SM = 0.67  # the same, beside another block
_LINE_BYTES = 5  # what starting a pixel's line costs
_LARGEST_RACED_BYTES = 64 << 20  # no L2 holds more, and then there is one candidate


def is_raced(traits: Traits) -> bool:
    return bool(traits["totals"]) and 0 < _image_bytes(traits) <= _LARGEST_RACED_BYTES


def estimate(
    variant: Variant, arguments: Mapping[str, int], traits: Traits, device: Device
) -> float:
    """Microseconds: the launches, and the longer of the memory's time and the busiest SM's."""
    channels, pixels, width, images = (
        int(traits[name]) for name in ("channels", "pixels", "width", "images")
    )
    memory = 1e6 * images * _image_bytes(traits) / (_BANDWIDTH_SHARE * device.bytes_per_second)
    channel_us = (2 * images - 1) * pixels / width * _ACCESS_US
    if variant.schedule == "sweep":
        busiest = channel_us * channels / device.sm_count * _SHARED_SM
        return int(traits["launches"]) * _LAUNCH_US + max(memory, busiest)

    owned = 1
    if traits["along"] == "channels":
        owned = arguments["lanes"] * width
        channel_us *= 1 + _LINE_BYTES / (owned * _element_bytes(traits))
    blocks = math.ceil(channels / owned) * arguments["cluster"]
    turns = max(1, math.ceil(blocks / device.sm_count) * _SHARED_SM)
    busiest = turns * channel_us * owned / arguments["cluster"]
    return _LAUNCH_US + _EXCHANGE_US + max(memory, busiest)


def _element_bytes(traits: Traits) -> int:
    dtype: torch.dtype = getattr(torch, str(traits["dtype"]))
    return dtype.itemsize


def _image_bytes(traits: Traits) -> int:
    return int(traits["channels"]) * int(traits["pixels"]) * _element_bytes(traits)
