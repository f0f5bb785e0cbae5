"""The calls that each variant of the four ops accepts."""

import contextlib

import pytest

import cudakern as ck
from tests.fixtures.calls import SETTINGS
from tests.fixtures.selections import recording_selections
from tests.fixtures.variants import runs_here
from tests.pairwise.calls import random_call
from tests.pairwise.oracle import CORE, LAYER, OPS, PAIR_BIAS, TRANSITION, run

VARIANTS = [variant for op in OPS for variant in ck.variants(op)]
GRADIENT_VARIANTS = ck.variants("attention_grad")
LAYER_GRADIENT_VARIANTS = ck.variants("pairwise_grad")
_OPS = {
    "attention": [CORE],
    "self_attention": [LAYER],
    "projection": [PAIR_BIAS, LAYER],
    "transition": [TRANSITION, LAYER],
}


def is_tiled(variant):
    return "_sm80_" in variant.name or "_sm90_" in variant.name


def sizes_for(variant, op, is_ragged=False):
    """Widths that fill its tile, or that leave it ragged. A catch-all takes any."""
    width = variant.tile[-1] if is_tiled(variant) else 32 if op == CORE else 64
    width = 128 if variant.schedule == "simt" else width
    if op == CORE:
        return {"width": width - 8 * is_ragged}
    if op == LAYER:
        heads = {"heads": 3, "head_width": 16} if is_ragged else {"heads": max(width // 32, 1)}
        return heads | {"width": width - 24 * is_ragged}
    own = {"hidden": 3 * width - 8} if op == TRANSITION else {"heads": 5}
    return {"width": width - 24, **own} if is_ragged else {"width": width}


def accepts(variant, call):
    """Whether it runs this call, or a part of it, when it is forced."""
    try:
        with ck.force(variant.name):
            found = run(call, ck.explain)
    except ValueError as error:
        if "accepts this" not in str(error):
            raise
        return False
    return variant.name in [each.chosen for each in (found, *found.parts)]


def modes_of(variant, device="cuda"):
    """Each op and setting that it accepts at its full width."""
    return [
        (op, setting)
        for op in _OPS[variant.op]
        for setting in SETTINGS
        if accepts(variant, random_call(op, device, setting, **sizes_for(variant, op)))
    ]


@contextlib.contextmanager
def forced_gradient(variant, arguments=""):
    """Fails unless it ran. On autograd's thread, a forced variant that refuses gives way."""
    if not runs_here(variant):
        pytest.skip("needs a Hopper GPU")
    with recording_selections() as chosen, ck.force(f"{variant.name} {arguments}".strip()):
        yield
    assert {each for each in chosen if each[0].startswith(variant.op)} == {(variant.name, "forced")}


def ops_of_gradient(variant):
    return [PAIR_BIAS] if variant.schedule == "simt" else [LAYER, TRANSITION, PAIR_BIAS]


def gradient_settings(variant):
    """Those that a variant of a backward pass takes."""
    by_arithmetic = {
        "bf16": ["bf16", "autocast-bf16"],
        "f16": ["fp16", "autocast-fp16", *["tf32"] * (variant.op == "pairwise_grad")],
        "tf32": ["tf32"],
        "tf32x3": ["ieee"],
    }
    if variant.schedule == "simt":
        return ["ieee", "bf16", "fp16", "autocast-bf16"]
    return (
        by_arithmetic[variant.name.split("_")[4]] if is_tiled(variant) else ["ieee", "bf16", "fp64"]
    )
