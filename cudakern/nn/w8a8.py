"""A linear layer with 8-bit weights and activations, for inference."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cudakern import compat
from cudakern.dispatch import autocast, checks
from cudakern.ops.gemm.quantize import INPUTS, quantize_rows
from cudakern.ops.gemm.reference import LARGEST
from cudakern.ops.gemm.scaled_mm import scaled_mm

_NAME = "W8A8Linear"


class W8A8Linear(torch.nn.Module):
    """`x @ weight.T + bias`, with a scale for each row of `weight` and, at each call, of `x`.

    `dtype` is that of both operands: int8, float8_e4m3fn or float8_e5m2. The result has the input's
    dtype, or autocast's. `fast_accumulation` is `scaled_mm`'s. A new layer holds zeros, ready for
    `load_state_dict`; `from_linear` makes one from a trained layer. Casts such as `half()` leave
    the buffers as they are. A backward pass through the layer raises.
    """

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype = torch.int8,
        *,
        fast_accumulation: bool = False,
    ) -> None:
        super().__init__()
        checks.dtype_option(_NAME, "dtype", dtype, LARGEST)
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            checks.at_least(_NAME, name, checks.integers(_NAME, name, size, 1), 0)
        if not isinstance(fast_accumulation, bool):
            raise TypeError(
                f"{_NAME}: fast_accumulation is {fast_accumulation!r}; it must be True or False"
            )
        self.in_features, self.out_features = in_features, out_features
        self.fast_accumulation = fast_accumulation
        weight = torch.zeros(out_features, in_features, dtype=dtype, device=device)
        scale = weight.new_zeros(out_features, 1, dtype=torch.float32)
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", scale.new_zeros(out_features) if bias else None)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        dtype: torch.dtype = torch.int8,
        *,
        fast_accumulation: bool = False,
    ) -> "W8A8Linear":
        """A layer made from the weight and bias of `linear`, on its device. It shares no memory."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(
                f"{_NAME}: linear is a {type(linear).__name__}; it must be a torch.nn.Linear"
            )
        weight, bias = linear.weight, linear.bias
        checks.typed_tensor(_NAME, "linear.weight", weight, checks.FLOATS)
        if torch.nn.parameter.is_lazy(weight):
            raise ValueError(f"{_NAME}: linear is lazy, and has no weight yet; run it once first")
        n, k = weight.shape
        layer = cls(k, n, bias is not None, "meta", dtype, fast_accumulation=fast_accumulation)
        values = weight.detach() if weight.dtype in INPUTS else weight.detach().float()
        layer.weight, layer.weight_scale = quantize_rows(values, dtype)
        if bias is not None:
            layer.bias = bias.detach().to(torch.float32, copy=True)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        weight, n, k = self.weight, self.out_features, self.in_features
        checks.typed_tensor(_NAME, "input", input, INPUTS)
        checks.same_device(_NAME, "input", input, "the weight", weight)
        if input.dim() == 0 or input.shape[-1] != k:
            raise ValueError(
                f"{_NAME}: input has shape {tuple(input.shape)}; it must be [..., {k}]"
            )
        leading = input.shape[:-1]
        values, scales = quantize_rows(input, weight.dtype)
        rows = math.prod(leading)
        result = scaled_mm(
            values.view(rows, k),
            weight.T,
            scales.view(rows),
            self.weight_scale.T,
            self.bias,
            out_dtype=autocast.dtype_for(input) or input.dtype,
            fast_accumulation=self.fast_accumulation,
        )
        return result.view(*leading, n)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, dtype={self.weight.dtype}"
            + (", fast_accumulation=True" if self.fast_accumulation else "")
        )

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot load an fp8 tensor, so the weight is saved as bytes."""
        buffers = compat.buffers_of(self) | {"weight": self.weight.view(torch.uint8)}
        return compat.state_of(self, buffers=buffers, weight_dtype=self.weight.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtype = state.pop("weight_dtype")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight = self.weight.view(dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every move and cast calls this. Apply the change of device, but not that of dtype."""

        def keeping_dtype(buffer: Tensor) -> Tensor:
            probe = fn(buffer.new_empty(0))
            return fn(buffer) if probe.dtype == buffer.dtype else buffer.to(probe.device)

        return super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """PyTorch would cast another kind of weight, whose scales then no longer fit."""
        given, errors = state.get(f"{prefix}weight"), rest[-1]
        if isinstance(given, Tensor) and given.dtype != self.weight.dtype:
            errors.append(
                f"{_NAME}: {prefix}weight has dtype {given.dtype}; it must have the layer's, "
                f"{self.weight.dtype}. For a float weight, load a Linear and use from_linear."
            )
        else:
            super()._load_from_state_dict(state, prefix, *rest)
