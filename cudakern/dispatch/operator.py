"""The one way into PyTorch: registration, autocast, and the choice of a call's route.

The dispatcher costs about as much host time as a small kernel takes, so an eager call on ordinary
tensors goes around it. Anything else (tracing, subclasses, modes, `torch.func`) takes the
registered op, `torch.ops.cudakern.<name>`. Both routes share one autograd function.
"""

import contextlib
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from cudakern import compat
from cudakern.compat import (
    ORDINARY_TYPES,
    can_bypass_dispatcher,
    in_forward_mode,
    is_any_autocast_enabled,
    is_profiling,
    may_run_plans,
)
from cudakern.dispatch import autocast, checks, itemwise
from cudakern.dispatch.autograd import Application, function_named, is_needed
from cudakern.dispatch.launch import launch, run_cached
from cudakern.dispatch.problem import Args, PerArgument, Plannable, Tensors

Saved = TypeVar("Saved", bound=tuple[Any, ...])

Gradients = dict[str, Tensor | None]
"""By the arguments' names. One that is left out is None."""


OPERATORS: "dict[str, Operator[Any, Any]]" = {}

_traced_forward_mode = threading.Event()
_library = torch.library.Library("cudakern", "DEF")


class Operator(Plannable[Args], Generic[Args, Saved]):
    """An op. It has one output, which any auxiliary outputs follow."""

    schema: str
    function = ""
    """The public function's name, for error messages, if it is not the op's."""
    autocast_count = sys.maxsize
    """How many of its first arguments autocast casts, where they are float tensors."""
    differentiates_aux_outputs = False
    """If so, `backward` takes a gradient or None for each result, and `jvp` gives each tangent."""
    frees_aux_outputs = False
    """If so, they are saved, and `backward` takes a `WithAuxOutputs` in place of its record."""

    @abstractmethod
    def reference(self, args: Args) -> Any:
        """The result by PyTorch's own ops, for CPU tensors."""

    def save(self, needed: PerArgument, args: Args, aux: Tensors) -> Saved:
        """A named tuple from which `backward` finds the `needed` gradients.

        Its tensors come first, and are among `args` and `aux`. The rest may follow their layouts.
        """
        return args  # type: ignore[return-value]

    @abstractmethod
    def backward(self, grad: Any, needed: PerArgument, saved: Saved) -> Gradients:
        """Autograd sums the gradient of a tensor that was broadcast."""

    @abstractmethod
    def jvp(self, tangents: PerArgument, args: Args) -> Any:
        """The output's tangent. At least one of the tensors has a tangent, and the rest None."""

    def vmap(self, dims: PerArgument, args: Args) -> Any:
        """The result for inputs that are batched along `dims`, and its batch dimension.

        This makes one call an item. An op overrides it where a single call can do.
        """
        return itemwise.vmap(self.registered, self._fake, dims, args)

    _launch = launch
    """Runs the op on CUDA tensors."""

    def __init__(self) -> None:
        super().__init__()
        _library.define(self.name + self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.registered = getattr(torch.ops.cudakern, self.name).default
        self._differentiable = function_named(self.registered.name())
        schema = compat.schema_of(self.registered)
        kinds = [str(each.type) for each in schema.arguments]
        self._defaults = tuple(each.default_value for each in schema.arguments)
        self._lists = [index for index, kind in enumerate(kinds) if "List" in kind]
        self._is_optional = [kind != "Tensor" for kind in kinds if "Tensor" in kind]
        self.tensor_count = len(self._is_optional)
        self.tensor_names = self.Arguments._fields[: self.tensor_count]  # type: ignore[attr-defined]
        self.result_count = len(schema.returns)
        OPERATORS[self.name] = self

        def complete(kernel: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arguments: kernel(self.with_defaults(arguments))

        compat.put_before_dispatcher(self.registered, complete(self._run_planned))
        for backend in ("CUDA", "CPU"):
            _library.impl(self.name, complete(self._backend_kernel), backend)
            _library.impl(self.name, complete(self._autocast_kernel), f"Autocast{backend}")
        _library.impl(self.name, complete(self._autograd_kernel), "Autograd")
        torch.library.register_fake(self.registered, complete(self._fake), lib=_library)
        torch.library.register_vmap(self.registered, self._vmap_kernel, lib=_library)
        if schema.is_mutable:
            compat.decompose_before_functionalisation(self.registered, _library)

    def call(self, *arguments: Any) -> Any:
        """Take the shortest route that keeps PyTorch's behaviour."""
        x, is_cast = arguments[0], False
        if may_run_plans() and type(x) in ORDINARY_TYPES and x.is_cuda:
            if is_cast := is_any_autocast_enabled():
                arguments = self.autocast(arguments)
            found = run_cached(self, arguments, is_grad_enabled())
            if isinstance(found, (Tensor, tuple)):
                return found
            if found is not NotImplemented and not self.passes_scalars:
                if not hasattr(found, "application"):
                    found.application = Application(self, found.run, is_shared=True)
                return self._differentiable(*arguments, found.application)

        self._check_unmixed(arguments)
        if not can_bypass_dispatcher(arguments[: self.tensor_count]):
            return self._dispatch(arguments)
        if not is_cast and is_any_autocast_enabled():
            arguments = self.autocast(arguments)
        compute, may_be_dual = self._launch if x.is_cuda else self._run_reference, in_forward_mode()
        if may_be_dual or is_needed(*arguments):  # a dual tensor does not require a gradient
            return self._differentiable(*arguments, Application(self, compute, may_be_dual))
        with self._profiled(arguments):
            return compute(arguments)

    def call_into(self, out: Tensor, *arguments: Any) -> Tensor:
        """As PyTorch's `out=`: no derivative and no autocast, and an empty `out` is resized."""
        if self._has_written(out, arguments):
            return out
        self._check_unmixed(arguments, follows_autocast=False)
        result = self.check(arguments)
        checks.out_tensor(self.name, out, result, arguments[0].device)
        tensors = [each for each in (*arguments, out) if isinstance(each, Tensor)]
        checks.not_differentiated(self.name, "out=", tensors)
        if out.shape != result.shape:
            out.resize_(result.shape)
        if out.is_cuda and can_bypass_dispatcher(tensors) and self.can_write(out, arguments):
            self._launch_into(arguments, out)
            return out
        with torch.autocast("cpu" if out.is_meta else out.device.type, enabled=False):
            return out.copy_(self.call(*arguments))

    def can_write(self, out: Tensor, arguments: Sequence[Any]) -> bool:
        """Whether the kernels may write `out` itself. If not, it gets a copy of the result."""
        return checks.is_writable_apart(out, arguments)

    def call_in_place(self, *arguments: Any) -> Any:
        """Write the result over the first argument. The op must be one whose kernels allow that."""
        x: Tensor = arguments[0]
        if type(x) in ORDINARY_TYPES and self._has_written(x, self.autocast(arguments)):
            return x
        self.check(arguments)
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        checks.writable(self.name, self.tensor_names[0], x)
        checks.not_differentiated(self.name, "inplace=True", tensors)
        if (
            x.is_cuda
            and can_bypass_dispatcher(tensors)
            and checks.is_writable_apart(x, tensors[1:])
        ):
            return self._launch_into(self.autocast(arguments), x)
        return x.copy_(self.call(*arguments))

    def autocast(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Cast as autocast does for PyTorch's matrix products."""
        dtype = autocast.dtype_for(arguments[0])
        if dtype is None or not self.autocast_count:
            return tuple(arguments)
        count = min(self.autocast_count, self.tensor_count)
        weights = self.uncast_weights(arguments)
        return *autocast.cast(arguments[:count], dtype, weights), *arguments[count:]

    def uncast_weights(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Those of `weights` that autocast leaves as they are in this call."""
        return self.weights

    def float32_weights(self, arguments: Sequence[Any]) -> dict[int, torch.dtype]:
        """By index, those that the plan rounds, each with the dtype that it rounds them to."""
        narrow = [x.dtype for x in arguments[:2] if self.weights and x.dtype in autocast.NARROW]
        present = [i for i in self.weights if narrow and arguments[i] is not None]
        return {i: narrow[0] for i in present if arguments[i].dtype == torch.float32}

    def rounded(self, values: Sequence[Any], arguments: Sequence[Any]) -> Args:
        """`values`, one for each argument, with the weights rounded as the plan rounds them."""
        found = list(values)
        for index, dtype in self.float32_weights(arguments).items():
            found[index] = None if found[index] is None else found[index].to(dtype)
        return self.named(found)

    def _check_unmixed(self, arguments: Sequence[Any], follows_autocast: bool = True) -> None:
        """A caller's dtypes must agree, unless autocast is on, or was in the forward pass."""
        x, names = arguments[0], self.tensor_names
        for index in self.weights:
            dtypes = [each.dtype for each in (x, arguments[index]) if isinstance(each, Tensor)]
            if torch.float32 in dtypes and any(each in autocast.NARROW for each in dtypes):
                if follows_autocast and (autocast.dtype_for(x) or autocast.is_suspended()):
                    return
                tensors = {names[0]: x, names[index]: arguments[index]}
                checks.alike_tensors(self.function or self.name, checks.FLOATS, **tensors)

    def _has_written(self, out: Tensor, arguments: tuple[Any, ...]) -> bool:
        """Runs the plan of an earlier call like this one, which passed all the checks."""
        if (
            not may_run_plans()
            or type(out) not in ORDINARY_TYPES
            or not out.is_cuda
            or (out.is_inference() and not torch.is_inference_mode_enabled())
            or run_cached(self, arguments, is_grad_enabled(), out) is not out
        ):
            return False
        torch.autograd.graph.increment_version(out)
        return True

    def _launch_into(self, arguments: tuple[Any, ...], out: Tensor) -> Any:
        torch.autograd.graph.increment_version(out)
        with self._profiled(arguments):
            return self._launch(arguments, out)

    def _profiled(self, arguments: tuple[Any, ...]) -> compat.Block:
        """Gives the profiler, if it is on, the event that the dispatcher would."""
        if not is_profiling():
            return contextlib.nullcontext()
        return compat.profiler_event(self.registered.name(), [*arguments[: self.tensor_count]])

    def with_defaults(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that have their defaults, and makes lists."""
        complete: list[Any] = [*arguments, *self._defaults[len(arguments) :]]
        for index in self._lists:
            if isinstance(complete[index], list):
                complete[index] = tuple(complete[index])
        return tuple(complete)

    def _dispatch(self, arguments: Sequence[Any]) -> Any:
        for each, is_optional in zip(
            arguments[: self.tensor_count], self._is_optional, strict=True
        ):
            if isinstance(each, Tensor):
                is_fit = each.layout == torch.strided and not each.is_nested
            else:  # such as torch.fx's proxies
                is_fit = is_optional if each is None else hasattr(each, "__torch_function__")
            if not is_fit:
                self.check(arguments)  # raises, in better words than the dispatcher's
        return self.registered(*arguments)

    def _run_reference(self, arguments: Sequence[Any]) -> Any:
        args = self.named(arguments)
        output, aux_outputs = self.output(args), self.aux_outputs(args)
        with compat.no_autocast():
            found = self.reference(self.rounded(args, args))
        if self.result_count == 1:
            return output.holding(found)
        pairs = zip((output, *aux_outputs), found, strict=True)
        return tuple(None if each is None else each.holding(x) for each, x in pairs)

    def _fake(self, arguments: Sequence[Any]) -> Any:
        x, args = arguments[0], self.named(arguments)
        out = self.output(args).empty(x)
        rest = [each.empty(x) if each else x.new_empty(0) for each in self.aux_outputs(args)]
        return (out, *rest) if rest else out

    def _backend_kernel(self, arguments: tuple[Any, ...]) -> Any:
        compute = self._launch if arguments[0].is_cuda else self._run_reference
        return _completed(arguments, compute(arguments))

    def _autocast_kernel(self, arguments: Sequence[Any]) -> Any:
        cast = self.autocast(arguments)
        with autocast.Suspended():
            return self._dispatch(cast)

    def _run_planned(self, arguments: tuple[Any, ...]) -> Any:
        """The registered op's result by a cached plan, or NotImplemented."""
        if may_run_plans() and not (is_any_autocast_enabled() or _traced_forward_mode.is_set()):
            found = run_cached(self, arguments, is_grad_enabled())
            if isinstance(found, (Tensor, tuple)):
                return _completed(arguments, found)
        return NotImplemented

    def _autograd_kernel(self, arguments: tuple[Any, ...]) -> Any:
        """Differentiates at the current level of `torch.func` alone, as a C++ op does."""
        if (found := self._run_planned(arguments)) is not NotImplemented:
            return found
        if not (_may_be_dual(arguments[0]) or compat.in_torch_func() or is_needed(*arguments)):
            if arguments[0].is_cuda and can_bypass_dispatcher(arguments[: self.tensor_count]):
                return self._backend_kernel(arguments)  # under the key set that the plan will meet
            with compat.below_autograd():
                return self.registered(*arguments)
        modes = torch.is_grad_enabled(), compat.is_forward_grad_enabled()

        def redispatch(arguments: Sequence[Any]) -> Any:
            # An autograd function turns both modes off, but the outer levels need them.
            with (
                torch.set_grad_enabled(modes[0]),
                compat.set_forward_grad_enabled(modes[1]),
                compat.below_autograd(),
            ):
                return self.registered(*arguments)

        with compat.allow_single_level():
            return self._differentiable(*arguments, Application(self, redispatch, True))

    def _vmap_kernel(self, _: object, dims: Sequence[int | None], *arguments: Any) -> Any:
        complete = self.autocast(self.with_defaults(arguments))  # vmap comes before autocast
        dims = (*dims[: self.tensor_count], *[None] * len(complete))[: len(complete)]
        return self.vmap(self.named(dims), self.rounded(complete, complete))


class Gradient(Operator[Args, Any]):
    """Computes another op's gradients. For a second derivative, that op takes a composed form."""

    autocast_count = 0

    def backward(self, *_: object) -> NoReturn:
        raise NotImplementedError(
            f"{self.name} has no derivative; take the first one with create_graph=True"
        )

    jvp = backward  # type: ignore[assignment]


def _completed(arguments: Sequence[Any], found: Any) -> Any:
    """A registered op gives an empty tensor for an aux output that it does not make."""
    if not isinstance(found, tuple):
        return found
    return tuple([arguments[0].new_empty(0) if each is None else each for each in found])


def _may_be_dual(x: Tensor) -> bool:
    """Dynamo's graphs enter forward mode unseen. But they were traced in it, on fake tensors."""
    if in_forward_mode() and type(x) not in ORDINARY_TYPES:
        _traced_forward_mode.set()
    return in_forward_mode() or _traced_forward_mode.is_set()
