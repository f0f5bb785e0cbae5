"""The one way into PyTorch: registration, autocast, autograd, and the choice of a call's route.

The dispatcher costs about as much host time as a small kernel takes, so an eager call on plain
tensors goes around it. Anything else (tracing, subclasses, modes, `torch.func`) takes the
registered op, `torch.ops.cudakern.<name>`. Both routes share one autograd function.
"""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from cudakern import native
from cudakern.ops import checks
from cudakern.ops.launch import View, launch
from cudakern.selection.registry import Family

OPERATORS: dict[str, Operator] = {}

_library = torch.library.Library("cudakern", "DEF")


def _key_set(names: str) -> DispatchKeySet:
    sets = (DispatchKeySet(getattr(DispatchKey, name)) for name in names.split())
    return functools.reduce(operator.or_, sets)


_AUTOCAST_KEYS = _key_set("AutocastCUDA AutocastCPU")
_PLAIN_KEYS = _key_set("CUDA CPU AutogradCUDA AutogradCPU ADInplaceOrView BackendSelect")
_SPECIAL_BITS = ~(_PLAIN_KEYS | _AUTOCAST_KEYS).raw_repr()


class Operator(ABC):
    """An op with one output. Its tensors come first among its arguments, and may be None."""

    name: str
    schema: str
    tensor_count: int
    absent_tensors = 0
    """How many more inputs the family has, which this op never gives."""
    family: Family

    @abstractmethod
    def output(self, *arguments: Any) -> tuple[tuple[int, ...], torch.dtype]:
        """Check the arguments, and give the result's shape and dtype. Sizes may be symbolic."""

    @abstractmethod
    def reference(self, *arguments: Any) -> Tensor:
        """The result by plain PyTorch, for CPU tensors."""

    @abstractmethod
    def problem(self, out: View, *arguments: Any) -> native.core.Problem:
        """The core's problem: the input tensors, given as `View`s, and then `out`."""

    @abstractmethod
    def backward(
        self, grad: Tensor, needed: Sequence[bool], *arguments: Any
    ) -> tuple[Tensor | None, ...]:
        """The gradient of each tensor that needs one. Only those in `saved()` are real tensors."""

    @abstractmethod
    def jvp(self, tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
        """The output's tangent. At least one of the tensors has a tangent."""

    @abstractmethod
    def vmap(self, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        """The result for inputs that are batched along `dims`, and its batch dimension."""

    def saved(self, needed: Sequence[bool]) -> Sequence[bool]:
        """Which tensors `backward` reads. It gets the others' shapes instead."""
        return [True] * self.tensor_count

    def __init__(self) -> None:
        _library.define(self.name + self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.registered = getattr(torch.ops.cudakern, self.name).default
        self._parameters = self.registered._schema.arguments
        tensors = self._parameters[: self.tensor_count]
        self._is_optional = [isinstance(each.type, torch.OptionalType) for each in tensors]
        OPERATORS[self.name] = self

        def complete(kernel: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arguments: kernel(self.with_defaults(arguments))

        for backend in ("CUDA", "CPU"):
            _library.impl(self.name, complete(self._compute), backend)
            _library.impl(self.name, complete(self._autocast_kernel), f"Autocast{backend}")
        _library.impl(self.name, complete(self._autograd_kernel), "Autograd")
        torch.library.register_fake(self.registered, complete(self._fake), lib=_library)
        torch.library.register_vmap(self.registered, self._vmap_kernel, lib=_library)

    def __call__(self, *arguments: Any) -> Tensor:
        """Take the shortest route that keeps PyTorch's behaviour."""
        if not self._is_plain(arguments):
            return self._dispatch(arguments)
        if torch._C._is_any_autocast_enabled():
            arguments = self.autocast(arguments)
        if self._is_differentiated(arguments):
            return _apply(self, self._compute, *arguments)
        return self._compute(arguments)

    def into(self, out: Tensor, *arguments: Any) -> Tensor:
        """The `out=` form. As in PyTorch, it has no derivative and ignores autocast."""
        self._check_types(arguments)
        checks.out_tensor(self.name, out, *self.output(*arguments), arguments[0].device)
        if self._is_differentiated((*arguments, out)):
            raise ValueError(f"{self.name}: out= has no gradient; leave it out, or use no_grad()")
        if self._is_plain(arguments, out) and out.is_cuda and checks.is_apart(out, arguments):
            torch.autograd.graph.increment_version(out)
            return launch(self, arguments, out)
        if out.is_meta:
            return out
        with torch.autocast(out.device.type, enabled=False):
            return out.copy_(self(*arguments))

    def with_defaults(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that have their default values."""
        return (*arguments, *(each.default_value for each in self._parameters[len(arguments) :]))

    def autocast(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Cast as autocast does for PyTorch's matrix products."""
        backend = arguments[0].device.type
        if backend == "meta" or not torch.is_autocast_enabled(backend):
            return tuple(arguments)
        dtype = torch.get_autocast_dtype(backend)
        return tuple(each.to(dtype) if _is_castable(each) else each for each in arguments)

    def _is_plain(self, arguments: Sequence[Any], *others: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return False
        bits = torch._C._dispatch_tls_local_include_set().raw_repr()
        tensors = (*arguments[: self.tensor_count], *others)
        for each in tensors:
            if isinstance(each, Tensor):
                bits |= torch._C._dispatch_keys(each).raw_repr()
            elif each is not None:
                return False
        is_special = bits & _SPECIAL_BITS or torch.overrides.has_torch_function(tensors)
        return not is_special and tensors[0] is not None

    def _is_differentiated(self, arguments: Sequence[Any]) -> bool:
        if torch.is_grad_enabled():
            for each in arguments:
                if isinstance(each, Tensor) and each.requires_grad:
                    return True
        # A dual tensor does not require a gradient.
        return forward_ad._current_level >= 0 and any(
            isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None
            for each in arguments
        )

    def _dispatch(self, arguments: Sequence[Any]) -> Tensor:
        self._check_types(arguments)
        result: Tensor = self.registered(*arguments)
        return result

    def _check_types(self, arguments: Sequence[Any]) -> None:
        """What the dispatcher would refuse with a less helpful error. `output` has the words."""
        for each, is_optional in zip(arguments, self._is_optional, strict=False):
            if isinstance(each, Tensor):
                is_fit = each.layout == torch.strided and not each.is_nested
            else:  # such as torch.fx's proxies
                is_fit = is_optional if each is None else hasattr(each, "__torch_function__")
            if not is_fit:
                self.output(*arguments)

    def _compute(self, arguments: Sequence[Any]) -> Tensor:
        if arguments[0].is_cuda:
            return launch(self, arguments)
        self.output(*arguments)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            result = self.reference(*arguments)
        # As on the GPU, the result is contiguous and no view, so callers may change it in place.
        is_fresh = result._base is None and result.is_contiguous()
        return result if is_fresh else result.clone(memory_format=torch.contiguous_format)

    def _fake(self, arguments: Sequence[Any]) -> Tensor:
        shape, dtype = self.output(*arguments)
        result: Tensor = arguments[0].new_empty(shape, dtype=dtype)
        return result

    def _autocast_kernel(self, arguments: Sequence[Any]) -> Tensor:
        cast = self.autocast(arguments)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return self._dispatch(cast)

    def _autograd_kernel(self, arguments: Sequence[Any]) -> Tensor:
        """Differentiates at the current level of `torch.func` alone, as a C++ op does."""
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def redispatch(arguments: Sequence[Any]) -> Tensor:
            # An autograd function turns both modes off, but the outer levels need them.
            with (
                torch.set_grad_enabled(modes[0]),
                forward_ad._set_fwd_grad_enabled(modes[1]),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return self._dispatch(arguments)

        # No shortcut for calls without gradients: in a compiled graph nothing cheap tells a dual.
        with enable_single_level_autograd_function():
            return _apply(self, redispatch, *arguments)

    def _vmap_kernel(self, _: object, dims: Sequence[int | None], *arguments: Any) -> Any:
        complete = self.with_defaults(arguments)
        return self.vmap((*dims, *[None] * len(complete))[: self.tensor_count], *complete)


def _is_castable(argument: object) -> bool:
    is_float = isinstance(argument, Tensor) and argument.is_floating_point()
    return is_float and getattr(argument, "dtype", None) != torch.float64


class Cudakern(_SingleLevelFunction):
    """The autograd function of every op. Its name shows in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, op: Operator, compute: Callable[..., Tensor], *arguments: Any) -> Tensor:
        result = compute(arguments)
        tensors = arguments[: op.tensor_count]
        ctx.op, ctx.options = op, arguments[op.tensor_count :]
        ctx.shapes = [None if each is None else each.shape for each in tensors]
        ctx.set_materialize_grads(False)
        keep = op.saved(ctx.needs_input_grad[2:])
        ctx.save_for_backward(*[t if kept else None for t, kept in zip(tensors, keep, strict=True)])
        ctx.save_for_forward(*tensors)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = zip(ctx.saved_tensors, ctx.shapes, strict=True)
        tensors = [shape if each is None else each for each, shape in saved]
        found = ctx.op.backward(grads[0], ctx.needs_input_grad[2:], *tensors, *ctx.options)
        return None, None, *found, *[None] * len(ctx.options)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        # PyTorch turns forward mode off here, which would make a jvp of a jvp silently zero.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                None if each is None else forward_ad.unpack_dual(each, level=0).primal
                for each in ctx.saved_tensors
            ]
            result: Tensor = ctx.op.jvp(tangents[2 : 2 + len(primals)], *primals, *ctx.options)
        return result


_apply: Callable[..., Tensor] = Cudakern.apply  # type: ignore[attr-defined]
