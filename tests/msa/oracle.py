"""The formulas of the MSA's two ops, random calls of them, and their check. `x` is the MSA."""

import contextlib

import torch

import cudakern as ck
from tests.fixtures.calls import (
    SETTINGS,
    assert_accurate,
    having,
    scaled,
    tensors_of,
    with_offset_channels,
)
from tests.fixtures.guards import guarded_copy
from tests.pairwise.oracle import Eager, Exact

MEAN, AVERAGING = OPS = "outer_product_mean", "pair_weighted_averaging"


def random_call(op, device, setting="bf16", depth=11, n=21, batch=(2,), c=64, h=32, **options):
    dtype, weight_dtype, rest = SETTINGS[setting]
    shapes = {"x": (*batch, depth, n, c)}
    if op == MEAN:
        layers = {"norm": (c,), "a": (h, c), "b": (h + 1, c), "out": (48, h * (h + 1))}
        shapes["mask"] = shapes["x"][:-1]
    else:
        layers = {"norm": (c,), "pair_norm": (48,), "value": (4 * h, c), "gate": (4 * h, c)}
        layers["out"] = c, 4 * h
        shapes |= {"z": (*batch, n, n, 48), "mask": (*batch, n, n), "bias_weight": (4, 48)}
    shapes |= {f"{name}_weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}_bias": shape[:1] for name, shape in layers.items()}
    call = {"op": op}
    for name, shape in shapes.items():
        values = torch.randn(shape, device=device)
        if name == "mask":
            values = values < 0.8
        elif name.endswith("weight"):
            values = values * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.3 * values
        call[name] = guarded_copy(values.to(weight_dtype if "_" in name else dtype))
    return call | rest | options


def _mostly_masked(call):
    return having(call, mask=call["mask"] * (torch.rand_like(call["mask"].float()) < 0.1))


_OF_BOTH = {
    "offsets": lambda call: with_offset_channels(call, 30),
    "large": lambda call: having(call, x=call["x"] * 1e4),
    "mostly masked": _mostly_masked,
}
VALUES = {
    MEAN: _OF_BOTH | {"shared offsets": lambda call: having(call, a_bias=call["a_bias"] + 5)},
    AVERAGING: _OF_BOTH
    | {
        "peaked": lambda call: scaled(call, bias=100),
        "closed": lambda x: having(x, gate_bias=x["gate_bias"] - 12, out_bias=0 * x["out_bias"]),
    },
}


def run(call, through=lambda function, *args, **keywords: function(*args, **keywords)):
    """`through` has the signature of `explain`."""
    keywords = {name: x for name, x in call.items() if name not in ("op", "x", "autocast")}
    dtype = call.get("autocast")
    with torch.autocast(call["x"].device.type, dtype) if dtype else contextlib.nullcontext():
        return through(getattr(ck, call["op"]), call["x"], **keywords)


def formula(call, steps):
    def norm(x, name):
        weights = call.get(f"{name}_weight"), call.get(f"{name}_bias")
        return steps.norm(x, *weights, call.get("eps", 1e-5))

    def project(x, name):
        return steps.multiply(x, call[f"{name}_weight"], call.get(f"{name}_bias"))

    m, mask = norm(call["x"], "norm"), call.get("mask")
    if call["op"] == AVERAGING:
        logits = project(norm(call["z"], "pair_norm"), "bias").movedim(-1, -3)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if mask is not None:
            masked = logits - call["inf"] if "inf" in call else -1e9
            logits = torch.where(mask.unsqueeze(-3) != 0, logits, masked)
        v = project(m, "value").unflatten(-1, (logits.shape[-3], -1))  # (s, j, head, d)
        o = steps.multiply(steps.softmax(logits).unsqueeze(-4), v.movedim(-3, -1))
        gate = steps.activate("sigmoid", project(m, "gate"))
        return project(steps.rounded(gate * o.transpose(-2, -3).flatten(-2)), "out")
    mask = torch.ones_like(m[..., 0]) if mask is None else mask.expand(m.shape[:-1])
    a, b = (project(m, name) for name in "ab")
    rows = [(x * mask[..., None].to(x.dtype)).flatten(-2).mT for x in (a, b)]
    outer = steps.multiply(*rows).unflatten(-1, b.shape[-2:]).unflatten(-3, a.shape[-2:])
    outer = outer.transpose(-2, -3).flatten(-2)
    count = (mask.double().mT @ mask.double())[..., None]
    count = count.clamp(min=1) if call.get("count_eps") is None else count + call["count_eps"]
    if call.get("divide_last"):
        return project(outer, "out") / count.to(outer.dtype)
    return project(outer / count.to(outer.dtype), "out")


def exact(call):
    return formula(call, Exact())


def eager(call):
    return formula(call, Eager(call))


def check(call, note=""):
    before = {name: each.clone() for name, each in tensors_of(call).items()}
    result = run(call)
    assert_accurate(result, eager(call), exact(call), note)
    assert result.is_contiguous() and all(torch.equal(call[x], before[x]) for x in before), note
    return result
