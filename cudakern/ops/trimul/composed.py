"""The stages from matrix products and PyTorch's elementwise ops, for calls that no variant takes.

They are the CPU's stages too. Each goes by bands of rows, which bounds its temporaries.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cudakern.ops.trimul.call import Call
from cudakern.ops.trimul.product import operand_dtype, product

_MOST_BANDS = 8
_FEWEST_BAND_PIXELS = 1 << 15  # smaller bands would be bound by their launches

_Band = tuple[slice, slice]
"""Items and rows."""


class _Layer:
    """A weight and a bias in the dtype that they are used in, and the sums of their gradients."""

    def __init__(self, call: Call, weight: Tensor, bias: Tensor | None, is_trained: bool) -> None:
        self.call, self.weight, self.bias, self.is_trained = call, weight, bias, is_trained
        shapes = (weight.shape, weight.shape[:1]) if is_trained else ()
        self.sums = [weight.new_zeros(shape, dtype=_wide(call)) for shape in shapes]


class _Norm(_Layer):
    """`backward` belongs to the latest `forward`."""

    def __init__(self, call: Call, name: str, width: int, is_trained: bool = False) -> None:
        weight, bias = (
            call.x.new_full((width,), absent, dtype=_wide(call)) if each is None else each
            for each, absent in zip(_parameters(call, name, _wide(call)), (1, 0), strict=True)
        )
        super().__init__(call, weight, bias, is_trained)

    def forward(self, pixels: Tensor) -> Tensor:
        rows = _rows(pixels, self.weight.dtype)
        affine = self.weight, self.bias
        normal, *moments = torch.native_layer_norm(rows, rows.shape[1:], *affine, self.call.eps)
        self._kept = rows, rows.shape[1:], *moments, *affine
        return normal.to(operand_dtype(self.call))

    def backward(self, grad: Tensor) -> Tensor:
        wanted = True, self.is_trained, self.is_trained
        grad = grad.to(self.weight.dtype)
        found: list[Tensor] = torch.ops.aten.native_layer_norm_backward(grad, *self._kept, wanted)
        del self._kept
        for total, part in zip(self.sums, found[1:], strict=False):
            total.add_(part)
        return found[0]


class _Linear(_Layer):
    def __init__(self, call: Call, name: str, is_trained: bool = False, half: int | None = None):
        """`half` picks a's rows or b's, wherever they lie."""
        if half is not None and call.weights.p_b_weight is not None:
            name, half = name.replace("_in", "_b") if half else name, None
        weight, bias = (
            each if each is None or half is None else each.chunk(2)[half]
            for each in _parameters(call, name, operand_dtype(call))
        )
        assert weight is not None
        super().__init__(call, weight, bias, is_trained)

    def forward(self, rows: Tensor) -> Tensor:
        return product(self.call, rows, self.weight.T, self.bias)

    def backward(self, grad: Tensor, rows: Tensor) -> Tensor:
        if self.is_trained:
            self.sums[0] += product(self.call, grad.T, rows, is_wide=True)
            self.sums[1] += grad.sum(0, dtype=self.sums[1].dtype)
        return product(self.call, grad, self.weight)


def project(call: Call, a: Tensor, b: Tensor) -> None:
    norm, branches = _Norm(call, "norm_in", call.x.shape[-1]), _branches(call)
    for planes in (a, b):
        _clear_padding(call, planes)
    for band in _bands(call):
        z, mask = norm.forward(call.x[band]), _mask(call, band)
        for planes, (value, gate) in zip((a, b), branches, strict=True):
            rows = gate.forward(z).sigmoid_().mul_(value.forward(z))
            _put(_pixels(call, planes)[band], rows if mask is None else rows.mul_(mask))


def emit(call: Call, t: Tensor, out: Tensor) -> None:
    norm_in, norm_out, value, gate = _last_layers(call)
    for band in _bands(call):
        opening = gate.forward(norm_in.forward(call.x[band])).sigmoid_()
        n = norm_out.forward(_pixels(call, t)[band])
        is_hidden = call.gate == "hidden"
        y = value.forward(n.mul_(opening)) if is_hidden else value.forward(n).mul_(opening)
        _put(out[band], y, call.x[band] if call.residual else None)


def emit_grad(
    call: Call, grad: Tensor, t: Tensor, grad_x: Tensor, grad_t: Tensor, sums: Tensor | None
) -> None:
    norm_in, norm_out, value, gate = layers = _last_layers(call, sums is not None)
    _clear_padding(call, grad_t)
    for band in _bands(call):
        z, n = norm_in.forward(call.x[band]), norm_out.forward(_pixels(call, t)[band])
        opening, upstream = gate.forward(z).sigmoid_(), _rows(grad[band], z.dtype)
        if call.gate == "hidden":
            upstream = value.backward(upstream, n * opening)
            grad_opening, grad_n = n.mul_(upstream), upstream.mul_(opening)
        else:
            grad_opening = value.forward(n).mul_(upstream)
            grad_n = value.backward(upstream * opening, n)
        _put(_pixels(call, grad_t)[band], norm_out.backward(grad_n))
        grad_z = gate.backward(torch.ops.aten.sigmoid_backward(grad_opening, opening), z)
        _put(grad_x[band], norm_in.backward(grad_z), grad[band] if call.residual else None)
    _gather([each for layer in layers for each in layer.sums], sums)


def project_grad(
    call: Call,
    earlier: Tensor,
    grad_planes: Sequence[Tensor],
    grad_x: Tensor,
    grad_mask: Tensor | None,
    sums: Tensor | None,
) -> None:
    norm = _Norm(call, "norm_in", call.x.shape[-1], sums is not None)
    branches = _branches(call, sums is not None)
    if grad_mask is not None:
        grad_mask.zero_()
    for band in _bands(call):
        z, mask = norm.forward(call.x[band]), _mask(call, band)
        grad_z = torch.zeros_like(z, dtype=_wide(call))
        for planes, (value, gate) in zip(grad_planes, branches, strict=True):
            upstream = _rows(_pixels(call, planes)[band], z.dtype)
            opening, grad_opening = gate.forward(z).sigmoid_(), value.forward(z).mul_(upstream)
            if grad_mask is not None:
                part = (grad_opening * opening).sum(1, dtype=grad_mask.dtype)
                grad_mask[band] += part.view_as(grad_mask[band])
            if mask is not None:
                upstream, grad_opening = upstream * mask, grad_opening.mul_(mask)
            grad_z += value.backward(upstream * opening, z)
            grad_z += gate.backward(torch.ops.aten.sigmoid_backward(grad_opening, opening), z)
        _put(grad_x[band], norm.backward(grad_z), earlier[band])
    kinds = [zip(a.sums, b.sums, strict=True) for a, b in zip(*branches, strict=True)]
    _gather([*norm.sums, *(each for kind in kinds for both in kind for each in both)], sums)


def _wide(call: Call) -> torch.dtype:
    return torch.promote_types(call.update_dtype, torch.float32)


def _parameters(call: Call, name: str, dtype: torch.dtype) -> list[Tensor | None]:
    found = (getattr(call.weights, f"{name}_{kind}") for kind in ("weight", "bias"))
    return [None if each is None else each.to(dtype) for each in found]


def _branches(call: Call, is_trained: bool = False) -> list[list[_Linear]]:
    """The value and the gate of a, and of b."""
    return [[_Linear(call, name, is_trained, half) for name in ("p_in", "g_in")] for half in (0, 1)]


def _last_layers(call: Call, is_trained: bool = False) -> tuple[_Norm, _Norm, _Linear, _Linear]:
    return (
        _Norm(call, "norm_in", call.x.shape[-1], is_trained),
        _Norm(call, "norm_out", call.hidden, is_trained),
        _Linear(call, "p_out", is_trained),
        _Linear(call, "g_out", is_trained),
    )


def _bands(call: Call) -> Iterator[_Band]:
    """Some whole items, or some rows of one."""
    items, rows, columns, _ = call.x.shape
    if rows * columns == 0:
        return
    lines = math.ceil(max(items * rows / _MOST_BANDS, _FEWEST_BAND_PIXELS / columns))
    together = max(lines // rows, 1)
    for item in range(0, items, together):
        for row in range(0, rows, lines):
            yield slice(item, item + together), slice(row, row + lines)


def _pixels(call: Call, planes: Tensor) -> Tensor:
    """Planes, seen in the shape of x."""
    return planes[:, :, : call.x.shape[1], : call.x.shape[2]].movedim(1, -1)


def _clear_padding(call: Call, planes: Tensor) -> None:
    planes[:, :, call.x.shape[1] :] = 0
    planes[:, :, :, call.x.shape[2] :] = 0


def _rows(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense matrix, which may be the same memory."""
    return pixels.to(dtype, memory_format=torch.contiguous_format).contiguous().flatten(0, -2)


def _mask(call: Call, band: _Band) -> Tensor | None:
    if call.mask is None:
        return None
    return _rows(call.mask.expand(call.x.shape[:-1])[band][..., None], operand_dtype(call))


def _put(pixels: Tensor, rows: Tensor, addend: Any = None) -> None:
    if addend is None:
        pixels.copy_(rows.view(pixels.shape))
    else:
        torch.add(rows.view(pixels.shape), addend, out=pixels)


def _gather(parts: Sequence[Tensor], sums: Tensor | None) -> None:
    if sums is not None:
        torch.cat([each.flatten() for each in parts], out=sums)
