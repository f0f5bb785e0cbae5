"""Draws the fuzz cases of `outer_product_mean` and `pair_weighted_averaging`."""

import math
from functools import partial

import torch

from cudakern.bench import cublas
from tests.fixtures.calls import SETTINGS, tensors_of
from tests.fuzz import random_rounding, values
from tests.fuzz.draw import Trial
from tests.msa import oracle


def outer_product_mean(draw):
    options = {"count_eps": draw.choice([None, 1e-3]), "divide_last": draw.chance(0.5)}
    return _trial(draw, oracle.MEAN, options)


def pair_weighted_averaging(draw):
    return _trial(draw, oracle.AVERAGING, {})


def _call(draw, op, options):
    batch = tuple(draw.size(3) for _ in range(draw.choice([0, 1, 1, 1, 2])))
    c, h = draw.choice([64, 64, draw.size(300, 4)]), draw.choice([8, 32, draw.size(40, 1)])
    most = int((90 if draw.device == "cuda" else 12) / max(math.prod(batch), 1) ** 0.5)
    depth, n, setting = draw.size(3 * most, 1), draw.size(most), draw.choice([*SETTINGS, "bf16"])
    return oracle.random_call(op, draw.device, setting, depth, n, batch, c, h, **options)


def _trial(draw, op, options):
    call = structured = _call(draw, op, options)
    if values.choose_kind(draw, *["trained"] * 7) == "trained" and call["x"].numel():
        draw.notes.append(kind := draw.choice([*oracle.VALUES[op]]))
        structured = oracle.VALUES[op][kind](call)
    optional = [name for name in call if name.endswith("_bias") or "norm" in name or name == "mask"]
    absent = [name for name in optional if structured is call and draw.chance(0.3)]
    # The gradients through equal logits cancel exactly, which no simulated rounding disturbs.
    tensors = {
        name: draw.laid_out(each, expands=structured is call and name != "z")
        for name, each in tensors_of(structured).items()
        if name not in absent
    }
    options = {name: each for name, each in call.items() if not torch.is_tensor(each)}
    wanted = draw.some([name for name in tensors if name not in ("mask", "pair_norm_bias")])
    like = oracle.eager(options | {name: each.to("meta") for name, each in tensors.items()})
    upstream = draw.tensor(like.shape, like.dtype)
    values.structure(draw, {"x": tensors["x"]})

    def check(result, gradients):
        assert result.dtype == like.dtype
        assert all(each.dtype == tensors[name].dtype for name, each in gradients.items())
        found = {"the result": result} | gradients
        random_rounding.assert_near(
            found, options | tensors, upstream, draw, oracle.exact, _formula
        )

    return Trial(
        *(options, lambda **given: oracle.run(options | given), tensors, check, upstream, wanted),
        tf32_flags=partial(cublas.tf32, call.get("precision") == "tf32"),
        formula=lambda **given: oracle.exact(options | given),
        keeps_infinities=False,
    )


def _formula(call, steps):
    return oracle.formula(steps.cast(call), steps)
