"""What `trimul` accepts: its options' spellings, and its tensors' shapes."""

import enum
import math
from typing import Any

import torch

from cudakern.dispatch import checks
from cudakern.ops.pointwise.scalars import INTEGERS
from cudakern.ops.trimul.call import NARROW, PARAMETER_NAMES, Call, parameter_shapes
from cudakern.ops.trimul.masks import broadcasts

_MASK_DTYPES = (*checks.FLOATS, torch.bool, *INTEGERS)

_PRECISIONS = {
    "none": None,
    "default": None,
    "ieee": "ieee",
    "tf32x3": "ieee",
    "tf32": "tf32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
}
_NUMBERED = ("none", "default", "tf32", "tf32x3", "ieee", "mxfp8", "bfloat16")
"""cuEquivariance's enum, from -1 up. Its callers may pass a member's value too."""


def precision_named(precision: object) -> str | None:
    """One of None, "ieee", "tf32" and "bfloat16"."""
    if isinstance(precision, enum.Enum):
        name = precision.name.lower()
    elif isinstance(precision, str):
        name = precision.lower()
    elif type(precision) is int:
        name = _NUMBERED[precision + 1] if -1 <= precision < len(_NUMBERED) - 1 else ""
    else:
        raise TypeError(f"trimul: precision is {precision!r}; it must be a string or None")
    if name not in _PRECISIONS:
        refusal = "MXFP8 is not supported, and " if name == "mxfp8" else ""
        raise ValueError(
            f"trimul: precision is {precision!r}; {refusal}it must be None, "
            '"ieee", "tf32x3", "tf32" or "bfloat16"'
        )
    return _PRECISIONS[name]


def options(direction: object, eps: Any, gate: object, **flags: object) -> None:
    if direction not in ("outgoing", "incoming"):
        raise ValueError(f'trimul: direction is {direction!r}; it must be "outgoing" or "incoming"')
    if gate not in ("output", "hidden"):
        raise ValueError(f'trimul: gate is {gate!r}; it must be "output" or "hidden"')
    if not isinstance(eps, (float, int)) or isinstance(eps, bool):
        raise TypeError(f"trimul: eps is {eps!r}; it must be a float")
    if not 0 <= eps < math.inf:
        raise ValueError(f"trimul: eps is {eps!r}; it must be finite, and 0 or more")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"trimul: {name} is {flag!r}; it must be True or False")


def arguments(call: Call, is_stage: bool = False) -> None:
    options(call.direction, call.eps, call.gate)
    if call.precision not in (None, "ieee", "tf32", *NARROW):
        raise ValueError(
            f"trimul: precision is {call.precision!r}; the registered op takes None, "
            '"ieee", "tf32", "bfloat16" or "float16"'
        )
    x, mask = call.x, call.mask
    checks.typed_tensor("trimul", "x", x, checks.FLOATS)
    is_fit = x.dim() == 4 if is_stage else x.dim() >= 3 and x.shape[-3] == x.shape[-2]
    if not is_fit or x.shape[-1] == 0:
        rule = "a stage takes [B, R, N, C]" if is_stage else "it must be [..., N, N, C]"
        raise ValueError(f"trimul: x has shape {tuple(x.shape)}; {rule}, with C from 1 up")
    for name in ("mask", *PARAMETER_NAMES):
        if (tensor := getattr(call, name)) is not None:
            dtypes = _MASK_DTYPES if name == "mask" else checks.FLOATS
            checks.typed_tensor("trimul", name, tensor, dtypes)
            checks.same_device("trimul", name, tensor, "x", x)
    if mask is not None and not broadcasts(mask.shape, x.shape[:-1]):
        raise ValueError(
            f"trimul: mask has shape {tuple(mask.shape)}; it must broadcast to "
            f"{tuple(x.shape[:-1])}, the shape of x without its channels"
        )
    _weight_shapes(call)


def _weight_shapes(call: Call) -> None:
    c, gate = call.x.shape[-1], call.gate
    of_b = call.p_b_weight, call.p_b_bias, call.g_b_weight, call.g_b_bias
    is_separate = any(each is not None for each in of_b)
    for name in ("p_in", "g_in", "p_out", "g_out", *(("p_b", "g_b") if is_separate else ())):
        if getattr(call, f"{name}_weight") is None:
            raise ValueError(f"trimul: {name}_weight is None; every projection needs its weight")

    assert call.p_in_weight is not None
    found, halves = tuple(call.p_in_weight.shape), 1 if is_separate else 2
    if len(found) != 2 or found[0] == 0 or found[0] % halves or found[1] != c:
        rows = "H" if is_separate else "2H"
        raise ValueError(
            f"trimul: p_in_weight has shape {found}; it must be [{rows}, {c}] "
            f"for an x of {c} channels, with H from 1 up"
        )
    h = found[0] // halves
    for name, shape in parameter_shapes(c, h, gate, is_separate).items():
        if (tensor := getattr(call, name)) is not None and tuple(tensor.shape) != shape:
            raise ValueError(
                f"trimul: {name} has shape {tuple(tensor.shape)}; with C = {c}, H = {h} and "
                f'gate="{gate}" it must be {shape}'
            )
