"""Draws the fuzz cases of triangle attention, its layer, the transition and `pair_bias`."""

import math
from functools import partial

import torch

from cudakern.bench import cublas
from tests.fixtures.activations import ACTIVATIONS, CORNERS
from tests.fixtures.calls import SETTINGS, arithmetic_of, input_name, tensors_of
from tests.fuzz import random_rounding, values
from tests.fuzz.draw import FLOATS, Trial
from tests.pairwise import oracle
from tests.pairwise.calls import random_call
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION
from tests.pairwise.values import HIDING, MASKS, VALUES

_SETTINGS = [*SETTINGS, "bf16", "bf16", "bf16", "fp16", "tf32", "ieee"]
_OPTIONAL = ("norm_weight", "norm_bias", "up_bias", "gate_bias", "down_bias", "out_bias")


def triangle_attention(draw):
    b, heads, width = draw.size(3), draw.size(8 if draw.device == "cuda" else 3), _head_width(draw)
    rows, n, keys = draw.sizes(70, 400, 700, work=(1 << 24) // max(b * heads, 1))
    keywords = {"width": width, "heads": heads, "rows": rows, "keys": keys}
    keywords |= {"scale": draw.choice([None, None, None, 0.0, -0.2, 1.0])}
    call = _call(draw, CORE, n, (b,), keywords)
    if draw.chance(0.3):
        call["bias"] = call["bias"].to(draw.choice(FLOATS))
    if draw.chance(0.2):
        shape = draw.broadcasting_to((b, rows, 1, 1, 1))
        call |= {
            "mask": None,
            "kv_lengths": torch.randint(keys + 9, shape, device=draw.device).int(),
        }
    return _trial(draw, call)


def triangle_self_attention(draw):
    batch, heads, width = _batch(draw), draw.choice([1, 2, 3, 4, 4, 4, 8]), _width(draw)
    n = draw.size(int((170 if draw.device == "cuda" else 12) / max(math.prod(batch), 1) ** 0.5))
    keywords = {"width": width, "heads": heads, "head_width": _head_width(draw)}
    keywords |= {"node": draw.choice(["starting", "ending"]), "transpose_bias": draw.chance(0.3)}
    return _trial(draw, _call(draw, LAYER, n, batch, keywords | _update(draw)))


def transition(draw):
    width, batch, update = _width(draw), _batch(draw), _update(draw)
    hidden = draw.choice([4 * width, 4 * width, 2 * width, draw.size(1100, 1)])
    height = draw.size(300, 1) if not any(update.values()) and draw.chance(0.15) else None
    keywords = {"width": width, "hidden": hidden, "height": height, "gated": draw.chance(0.7)}
    keywords |= {"activation": draw.choice([*filter(None, ACTIVATIONS), *["silu", "relu"] * 4])}
    keywords |= {"masked": draw.chance(0.3)}
    call = _call(draw, TRANSITION, _side(draw, batch, max(width, hidden)), batch, keywords | update)
    return _trial(draw, call)


def pair_bias(draw):
    width, batch, heads = _width(draw), _batch(draw), draw.choice([4, 8, 16, draw.size(400, 1)])
    n, columns = (_side(draw, batch, max(width, heads)) for _ in range(2))
    keywords = {"width": width, "heads": heads, "columns": columns}
    return _trial(draw, _call(draw, PAIR_BIAS, n, batch, keywords))


def _batch(draw):
    return tuple(draw.size(3) for _ in range(draw.choice([0, 1, 1, 1, 2])))


def _width(draw):
    """From 4 up, since a norm of fewer channels is nearly a step."""
    return draw.choice([64, 128, 128, 256]) if draw.chance(0.6) else draw.size(400, 4)


def _head_width(draw):
    return draw.choice([16, 24, 32, 32, 32, 48, 64]) if draw.chance(0.8) else draw.size(100, 1)


def _side(draw, batch, channels):
    elements = 1 << (24 if draw.device == "cuda" else 15)
    return draw.size(math.isqrt(elements // channels // max(math.prod(batch), 1)) + 1)


def _update(draw):
    return {"residual": draw.chance(0.4), "inplace": draw.chance(0.15)}


def _call(draw, op, n, batch, keywords):
    call = random_call(op, draw.device, draw.choice(_SETTINGS), n, batch, **keywords)
    if "mask" in call and call["mask"].numel():
        kind = draw.choice([*MASKS, *["none"] * 6])
        call["mask"] = MASKS[kind](call["mask"])
    return call


def _trial(draw, call):
    name, structured = input_name(call), call
    is_empty = not all(each.numel() for each in tensors_of(call).values())
    if values.choose_kind(draw, *["trained"] * 7) == "trained" and not is_empty:
        structured = _trained(draw, call)
    optional = [*_OPTIONAL, *["bias"] * (call["op"] == PAIR_BIAS)]
    share = draw.choice([0, 0.3]) if structured is call else 0
    absent = [key for key in optional if draw.chance(share)]
    kept = {key: x for key, x in structured.items() if x is not None and key not in absent}

    in_place = kept.get("inplace", False)
    tensors = {
        key: draw.laid_out(each, expands=structured is call and not (in_place and key == name))
        for key, each in tensors_of(kept).items()
    }
    options = {key: each for key, each in kept.items() if key not in tensors}
    floats = [key for key, each in tensors.items() if each.is_floating_point() and key != "mask"]
    wanted = () if in_place else draw.some(floats)
    on_meta = {key: each.to("meta") for key, each in tensors.items()}
    like = oracle.eager(options | on_meta)
    upstream = draw.tensor(like.shape, like.dtype)
    # Weights beyond their usual size would overflow the steps between fp16's products.
    others = [] if arithmetic_of(kept) == torch.float16 else ["v", "out_weight", "down_weight"]
    values.structure(draw, {key: tensors.get(key) for key in (name, *others)})
    before = options | tensors | {name: tensors[name].clone()}

    def check(result, gradients):
        assert result.dtype == like.dtype
        assert all(each.dtype == tensors[key].dtype for key, each in gradients.items())
        found = {"the result": result} | gradients
        random_rounding.assert_near(found, before, upstream, draw, oracle.exact, _formula)

    # The core follows PyTorch's flag, which a call must not set, since other threads share it.
    is_by_flag = call["op"] == CORE and call.get("precision") in ("tf32", "ieee")

    def run(**tensors):
        return oracle.run(options | tensors | ({"precision": None} if is_by_flag else {}))

    def formula(**tensors):
        return oracle.exact(options | tensors)

    # A masked value may be read or not, and a slope with corners hides a NaN from the formula.
    is_unclear = {"mask", "kv_lengths"} & {*tensors} or (
        wanted and call.get("activation") in CORNERS
    )
    return Trial(
        *(options, run, tensors, check, upstream, wanted, [name] * in_place),
        tf32_flags=partial(cublas.tf32, call.get("precision") == "tf32"),
        formula=None if is_unclear else formula,
        keeps_infinities=call["op"] != CORE,
    )


def _formula(call, steps):
    return oracle.formula(steps.cast(call), steps)


def _trained(draw, call):
    """Rounding cannot be simulated on logits at the end of their range."""
    kinds = [kind for kind in VALUES[call["op"]] if kind not in HIDING]
    if call["op"] == TRANSITION and "gate_weight" not in call:
        kinds = [kind for kind in kinds if "gates" not in kind]
    kind = draw.choice(kinds)
    draw.notes.append(kind)
    if call["op"] == LAYER and call["mask"] is None and "padding" in kind:
        call = call | {"mask": torch.ones_like(call["x"][..., 0])}
    changed = VALUES[call["op"]][kind](call)
    return changed | ({"kv_lengths": None} if changed.get("mask") is not None else {})
