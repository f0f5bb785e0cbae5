"""A first cost model."""

from collections.abc import Mapping

from cudakern.selection.devices import Device
from cudakern.selection.registry import Traits, Variant


def estimate(
    variant: Variant, arguments: Mapping[str, int], traits: Traits, device: Device
) -> float:
    batch, m, n, k = (int(traits[name]) for name in ("batch", "m", "n", "k"))
    tm, tn, tk = variant.tile
    if variant.architecture == "portable":
        return 15 + batch * m * n * (k + 64) / (1e7 if variant.schedule == "tile" else 1e6) + k / 30
    if arguments["swap"]:
        m, n = n, m
    cm, cn, split = arguments["cluster_m"], arguments["cluster_n"], arguments["split"]
    items = batch * -(-m // (tm * cm)) * -(-n // (tn * cn)) * split
    waves = -(-items // (32 if cm * cn == 4 else device.sm_count // (cm * cn)))
    depth = -(-k // (tk * split)) * tk
    step = max(tm * tn / 2048, (tm + tn) * 2 / 50, (tm / cn + tn / cm) * 2 / 30) / 1600
    memory = batch * (m * k + n * k + m * n) * 2 / 2.8e6
    return (
        3
        + max(memory, waves * (depth * step + tm * tn / 2e4))
        + (split > 1) * (2 + split * batch * m * n * 4 / 2e6)
    )
