"""Turns a random call of `trimul` into one with values like a trained model's."""

import torch

from tests.fixtures.calls import having, scaled, with_cancelled_offsets
from tests.trimul.oracle import exact_steps

NO_LAST_BIASES = dict.fromkeys(["norm_out_bias", "p_out_bias"])
"""Without them the result is in proportion to what the gates let through, however little."""


def with_offset_contraction(call, ratio, is_shared=False):
    """So do those of a and b, and so of t. If they share one offset, it is t's mean."""
    offsets = torch.randn_like(call["p_in_bias"])
    call = scaled(call, p_in=1 / ratio, g_in=1 / ratio) | {"mask": None}
    return having(call, p_in_bias=call["p_in_bias"] + (1 if is_shared else offsets))


def with_cancelling_bias(call, layer, ratio):
    return with_cancelled_offsets(call, layer, exact_steps(call)[layer], ratio)


def with_closed_gates(call, layer, shifts, is_compensated=False):
    """`shifts` go into the bias of g_in or g_out. The values may grow by as much as they lose."""
    bias = call[f"{layer}_bias"]
    shifts = torch.as_tensor(shifts, dtype=torch.float64, device=bias.device).expand(bias.shape)
    call = having(call, **{f"{layer}_bias": bias + shifts})
    if not is_compensated:
        return call
    is_fp16 = torch.float16 in (bias.dtype, call.get("autocast"))
    gains = (-shifts).exp().clamp_max(3000 if is_fp16 else torch.inf)
    is_hidden = layer == "g_out" and call.get("gate") == "hidden"
    values = "p_in" if layer == "g_in" else "p_out"
    grown = {
        f"{values}_weight": call[f"{values}_weight"] * (gains if is_hidden else gains[:, None])
    }
    if not is_hidden and call.get(f"{values}_bias") is not None:
        grown[f"{values}_bias"] = call[f"{values}_bias"] * gains
    return having(call, **grown)


def with_closed_pixels(call, layer, shift, is_closed):
    """The layer's gates are shifted only at these pixels, which x's first channel marks."""
    x, weight = call["x"].clone(), call[f"{layer}_weight"].clone()
    width = x.shape[-1]
    x[..., 0] = x[..., 1:].mean(-1) + is_closed * width**0.5
    weight[:, 0] = shift / (width / 2) ** 0.5
    gain = call.get("norm_in_weight")
    changed = {} if gain is None else {"norm_in_weight": torch.cat([gain[:1] * 0 + 1, gain[1:]])}
    return call | changed | {"x": x, f"{layer}_weight": weight}
