"""Each matmul variant paired with each of its dtypes, and the calls that such a pair accepts."""

from dataclasses import replace
from typing import NamedTuple

import torch

import cudakern as ck
from cudakern.selection.choice import Choice
from cudakern.selection.registry import Variant
from tests.fixtures.variants import kind_of
from tests.gemm.calls import Gated, Grouped, Linear, Pair, Plain, Scaled

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HOPPER_FP8_UNIT = 2.0**-10  # it adds fp8 products in about 14 bits
MULTISTAGE_DEFAULTS = {"split": 1, "raster": 0, "swizzle": 1}


class TypedVariant(NamedTuple):
    variant: Variant
    dtype: torch.dtype

    def __str__(self):
        return f"{self.variant.name}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def kind(self):
        return kind_of(self.variant)

    @property
    def is_multistage(self):
        return self.variant.schedule == "multistage"

    @property
    def transposes(self):
        return self.kind == "tf32" and not self.is_multistage and self.variant.tile[1] % 128 == 0

    @property
    def has_layers(self):
        return self.variant.architecture == "sm90" and self.kind in ("bf16", "f16", "rounding")

    @property
    def forms(self):
        if self.dtype.itemsize == 1:
            return (Scaled,) if self.dtype in FP8 else (Plain, Scaled)
        if self.kind == "simt":
            return Plain, Linear, Gated, Pair, Grouped
        if self.is_multistage:
            return (Plain, Linear, Gated, Pair) + (Grouped,) * (self.dtype.itemsize == 2)
        if self.kind == "grouped":
            return (Grouped,)
        if self.kind == "rounding":
            return Plain, Linear
        return (Plain, Linear) if self.variant.tile[1] % 64 else (Plain, Linear, Gated, Pair)

    def fit(self, call):
        """The call in this dtype, with the TF32 flag and the least sizes that the variant needs."""
        weights = call.weights if self.dtype.itemsize == 2 else ()
        call = replace(call, dtype=self.dtype, tf32=self.kind == "tf32", weights=weights)
        if self.kind == "rounding":
            if isinstance(call, Plain):  # `out=` ignores autocast
                return replace(
                    call, weights=(call.size[0] % 2 ^ (call.layout[0] == "t"),), out=None
                )
            return replace(call, weights=(1, 2))
        if self.kind == "tf32":  # which no product with a vector uses
            return replace(call, size=tuple(max(size, 2) for size in call.size))
        if self.kind == "tf32x3":
            least = 128 if isinstance(call, Gated | Pair) else 64
            return replace(call, size=(*call.size[:2], max(call.size[2], least)))
        if isinstance(call, Scaled) and self.dtype in FP8:
            unit = HOPPER_FP8_UNIT if self.variant.architecture == "sm90" else 0
            return replace(call, fast=call.fast or self.kind == "fp8fast", unit=unit)
        return replace(call, b_dtype=None, fast=False) if isinstance(call, Scaled) else call

    def choices(self, call, arguments):
        """The variant with each set of arguments, less those that it lacks for this call."""
        lacks = {"swap", "split"} if isinstance(call, Gated | Pair | Grouped) else set()
        lacks |= {"swap"} if self.kind == "rounding" else set()
        lacks |= {"raster"} if self.kind == "grouped" else set()
        lacks |= {"swap", "cluster_m", "cluster_n"} if self.is_multistage else set()
        lacks |= {"narrow"} if self.is_multistage or self.kind == "grouped" else set()
        lacks |= set() if self.has_layers else {"cluster_k"}
        lacks |= set() if self.transposes else {"transpose"}
        lacks |= set() if self.kind == "tf32x3" else {"split_terms"}
        found = []
        for each in arguments:
            name, given = Choice.parse(f"{self.variant.name} {each}".strip())
            # With the defaults spelled out, sets that mean the same are equal.
            defaults = MULTISTAGE_DEFAULTS if given and self.is_multistage else {}
            given = defaults | {key: value for key, value in given if key not in lacks}
            found.append(name if self.kind == "simt" else str(Choice.of(name, given)))
        return list(dict.fromkeys(found))


TYPED_VARIANTS = [
    TypedVariant(variant, dtype) for variant in ck.variants("matmul") for dtype in variant.dtypes
]
