"""Reference convolutions. The padding may differ from side to side, and results are not rounded."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.ops.precision import widened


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
    steps = *stride, *padding, *dilation
    x, weight = _wide_copy(x, steps), _wide_copy(weight, steps)
    return unwidened(x, weight, bias, shape, stride, padding, dilation, groups, transposed)


def unwidened(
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
    zeros = [0] * len(stride)
    before, after = padding[: len(stride)], padding[len(stride) :]
    extra = [first - last for first, last in zip(before, after, strict=True)]
    if x.numel() == 0 or weight.numel() == 0 or 0 in shape:
        y = x.new_zeros(shape)
    elif not transposed:
        x, before = _evenly_padded(x, padding, stride, shape, weight.shape, dilation)
        y = torch.convolution(x, weight, None, stride, before, dilation, False, zeros, groups)
    elif all(0 <= each < step for each, step in zip(extra, stride, strict=True)):
        y = torch.convolution(x, weight, None, stride, before, dilation, True, extra, groups)
    else:
        y = torch.convolution(x, weight, None, stride, zeros, dilation, True, zeros, groups)
        y = _padded(y, [-each for each in padding])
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
    steps, zeros = (*stride, *padding, *dilation), [0] * len(stride)
    grad, x = _wide_copy(grad, steps), _wide_copy(x, steps)
    weight = x.new_zeros(shape)
    if x.numel() == 0 or grad.numel() == 0:
        return weight
    x, before = _evenly_padded(x, padding, stride, grad.shape, shape, dilation)
    options = None, stride, before, dilation, False, zeros, groups, (False, True, False)
    found: Tensor = torch.ops.aten.convolution_backward(grad, x, weight, *options)[1]
    return found


def _wide_copy(x: Tensor, steps: Sequence[int]) -> Tensor:
    """Widened, and with the strides of a new tensor.

    On channels-last tensors, PyTorch's CPU kernels misread the strides of some dimensions of size
    1, and the gradient of a strided 1x1 filter writes past its memory. Its fp32 kernels crash on a
    huge stride, padding or dilation.
    """
    wide = x.double() if max(map(abs, steps)) >= 2**15 else widened(x)
    return wide.clone(memory_format=torch.contiguous_format)


def _evenly_padded(
    x: Tensor,
    padding: Sequence[int],
    stride: Sequence[int],
    result: Sequence[int],
    weight: Sequence[int],
    dilation: Sequence[int],
) -> tuple[Tensor, Sequence[int]]:
    """An input and one padding for both sides that give the same result, with no copy if it can."""
    for dim, step in enumerate(stride):
        last_start = x.shape[2 + dim] + 2 * padding[dim] - (weight[2 + dim] - 1) * dilation[dim] - 1
        if last_start // step + 1 != result[2 + dim]:
            return _padded(x, padding), [0] * len(stride)
    return x, padding[: len(stride)]


def _padded(x: Tensor, padding: Sequence[int]) -> Tensor:
    """Negative amounts crop, and may reach into what the other side adds."""
    dims = len(padding) // 2
    sides = [padding[dim + side] for dim in reversed(range(dims)) for side in (0, dims)]
    if not any(sides):
        return x
    return F.pad(F.pad(x, [max(each, 0) for each in sides]), [min(each, 0) for each in sides])
