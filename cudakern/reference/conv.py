"""Convolutions whose padding may differ from side to side. The results are not rounded."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.reference.batch_norm import widened


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    transposed: bool,
) -> Tensor:
    """`padding` has all the amounts before, then all those after. `shape` is the result's."""
    x, weight, zeros = widened(x), widened(weight), [0] * len(stride)
    options = stride, zeros, dilation, transposed, zeros, groups
    if x.numel() == 0 or weight.numel() == 0:
        y = x.new_zeros(shape)
    elif transposed:
        y = _padded(torch.convolution(x, weight, None, *options), [-each for each in padding])
    else:
        y = torch.convolution(_padded(x, padding), weight, None, *options)
    return y if bias is None else y + bias.reshape(bias.shape[0], *[1] * len(stride))


def weight_gradient(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    grad, x, zeros = widened(grad), widened(x), [0] * len(stride)
    weight = x.new_zeros(shape)
    if x.numel() == 0 or grad.numel() == 0:
        return weight
    options = None, stride, zeros, dilation, False, zeros, groups, (False, True, False)
    # The CPU's kernels misread some strides of dimensions of size 1.
    grad, x = (each.clone(memory_format=torch.contiguous_format) for each in (grad, x))
    found: Tensor = torch.ops.aten.convolution_backward(
        grad, _padded(x, padding), weight, *options
    )[1]
    return found


def _padded(x: Tensor, padding: Sequence[int]) -> Tensor:
    """Negative amounts crop, and may reach into what the other side adds."""
    dims = len(padding) // 2
    sides = [padding[dim + side] for dim in reversed(range(dims)) for side in (0, dims)]
    if not any(sides):
        return x
    return F.pad(F.pad(x, [max(each, 0) for each in sides]), [min(each, 0) for each in sides])
