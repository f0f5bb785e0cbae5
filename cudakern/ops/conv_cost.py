"""The conv family's cost model."""

from collections.abc import Mapping

from cudakern.selection.devices import Device
from cudakern.selection.registry import Traits, Variant


def estimate(
    variant: Variant, arguments: Mapping[str, int], traits: Traits, device: Device
) -> float:
    return 1.0
