"""PyTorch's linear layer, computed by our op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.compat import jagged_like, member
from cudakern.nn.bypass import is_subclass
from cudakern.ops.gemm.linear import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, computed by `cudakern.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = member(self, "weight"), member(self, "bias")
        if is_subclass(weight):
            return F.linear(input, weight, bias)
        if isinstance(input, Tensor) and input.is_nested:
            return self._forward_nested(input, weight, bias)
        return linear(input, weight, bias)

    def _forward_nested(self, input: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`torch.nn.TransformerEncoder` makes nested tensors of padded batches by itself."""
        if input.layout == torch.jagged:  # with the input's offsets, the two can be added
            return jagged_like(input, linear(input.values(), weight, bias))
        items = [linear(item, weight, bias) for item in input.unbind()]
        return torch.nested.as_nested_tensor(items)
