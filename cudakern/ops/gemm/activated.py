"""The base of the products that apply an activation in their epilogue.

Each is two ops. `<name>_training` also returns the pre-activation, so that the backward pass
repeats no product. That result is differentiable, which makes second derivatives right without
saving any more than first derivatives need.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cudakern.compat import allows_tf32
from cudakern.dispatch import autograd, recompute
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients, Operator
from cudakern.dispatch.problem import PerArgument, Problem, Tensors, View, Views
from cudakern.ops.gemm.matmul import FAMILY, Form, gradient_dtypes, product_options
from cudakern.ops.norm import checks as norm_checks


class Activated(Operator[Any, Any]):
    """Its arguments are `x`, more tensors, and then `activation`."""

    family = FAMILY
    tf32_flags = staticmethod(allows_tf32)

    form: Form
    tensors: str
    """The schema's arguments before the activation."""
    pre_activation: Callable[..., Tensor]
    """The reference of the pre-activation, from the tensors. It is not yet rounded."""
    activate: Callable[[Tensor, str | None], Tensor]
    """The reference of the output, from the pre-activation."""

    @abstractmethod
    def shape(self, args: Any) -> tuple[int, ...]:
        """Check the tensors, and give the output's shape."""

    @abstractmethod
    def operands(self, views: PerArgument, out: View) -> Sequence[Any]:
        """The inputs' views, as the core takes them."""

    @abstractmethod
    def gradient_inputs(self, needed: PerArgument, args: Any) -> Sequence[Any]:
        """The arguments, with None for the tensors that `gradients` will not read."""

    @abstractmethod
    def pre_activation_grad(self, grad: Any, aux_grad: Any, pre: Any, activation: Any) -> Tensor:
        """From the gradients of the op's two results, of which one may be None."""

    @abstractmethod
    def gradients(
        self, grad: Tensor, needed: PerArgument, args: Any, out_dtypes: PerArgument
    ) -> Gradients:
        """From the gradient of the pre-activation."""

    @abstractmethod
    def pre_activation_tangent(self, tangents: PerArgument, args: Any) -> Tensor: ...

    def __init__(self, name: str, is_training: bool = False) -> None:
        self.name = f"{name}_training" if is_training else name
        results = "(Tensor, Tensor)" if is_training else "Tensor"
        self.schema = f"({self.tensors}, str? activation) -> {results}"
        self.is_training = self.differentiates_aux_outputs = is_training
        self.is_gated = self.form != Form.LINEAR
        fields = [("pre_activation", Tensor | None), *self.Arguments.__annotations__.items()]
        self._Saved: Any = NamedTuple("Saved", [*fields, ("out_dtypes", Any)])  # type: ignore[misc]
        super().__init__()
        self.training: Activated = self if is_training else type(self)(name, is_training=True)

    def apply(self, *tensors: Tensor | None, activation: str | None) -> Tensor:
        """The output, by whichever of the two ops suits the call."""
        norm_checks.activation(self.function, activation)
        is_training = self._is_nonlinear(activation) and autograd.is_needed(*tensors)
        found = (self.training if is_training else self).call(*tensors, activation)
        result: Tensor = found[0] if is_training else found
        return result

    def output(self, args: Any) -> Result:
        norm_checks.activation(self.function, args.activation)
        return Result(self.shape(args), args.x.dtype)

    def aux_outputs(self, args: Any) -> Sequence[Result | None]:
        if not self.is_training:
            return ()
        shape, dtype, *_ = self.output(args)
        return [Result((2, *shape) if self.is_gated else shape, dtype)]

    def reference(self, args: Any) -> Any:
        *tensors, activation = args
        pre = self.pre_activation(*tensors)
        out = self.activate(pre, activation)
        return (out, pre.clone() if out is pre else pre) if self.is_training else out

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        code = norm_checks.ACTIVATION_CODES[views.activation]
        operands = self.operands(views, out)
        options = {"form": self.form, "activation": code, **product_options(*operands)}
        return Problem(operands, (*aux, out), options)

    def save(self, needed: PerArgument, args: Any, aux: Tensors) -> Any:
        # A trace, or `vmap`, may have hidden that a gradient would be needed.
        must_recompute = not self.is_training and self._is_nonlinear(args.activation)
        inputs = args if must_recompute else self.gradient_inputs(needed, args)
        return self._Saved(aux[0] if self.is_training else None, *inputs, gradient_dtypes(args))

    def backward(self, grad: Any, needed: PerArgument, saved: Any) -> Gradients:
        pre, *arguments, out_dtypes = saved
        grad, aux_grad = grad if self.is_training else (grad, None)
        if pre is None and self._is_nonlinear(saved.activation):
            _, pre = self.training.call(*arguments)
        pre_grad = self.pre_activation_grad(grad, aux_grad, pre, saved.activation)
        return self.gradients(pre_grad, needed, self.named(arguments), out_dtypes)

    def jvp(self, tangents: PerArgument, args: Any) -> Any:
        pre_tangent = self.pre_activation_tangent(tangents, args)
        if self._is_nonlinear(args.activation):
            _, pre = self.training.call(*args)
            tangent = recompute.jvp(
                lambda dual: self.activate(dual.pre_activation, dual.activation),
                (pre_tangent, *[None] * len(args), None),
                self._Saved(pre, *args, None),
            )
        else:
            tangent = pre_tangent.clone() if self.is_training else pre_tangent
        return (tangent, pre_tangent) if self.is_training else tangent

    def call_on_batch(self, args: Any) -> tuple[Any, Any]:
        """For `vmap`, where the batch is more rows of `x`."""
        return self.call(*args), (0, int(self.is_gated)) if self.is_training else 0

    def _is_nonlinear(self, activation: str | None) -> bool:
        """If so, the derivatives read the pre-activation."""
        return activation is not None or self.is_gated
