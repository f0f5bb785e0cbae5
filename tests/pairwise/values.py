"""Turns a random call into one with values like a trained model's, or with another kind of mask."""

import torch

from tests.fixtures.calls import (
    arithmetic_of,
    having,
    scaled,
    with_cancelled_offsets,
    with_offset_channels,
    with_padding,
)
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION, Exact

_SIDES = {LAYER: ("v", "out"), TRANSITION: ("up", "down")}
"""The projections into the hidden channels and out of them."""


def _in_range(call, number, for_fp16):
    return for_fp16 if arithmetic_of(call) == torch.float16 else number


def _keys(call):
    return torch.arange(call["k"].shape[-2], device=call["k"].device)


def _ramp(call):
    """From 0 to 1 along the keys."""
    return _keys(call) / max(len(_keys(call)) - 1, 1)


def _with_logits(call, product, bias=0, queries=slice(None)):
    """Adds these, one for each key, to the logits of some queries.

    Below fp32's precision all terms are small integers. PyTorch's 16-bit logits are then exact,
    and its error is too small to hide a fault.
    """
    is_precise = call.get("precision") == "ieee" or call["q"].dtype == torch.float64

    def term(values):
        return torch.as_tensor(values) if is_precise else torch.as_tensor(values).round()

    q, k = (term(call[name] * 0.45).clamp(-1, 1) for name in "qk")
    q[..., 0], k[..., 0] = 0, term(product)
    q[..., queries, 0] = 1
    bias = term(call["bias"]) + term(bias)
    return having(call, q=q, k=k, bias=bias) | {"scale": 1.0}


def _late_peak(call):
    return 200.0 * (_keys(call) >= len(_keys(call)) - 5)


def _with_bias_of(value, where):
    """`value` is a number, or None for the least of the bias's type. The last key keeps its own."""

    def change(call):
        bias = call["bias"].float() if call["bias"].dtype == torch.float16 else call["bias"]
        is_set = torch.rand_like(bias) < 0.3 if where == "some" else _ramp(call) < 0.9
        is_set = is_set & (_ramp(call) < 1)
        if where == "queries":
            is_set = torch.arange(bias.shape[-2], device=bias.device)[:, None] % 7 == 3
        least = torch.finfo(bias.dtype).min if value is None else value
        return call | {"bias": bias.masked_fill(is_set, least), "mask": None}

    return change


def _below_the_masked(call):
    """Each key that the mask leaves has a bias of -inf, so the masked ones get all the weight."""
    is_left = _ramp(call) < 0.3
    return call | {"bias": call["bias"].masked_fill(is_left, -torch.inf), "mask": is_left}


def _with_gains(tensor, spread):
    return tensor * spread ** (2 * torch.rand(tensor.shape[-1], device=tensor.device) - 1)


def _with_opposite_scales(call):
    factor = _in_range(call, 1e30, 1e3)
    return having(call, q=call["q"] / factor, k=call["k"] * factor)


def _with_massive_channel(call):
    x = call["x"].clone()
    x[..., -1] += 1000
    return _with_cancelling_bias(call | {"x": x})


def _with_cancelling_bias(call):
    return with_cancelled_offsets(call, "norm", Exact().norm(call["x"], None, None, 1e-5), 30)


def _without_last_bias(call):
    """The result is then in proportion to the hidden values, however small they are."""
    return call | {f"{_SIDES[call['op']][1]}_bias": None}


def _with_tiny_input(call):
    biases = [name for name in call if name.endswith("bias") and name != "gate_bias"]
    absent = dict.fromkeys(name for name in biases if name != "transpose_bias")
    return having(call, x=call["x"] * _in_range(call, 1e-37, 1e-4)) | absent


def _with_closed_gates(depth, share=1, is_compensated=False):
    def change(call):
        bias, last = call["gate_bias"], f"{_SIDES[call['op']][1]}_weight"
        shifts = (torch.rand_like(bias) < share).double() * _in_range(call, depth, 7)
        gains = shifts.exp() if is_compensated else 1
        call = having(call, gate_bias=bias - shifts, **{last: call[last] * gains})
        return _without_last_bias(call)

    return change


def _with_hidden_scales(most):
    """Half of the hidden channels are tiny, and their columns of the last weight make up for it."""

    def change(call):
        first, last = _SIDES[call["op"]]
        weight, bias = call[f"{first}_weight"], call.get(f"{first}_bias")
        is_tiny = torch.rand(len(weight), device=weight.device) < 0.5
        factors = _in_range(call, most, 300) ** is_tiny.double()
        changed = {f"{first}_weight": weight / factors[:, None]}
        changed |= {} if bias is None else {f"{first}_bias": bias / factors}
        return having(call, **changed, **{f"{last}_weight": call[f"{last}_weight"] * factors})

    return change


def _with_hidden_magnitude(factor, for_fp16):
    def change(call):
        first, _ = _SIDES[call["op"]]
        return _without_last_bias(scaled(call, **{first: _in_range(call, factor, for_fp16)}))

    return change


