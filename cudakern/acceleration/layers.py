"""Converted layers: each runs our op where that pays, and otherwise its own `forward`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from cudakern.acceleration import plans, policy
from cudakern.compat import CONV_METHOD, base_of, own_parameters
from cudakern.nn.bypass import is_subclass
from cudakern.nn.conv import Convolution, ConvTranspose2d
from cudakern.nn.conversion import convolution_for, home_of
from cudakern.nn.linear import Linear
from cudakern.nn.max_pool import MaxPool2d
from cudakern.nn.overlay import Overlay
from cudakern.ops.conv.functions import convolve
from cudakern.ops.conv.geometry import Geometry
from cudakern.ops.gemm.linear import linear

_LINEAR, _LINEAR_FORWARD = F.linear, torch.nn.Linear.forward


def autocast_copy(weight: Tensor) -> Tensor:
    """Under autocast, the copy that PyTorch's own layer would read and save for its backward pass.

    Our ops would save the weight itself, and so refuse a program that steps its optimiser between
    the two passes. Of the ops that use autocast's cache, only `einsum` can do nothing else.
    """
    if not torch.is_autocast_enabled() or is_compiling():
        return weight
    copy = torch.einsum("...", weight)
    return weight if copy.dtype == weight.dtype else base_of(copy)


class Converted(Overlay):
    OP: str
    """`accelerate`'s name for it."""
    _replaced: Any
    """The original class's `forward`. A program may patch that later."""
    _pins: tuple[plans.Pin, ...]

    def _forward(self, x: Any) -> Any:
        """A plan that would only call the op saves nothing."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled():
            return self._choose(x)
        found = plans.planned(self, None, [x], lambda: self._choose(x))
        return self._choose(x) if found is NotImplemented else found

    def cast_weight(self) -> Tensor:
        """The first of `operands`, as our op should get it."""
        return autocast_copy(own_parameters(self)[0])

    def _choose(self, x: Any) -> Any:
        raise NotImplementedError


class ConvertedLinear(Converted):
    OP = "linear"

    def operands(self) -> tuple[Any, Any]:
        """The weight as [N, K], and the bias. The first is None if only `forward` can tell."""
        is_known = self._original.forward is self._replaced and F.linear is _LINEAR
        return own_parameters(self) if is_known else (None, None)

    def forward(self, input: Tensor) -> Any:
        weight, bias = own_parameters(self)  # `operands`, without the time of one more call
        if (
            weight is None
            or self._original.forward is not self._replaced
            or F.linear is not _LINEAR
        ):
            return self._original.forward(self, input)
        if type(input) is Tensor and policy.is_slight(input, weight, policy.PRODUCT):
            return _LINEAR(input, weight, bias)
        return self._forward(input)

    def _choose(self, x: Any) -> Any:
        weight, bias = self.operands()
        call = policy.call_of("matmul", x, weight, bias)
        if call is not None and policy.product_pays(call, x, weight):
            return linear(x, self.cast_weight(), bias)
        return _LINEAR(x, weight, bias)


class ConvertedTransposedLinear(ConvertedLinear):
    """transformers' `Conv1D`, as in GPT-2. It is a linear layer whose weight is [K, N]."""

    def operands(self) -> tuple[Any, Any]:
        weight, bias = super().operands()
        is_plain = weight is not None and not is_subclass(weight) and weight.dim() == 2
        return (weight.t(), bias) if is_plain else (None, None)

    def cast_weight(self) -> Tensor:
        return super().cast_weight().t()

    def forward(self, x: Tensor) -> Any:
        return self._forward(x)

    def _choose(self, x: Any) -> Any:
        weight, bias = self.operands()
        call = None if weight is None else policy.call_of("matmul", x, weight, bias)
        if call is not None and policy.product_pays(call, x, weight):
            return linear(x, self.cast_weight(), bias)
        return self._original.forward(self, x)


class ConvertedConvolution(Converted):
    OP = "conv"
    groups: int
    transposed: bool
    _input_and_geometry: Callable[..., tuple[Tensor, Geometry]]

    def operands(self) -> tuple[Any, Any]:
        is_known = self._original.forward is self._replaced and CONV_METHOD not in self.__dict__
        return own_parameters(self) if is_known else (None, None)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        weight, _ = own_parameters(self)
        is_usual = weight is not None and type(input) is Tensor and not input.is_nested
        if is_usual and policy.is_slight_convolution(input, weight, self.groups):
            return self._original.forward(self, input, *args, **kwargs)
        return self._choose(input, *args, **kwargs) if args or kwargs else self._forward(input)

    def _choose(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        weight, bias = self.operands()
        call = None if weight is None else policy.call_of("conv", x, weight, bias)
        if call is not None and policy.convolution_pays(call, x, weight, self.groups):
            x, geometry = self._input_and_geometry(x, weight, *args, **kwargs)
            return convolve(x, self.cast_weight(), bias, geometry, self.transposed)
        return self._original.forward(self, x, *args, **kwargs)


class ConvertedMaxPool(Converted):
    OP = "max_pool"

    def forward(self, input: Tensor) -> Any:
        call = self._original.forward is self._replaced and policy.call_of("max_pool", input)
        if call and policy.reaches(input.numel(), policy.POOL[call.route]):
            return super().forward(input)
        return self._original.forward(self, input)


def members_for(kind: type[torch.nn.Module]) -> dict[str, Any]:
    pins = (kind, "forward", kind.forward), (F, "linear", _LINEAR)
    return {"_replaced": staticmethod(kind.forward), "_pins": pins}


_OF_OUR_LAYERS: dict[object, type[Converted]] = {
    Linear.forward: ConvertedLinear,
    Convolution.forward: ConvertedConvolution,
    ConvTranspose2d.forward: ConvertedConvolution,
}


def mixins_for(kind: type[torch.nn.Module]) -> tuple[Any, ...]:
    """The bases that convert a layer of this class, or of a subclass that keeps its `forward`."""
    if ours := _OF_OUR_LAYERS.get(kind.forward):
        return (ours,)
    if kind.forward is _LINEAR_FORWARD:
        return (ConvertedLinear, Linear) if issubclass(kind, torch.nn.Linear) else ()
    if home_of(kind.forward) == "transformers.pytorch_utils.Conv1D.forward":
        return (ConvertedTransposedLinear,)
    if home_of(kind.forward) == "torch.nn.modules.pooling.MaxPool2d.forward":
        return ConvertedMaxPool, MaxPool2d
    convolution: type[Convolution] | None = convolution_for(kind)
    return (ConvertedConvolution, convolution) if convolution else ()
