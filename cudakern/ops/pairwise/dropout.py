"""The dropout mask of a triangle update, by which the kernels multiply it before its residual add.

It holds the scale of the kept elements, and broadcasts to the shape of x.
"""

from typing import Any

from torch import Tensor

from cudakern.dispatch import checks
from cudakern.dispatch.problem import PerArgument

_NAME = "dropout_mask"


def check(op: str, args: Any) -> None:
    if (mask := args.dropout_mask) is not None:
        _check(op, mask, args.x)


def _check(op: str, mask: Tensor, x: Tensor) -> None:
    checks.typed_tensor(op, _NAME, mask, checks.FLOATS)
    checks.same_device(op, _NAME, mask, "x", x)
    checks.broadcasts(op, _NAME, mask, x.shape)


def prepared(op: str, mask: Tensor | None, x: Tensor, residual: bool, inplace: bool) -> Any:
    """A layer's argument, as the fused kernels read it: with x's dtype, rank and channels."""
    if mask is None:
        return None
    checks.typed_tensor(op, "x", x, checks.FLOATS)
    _check(op, mask, x)
    if inplace or not residual:
        raise ValueError(f"{op}: {_NAME} is given; it needs residual=True, and inplace=False")
    if mask.requires_grad:
        raise ValueError(f"{op}: {_NAME} requires a gradient; it must be a constant")
    shape = *[1] * (x.dim() - mask.dim()), *mask.shape
    return mask.to(x.dtype).expand(*shape[:-1], x.shape[-1]).contiguous()


def with_one_batch(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """For `x` as [B, R, N, C]."""
    if mask is None or mask.dim() < 4 or x.dim() == 4:
        return mask
    return mask.expand(*x.shape[:-3], *mask.shape[-3:]).flatten(0, -4)


def expanded(views: PerArgument) -> PerArgument:
    """The core takes it with x's shape."""
    if (mask := getattr(views, _NAME, None)) is None:
        return views
    return views._replace(dropout_mask=mask.expanded(views.x.shape))