HIDING = {
    **{
        f"a bias of {name} for {where} keys": _with_bias_of(value, where)
        for name, value in {"-inf": -torch.inf, "-1e9": -1e9, "finfo.min": None}.items()
        for where in ("some", "the leading")
    },
    "a bias of finfo.min for all keys of some queries": _with_bias_of(None, "queries"),
    "masked logits above all others": _below_the_masked,
}
"""Biases that hide keys."""
LOGITS = {
    "a late peak": lambda call: _with_logits(call, _late_peak(call)),
    "a late peak for one query": lambda call: _with_logits(call, _late_peak(call), queries=-1),
    "a late peak in the bias": lambda call: _with_logits(call, 0, _late_peak(call)),
    "an early peak": lambda call: _with_logits(call, _late_peak(call).flip(0)),
    "rising logits": lambda call: _with_logits(call, 220 * _ramp(call)),
    "slowly rising logits": lambda call: _with_logits(call, 24 * _ramp(call)),
    "a rising bias": lambda call: _with_logits(call, 0, 220 * _ramp(call)),
    "logits far below zero": lambda call: _with_logits(call, -220),
    "a bias that cancels the product": lambda call: _with_logits(
        call, 220 * _ramp(call), -220 * _ramp(call)
    ),
    "a masked peak": lambda call: (
        _with_logits(call, _late_peak(call)) | {"mask": _late_peak(call) == 0}
    ),
    "a masked peak in the bias": lambda call: (
        _with_logits(call, 0, _late_peak(call)) | {"mask": _late_peak(call) == 0}
    ),
    "peaked": lambda call: having(call, q=call["q"] * 40),
    **HIDING,
}
_OF_CORE = {
    "offsets in k": lambda call: having(call, k=call["k"] + 10 * torch.randn_like(call["k"][:1])),
    "offsets in v": lambda call: having(call, v=call["v"] + 100),
    "gains in v": lambda call: having(call, v=_with_gains(call["v"], 1000)),
    "large v": lambda call: having(call, v=call["v"] * 1e4),
    "tiny v": lambda call: having(call, v=(call["v"] + 3) * _in_range(call, 1e-37, 1e-4)),
    "tiny q and huge k": _with_opposite_scales,
}
_OF_NORM = {
    "a shared offset": lambda call: having(call, x=call["x"] + 100),
    "a cancelling bias": lambda call: _with_cancelling_bias(with_offset_channels(call, 30)),
    "a massive channel": _with_massive_channel,
    "gains": lambda call: having(
        call, norm_weight=_with_gains(call["norm_weight"], 4 if call["op"] == LAYER else 30)
    ),
    "large x": lambda call: having(call, x=call["x"] * 1e4),
    "tiny x": _with_tiny_input,
    "rows of zeros": lambda call: having(call, x=call["x"] * (call["x"][..., :1] > 1)),
}
_OF_HIDDEN = {
    "closed gates": _with_closed_gates(12),
    "gates closed by 30": _with_closed_gates(30),
    "closed gates with large weights": _with_closed_gates(14, 0.5, is_compensated=True),
    "hidden channels scaled by 1e4": _with_hidden_scales(1e4),
    "hidden channels scaled by 1e12": _with_hidden_scales(1e12),
    "large hidden values": _with_hidden_magnitude(1e6, 1e3),
    "tiny hidden values": _with_hidden_magnitude(1e-30, 1e-3),
}
VALUES = {
    CORE: LOGITS | _OF_CORE,
    LAYER: {
        **_OF_NORM,
        **_OF_HIDDEN,
        "peaked": lambda call: scaled(call, q=6, k=6),
        "a peaked bias": lambda call: scaled(call, bias=40),
        "tiny q and huge k": lambda call: scaled(
            call, q=1 / _in_range(call, 1e12, 300), k=_in_range(call, 1e12, 300)
        ),
        "mostly padding": lambda call: with_padding(call, 5),
    },
    TRANSITION: _OF_NORM | _OF_HIDDEN | {"steep gates": lambda call: scaled(call, gate=100)},
    PAIR_BIAS: _OF_NORM,
}
"""By op, and then by name."""


def _places(mask):
    """Each element's row and key."""
    rows, keys = (
        torch.arange(size, device=mask.device) for size in (mask.shape[1], mask.shape[-1])
    )
    return rows.view(-1, *[1] * (mask.dim() - 2)), keys


def _by_place(rule):
    return lambda mask: rule(*_places(mask), mask.shape[-1]).expand(mask.shape).contiguous()


MASKS = {
    "none": lambda mask: None,
    "ones": torch.ones_like,
    "zeros": torch.zeros_like,
    "some rows hidden": lambda mask: mask * (_places(mask)[0] % 3 != 1),
    "mostly padding": _by_place(lambda row, key, n: (key < 5) & (row < 4)),
    "padding in front": _by_place(lambda row, key, n: key >= n - 5),
    "a length for each row": _by_place(lambda row, key, n: key < row * 29 % n),
    "one key for each row": _by_place(lambda row, key, n: key == row * 29 % n),
    "tiles that differ by row": _by_place(lambda row, key, n: (key // 64 + row) % 2 == 0),
    "weights": lambda mask: mask * torch.randn_like(mask),
    "of the keys alone": lambda mask: mask.flatten(0, -2)[0],
    "of the rows alone": lambda mask: mask[..., :1],
    "a scalar": lambda mask: mask.new_ones(()),
    **{
        str(dtype): lambda mask, dtype=dtype: mask.to(dtype)
        for dtype in (torch.bool, torch.uint8, torch.int32, torch.float16, torch.float32)
    },
    "int64 with no low bits": lambda mask: mask.long() << 32,
    "float64 below float32's range": lambda mask: mask.double() * 1e-60,
}
"""From a random mask, of the core or of the layer, to another."""
