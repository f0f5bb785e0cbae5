"""The formulas of triangle attention, its layer, the transition and `pair_bias`, and their check.

A call names its op under "op". Its first tensor is the op's input, "q" or "x". Nothing here shares
code with the package's reference.
"""

import contextlib

import torch
import torch.nn.functional as F

import cudakern as ck
from cudakern.bench import cublas
from tests.fixtures.activations import ACTIVATIONS
from tests.fixtures.calls import (
    arithmetic_of,
    assert_accurate,
    call_with_parameters,
    input_name,
    tensors_of,
)
from tests.fixtures.rounding import straight_through_tf32, with_gradient_in_tf32

CORE, LAYER, TRANSITION, PAIR_BIAS = OPS = (
    "triangle_attention",
    "triangle_self_attention",
    "transition",
    "pair_bias",
)


def run(call, through=lambda function, *args, **keywords: function(*args, **keywords)):
    """`through` has the signature of `explain`. The core takes its precision from global state."""
    keywords = dict(call)
    op, x = keywords.pop("op"), keywords.pop(input_name(call))
    autocast = keywords.pop("autocast", None)
    with contextlib.ExitStack() as stack:
        if op == CORE and (precision := keywords.pop("precision", None)):
            stack.enter_context(cublas.tf32(precision == "tf32"))
            autocast = torch.bfloat16 if precision == "bfloat16" else autocast
        if autocast:
            stack.enter_context(torch.autocast(x.device.type, autocast))
        return through(_layer if "dropout_mask" in call else getattr(ck, op), x, **keywords)


def _layer(x, node="starting", transpose_bias=False, precision=None, **keywords):
    """Only the module takes a dropout mask."""
    layer = ck.nn.TriangleAttention(
        1, node=node, transpose_bias=transpose_bias, precision=precision, device="meta"
    )
    return call_with_parameters(layer, x, keywords)


class Exact:
    """The steps of a formula in float64."""

    def norm(self, x, weight, bias, eps):
        centred = x.double() - x.double().mean(-1, keepdim=True)
        z = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
        z = z if weight is None else z * weight
        return z if bias is None else z + bias

    def multiply(self, a, b, bias=None):
        """`a @ b.mT + bias`."""
        product = a.double() @ b.double().mT
        return product if bias is None else product + bias

    def rounded(self, values):
        """The result of an elementwise step."""
        return values

    def activate(self, name, values):
        return self.rounded(ACTIVATIONS[name](values))

    def softmax(self, logits):
        return logits.softmax(-1)


class Eager(Exact):
    """PyTorch's own, as the models write them. Norms and the softmax compute in fp32."""

    def __init__(self, call):
        self._dtype, self._is_autocast = arithmetic_of(call), "autocast" in call
        self._is_tf32 = call.get("precision") == "tf32" and self._dtype == torch.float32

    def norm(self, x, weight, bias, eps):
        def read(each):
            dtype = torch.float32 if self._is_autocast else self._dtype
            return None if each is None else _wide(each.to(dtype))

        x, weight, bias = read(x), read(weight), read(bias)
        if bias is not None and bias.requires_grad and (weight is None or not weight.requires_grad):
            # On many rows, PyTorch 2.11 fails to give that gradient alone.
            return F.layer_norm(x, x.shape[-1:], weight, None, eps) + bias
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def multiply(self, a, b, bias=None):
        a, b, bias = (None if each is None else each.to(self._dtype) for each in (a, b, bias))
        if not self._is_tf32:
            return a @ b.mT if bias is None else F.linear(a, b, bias)
        # Whether cuBLAS uses TF32 when allowed depends on the shape, so its rounding is done here.
        product = with_gradient_in_tf32(straight_through_tf32(a) @ straight_through_tf32(b).mT)
        return product if bias is None else product + bias


