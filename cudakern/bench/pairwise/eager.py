"""The four ops as a model writes them in eager PyTorch: whole, or some of their rows."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, silu

from cudakern.bench.pairwise.shape import Shape, Tensors

Core = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]

_BLOCK_ROWS = 128


def core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    logits: Tensor = (q * q.shape[-1] ** -0.5) @ k.mT
    logits += bias
    if mask is not None:
        logits.masked_fill_(~mask, max(-1e9, torch.finfo(logits.dtype).min))
    return logits.softmax(-1) @ v


def result(
    shape: Shape, tensors: Tensors, attend: Core = core, bias: Tensor | None = None
) -> Tensor:
    """The layer takes its `bias` from the caller if `tensors` hold only some of its rows."""
    if shape.kind == "attention":
        return attend(*tensors.values())
    x = tensors["x"]
    if shape.kind == "pair-bias":
        return _pair_bias(_normalised(x, tensors), tensors["weight"]).contiguous()
    if shape.kind == "transition":
        z = _normalised(x, tensors)
        hidden = linear(z, tensors["up_weight"])
        is_gated = "gate_weight" in tensors
        hidden = silu(linear(z, tensors["gate_weight"])) * hidden if is_gated else hidden.relu()
        y = linear(hidden, tensors["down_weight"])
    else:
        z, mask = _normalised(_by_node(shape, x), tensors), tensors["mask"]
        q, k, v, gate = (
            linear(z, tensors[f"{name}_weight"]).unflatten(-1, (shape.h, -1))
            for name in ("q", "k", "v", "gate")
        )
        bias = _pair_bias(z, tensors["bias_weight"]) if bias is None else bias
        mask = None if mask is None else _by_node(shape, mask)[:, :, None, None]
        o = attend(q.transpose(2, 3), k.transpose(2, 3), v.transpose(2, 3), bias[:, None], mask)
        gated = (gate.sigmoid() * o.transpose(2, 3)).flatten(-2)
        y = _by_node(shape, linear(gated, tensors["out_weight"]))
    y = x + y if "residual" in shape.flags else y
    return y.to(x.dtype) if "inplace" in shape.flags else y


def rows_of(shape: Shape, whole: Tensor, rows: Tensor) -> Tensor:
    """Those of a result, which for the ending node are its columns."""
    return whole.index_select(
        2 if shape.kind == "pair-bias" or "ending" in shape.flags else 1, rows
    )


def some_rows(shape: Shape, tensors: Tensors, rows: Tensor, exact: bool = False) -> Tensor:
    """`rows_of` the result, in float64 if `exact`, and in little memory."""

    def widened(x: Tensor) -> Tensor:
        return x.double() if exact and x.is_floating_point() else x

    def taken(name: str, x: Tensor) -> Tensor:
        is_by_row = name in ("x", "q", "k", "v", "mask")
        return widened(x.index_select(1 + ("ending" in shape.flags), rows) if is_by_row else x)

    some: Tensors = {name: None if x is None else taken(name, x) for name, x in tensors.items()}
    if shape.kind != "attention-layer":
        return result(shape, some)
    blocks = _by_node(shape, tensors["x"]).split(_BLOCK_ROWS, 1)
    parts = [_pair_bias(_normalised(widened(x), some), some["bias_weight"]) for x in blocks]
    return result(shape, some, bias=torch.cat(parts, 2))


def _by_node(shape: Shape, pairs: Tensor) -> Tensor:
    return pairs.transpose(1, 2) if "ending" in shape.flags else pairs


def _normalised(x: Tensor, tensors: Tensors) -> Tensor:
    weight, bias = tensors["norm_weight"], tensors["norm_bias"]
    return layer_norm(x.to(weight.dtype), x.shape[-1:], weight, bias)


def _pair_bias(z: Tensor, weight: Tensor) -> Tensor:
    return linear(z, weight).movedim(-1, 1)
