"""What an op makes, and when PyTorch would put its channels last."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudakern import compat


class Result(NamedTuple):
    """A dense tensor that an op will write."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False
    """Whether dimension 1 is the contiguous one."""
    order: tuple[int, ...] = ()
    """Any other layout: the dimensions, innermost first."""

    @property
    def dims(self) -> list[int]:
        """Innermost first."""
        order = list(self.order or reversed(range(len(self.shape))))
        if self.channels_last:
            order.insert(0, order.pop(-2))
        return order

    @property
    def strides(self) -> tuple[int, ...]:
        strides, step = [0] * len(self.shape), 1
        for dim in self.dims:
            strides[dim], step = step, step * torch.sym_max(self.shape[dim], 1)
        return tuple(strides)

    def empty(self, beside: Tensor) -> Tensor:
        return beside.new_empty_strided(self.shape, self.strides, dtype=self.dtype)

    def holding(self, values: Tensor) -> Tensor:
        """`values` as the GPU would give them: in this layout, and no view of another tensor."""
        is_fit = values.dtype == self.dtype and values.stride() == self.strides
        return (
            values
            if is_fit and compat.base_of(values) is values
            else self.empty(values).copy_(values)
        )


def suggests_channels_last(tensor: Tensor) -> bool:
    """PyTorch's reading of the strides of [N, C, ...]. In doubt, the channels come first."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) < 3 or strides[1] == 0:
        return False
    least = 0
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True
