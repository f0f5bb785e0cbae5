"""What `trimul` accepts."""

from typing import Any

from cudakern.ops.pairwise import checks
from cudakern.ops.trimul.call import TENSOR_COUNT, Call, parameter_shapes
from cudakern.ops.trimul.masks import broadcasts


def options(direction: object, eps: Any, gate: object, **flags: object) -> None:
    checks.choice("trimul", "direction", direction, "outgoing", "incoming")
    checks.choice("trimul", "gate", gate, "output", "hidden")
    checks.options("trimul", eps, **flags)


def arguments(call: Call, is_stage: bool = False) -> None:
    options(call.direction, call.eps, call.gate)
    checks.precision("trimul", call.precision)
    checks.tensors("trimul", call, TENSOR_COUNT)
    x, mask = call.x, call.mask
    is_fit = x.dim() == 4 if is_stage else x.dim() >= 3 and x.shape[-3] == x.shape[-2]
    checks.input_shape("trimul", "x", x, "[B, R, N, C]" if is_stage else "[..., N, N, C]", is_fit)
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
    shapes = parameter_shapes(c, h, gate, is_separate)
    checks.parameter_shapes("trimul", call, shapes, f'C = {c}, H = {h} and gate="{gate}"')
