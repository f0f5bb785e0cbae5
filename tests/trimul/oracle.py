"""TriMul by its formula in float64 and by eager PyTorch, and random calls to compare on.

Nothing here shares code with the package's reference.
"""

import torch
import torch.nn.functional as F

import cudakern as ck
from tests.fixtures.calls import SETTINGS, assert_accurate, call_with_parameters, tensors_of
from tests.fixtures.guards import guarded_copy
from tests.fixtures.rounding import straight_through_tf32, with_gradient_in_tf32

DIRECTIONS = ("outgoing", "incoming")
GATES = ("output", "hidden")
PROJECTIONS = ("p_in", "g_in", "p_out", "g_out")
PARAMETERS = [
    f"{layer}_{kind}"
    for layer in ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
    for kind in ("weight", "bias")
]


def random_call(device, setting="bf16", n=21, c=64, h=None, batch=(2,), **keywords):
    """Every parameter is random, and the mask is not symmetric. `keywords` override any."""
    dtype, weight_dtype, options = SETTINGS[setting]
    h = h or c
    gates = h if keywords.get("gate") == "hidden" else c
    shapes = {"norm_in": (c,), "p_in": (2 * h, c), "g_in": (2 * h, c)}
    shapes |= {"norm_out": (h,), "p_out": (c, h), "g_out": (gates, c)}

    def normal(shape, mean, std, dtype=weight_dtype):
        return guarded_copy(torch.empty(shape, dtype=dtype, device=device).normal_(mean, std))

    call = {
        "x": normal((*batch, n, n, c), 0, 1, dtype),
        "mask": guarded_copy((torch.rand(*batch, n, n, device=device) < 0.8).to(dtype)),
    }
    for layer, shape in shapes.items():
        mean, std = (0, shape[1] ** -0.5) if layer in PROJECTIONS else (1, 0.3)
        call[f"{layer}_weight"] = normal(shape, mean, std)
        call[f"{layer}_bias"] = normal(shape[:1], 0, 0.5)
    return call | options | keywords


def run(call, function=ck.trimul):
    keywords = dict(call)
    dtype = keywords.pop("autocast", None)
    if dtype is None:
        return function(**keywords)
    with torch.autocast(call["x"].device.type, dtype):
        return function(**keywords)


def through_layer(x, direction="outgoing", gate="output", precision=None, **keywords):
    """Only the module takes a dropout mask."""
    layer = ck.nn.TriangleMultiplication(
        1, 1, direction, gate=gate, precision=precision, device="meta"
    )
    return call_with_parameters(layer, x, keywords)


def exact(call):
    """The formula, written out in float64."""
    return exact_steps(call)["result"]


def exact_steps(call):
    """The result, and by each norm's name its rows before the gain and the bias."""
    p, steps = {name: each.double() for name, each in tensors_of(call).items()}, {}

    def norm(v, layer):
        centred = v - v.mean(-1, keepdim=True)
        deviation = (centred.square().mean(-1, keepdim=True) + call.get("eps", 1e-5)).sqrt()
        steps[layer] = centred / deviation
        return steps[layer] * p.get(f"{layer}_weight", 1) + p.get(f"{layer}_bias", 0)

    def project(v, layer):
        return v @ p[f"{layer}_weight"].T + p.get(f"{layer}_bias", 0)

    z = norm(p["x"], "norm_in")
    both = project(z, "g_in").sigmoid() * project(z, "p_in")
    a, b = (both * p["mask"][..., None] if "mask" in p else both).chunk(2, -1)
    t = norm(torch.einsum(equation(call), a, b), "norm_out")
    gate = project(z, "g_out").sigmoid()
    is_hidden = call.get("gate") == "hidden"
    y = project(gate * t, "p_out") if is_hidden else gate * project(t, "p_out")
    y = y * p.get("dropout_mask", 1)
    return steps | {"result": p["x"] + y if call.get("residual") else y}


def eager(call, wide_sums=False):
    """PyTorch's own result at the same dtype and settings, and so the dtype that ours must have.

    `wide_sums` contracts and normalises in fp32, as models do when fp16 would overflow.
    """
    x, autocast = call["x"], call.get("autocast")
    precision = call.get("precision") if x.dtype == torch.float32 else None
    dtype = torch.float32 if autocast else torch.bfloat16 if precision == "bfloat16" else x.dtype
    p = {name: each.to(dtype) for name, each in tensors_of(call).items()}
    # Whether cuBLAS uses TF32 when allowed depends on the shape, so its rounding is done here.
    is_tf32 = precision == "tf32" and not autocast
    operand = straight_through_tf32 if is_tf32 else lambda each: each
    product = with_gradient_in_tf32 if is_tf32 else lambda each: each

    def norm(v, layer):
        # As on a GPU. On the CPU, PyTorch would add up a 16-bit norm's gradients in 16 bits.
        v = v.to(torch.promote_types(v.dtype, torch.float32))
        affine = [p.get(f"{layer}_{kind}") for kind in ("weight", "bias")]
        affine = [None if each is None else each.to(v.dtype) for each in affine]
        return F.layer_norm(v, v.shape[-1:], *affine, call.get("eps", 1e-5)).to(dtype)

    def project(v, layer):
        operands, bias = (operand(v), operand(p[f"{layer}_weight"])), p.get(f"{layer}_bias")
        if is_tf32 and bias is not None:
            return product(F.linear(*operands)) + bias
        return product(F.linear(*operands, bias))

    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        z = norm(p["x"], "norm_in")
        both = project(z, "g_in").sigmoid() * project(z, "p_in")
        both = both * p["mask"][..., None].to(both.dtype) if "mask" in p else both
        with torch.autocast(x.device.type, enabled=False):
            a, b = operand(both.float() if wide_sums else both).chunk(2, -1)
            t = norm(product(torch.einsum(equation(call), a, b)), "norm_out")
        gate = project(z, "g_out").sigmoid()
        is_hidden = call.get("gate") == "hidden"
        y = project(gate * t, "p_out") if is_hidden else gate * project(t, "p_out")
    y = y * call["dropout_mask"] if "dropout_mask" in call else y
    y = x + y if call.get("residual") else y
    return y.to(x.dtype) if call.get("inplace") else y


def assert_update(result, call, note=""):
    assert_accurate(result, eager(call), exact(call), f"{note} {describe(call)}")


def check(call, note="", function=ck.trimul):
    """Make the call, and check its result and that it changed only what it may."""
    before = call | {name: each.clone() for name, each in tensors_of(call).items()}
    result = run(call, function)
    assert_update(result, before, f"{note} x strides {call['x'].stride()}")
    assert result is call["x"] if call.get("inplace") else result.is_contiguous(), note
    same = {n: (t == before[n]).all() for n, t in tensors_of(call).items() if t is not result}
    assert torch.stack([*same.values()]).all(), f"{note}: an input changed: {same}"
    return result


def describe(call):
    x, options = call["x"], {k: v for k, v in call.items() if k not in tensors_of(call)}
    return f"{x.dtype} {tuple(x.shape)} H={call['p_out_weight'].shape[1]} {options}"


def equation(call):
    is_incoming = call.get("direction") == "incoming"
    return "...kih,...kjh->...ijh" if is_incoming else "...ikh,...jkh->...ijh"