def formula(call, steps):
    if call["op"] == CORE:
        return _core(call, steps)

    def project(rows, layer):
        return steps.multiply(rows, call[f"{layer}weight"], call.get(f"{layer}bias"))

    x = call["x"]
    z = steps.norm(x, call.get("norm_weight"), call.get("norm_bias"), call.get("eps", 1e-5))
    if call["op"] == PAIR_BIAS:
        return project(z, "").movedim(-1, -3)
    if call["op"] == LAYER:
        gate = steps.activate("sigmoid", project(z, "gate_"))
        y = project(steps.rounded(gate * _attended(call, z, project, steps)), "out_")
    else:
        is_gated = call.get("gate_weight") is not None
        inner = project(z, "gate_" if is_gated else "up_")
        hidden = steps.activate(call.get("activation", "silu"), inner)
        y = project(steps.rounded(hidden * project(z, "up_")) if is_gated else hidden, "down_")
        if call.get("mask") is not None:
            y = y * call["mask"][..., None].to(y.dtype)
    y = y * call["dropout_mask"] if "dropout_mask" in call else y
    return x + y if call.get("residual") else y


def exact(call):
    return formula(call, Exact())


def eager(call):
    """PyTorch's own result at the same dtype and settings, and so the dtype that ours must have."""
    result = formula(call, Eager(call))
    return result.to(call["x"].dtype) if call.get("inplace") else result


def check(call, note=""):
    """Make the call, and check its result and that it changed only what it may."""
    before = call | {name: each.clone() for name, each in tensors_of(call).items()}
    result, note = run(call), f"{note}: {describe(call)}"
    assert_accurate(result, eager(before), exact(before), note)
    assert result is call["x"] if call.get("inplace") else result.is_contiguous(), note
    same = {n: (t == before[n]).all() for n, t in tensors_of(call).items() if t is not result}
    assert torch.stack([*same.values()]).all(), f"{note}: an input changed: {same}"
    return result


def describe(call):
    tensors = tensors_of(call)
    options = {name: each for name, each in call.items() if name not in tensors}
    shown = ("x", "q", "k", "bias", "mask", "kv_lengths", "q_weight", "up_weight", "weight")
    return f"{options} " + ", ".join(
        f"{name} {each.dtype} {[*each.shape]} by {each.stride()}"
        for name, each in tensors.items()
        if name in shown
    )


def _core(call, steps):
    q, k, v = (call[name] for name in "qkv")
    scale = q.shape[-1] ** -0.5 if call.get("scale") is None else call["scale"]
    logits = _wide(steps.rounded(steps.rounded(steps.multiply(q, k) * scale) + call["bias"]))
    if call.get("mask") is not None:
        logits = torch.where(call["mask"] != 0, logits, -1e9)
    if call.get("kv_lengths") is not None:
        keys = torch.arange(k.shape[-2], device=k.device)
        logits = torch.where(keys < call["kv_lengths"], logits, -1e9)
    result = steps.multiply(steps.softmax(logits), v.mT)
    if call.get("kv_lengths") is not None:
        result = torch.where(call["kv_lengths"] > 0, result, 0)
    return result[(None,) * (5 - result.dim())]


def _attended(call, z, project, steps):
    """[..., I, J, H], with the heads side by side."""
    heads, n = call["bias_weight"].shape[0], z.shape[-2]

    def by_node(pairs):
        return pairs.transpose(1, 2) if call.get("node") == "ending" else pairs

    rows = by_node(z.reshape(z.shape[:-3].numel(), *z.shape[-3:]))
    core = {x: project(rows, f"{x}_").unflatten(-1, (heads, -1)).transpose(2, 3) for x in "qkv"}
    order = (0, 3, 2, 1) if call.get("transpose_bias") else (0, 3, 1, 2)
    core["bias"] = project(rows, "bias_").permute(order)[:, None]
    if call.get("mask") is not None:
        mask = call["mask"].expand(z.shape[:-1]).reshape(len(rows), n, n)
        core["mask"] = by_node(mask)[:, :, None, None]
    o = by_node(_core(core, steps).transpose(2, 3).flatten(-2))
    return o.reshape(*z.shape[:-1], o.shape[-1])


def _wide(values):
    return values.to(torch.promote_types(values.dtype, torch.float32))
