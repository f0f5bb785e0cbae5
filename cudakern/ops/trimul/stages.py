"""The parts of `trimul` that work pixel by pixel, as ops. The contraction lies between them.

    project        x -> a, b                 project_grad   da, db -> dx, dmask, sums
    emit           t, x -> y                 emit_grad      dy, t -> dx, dt, sums

`x` is [B, R, N, C]: any R rows of a pair tensor. a, b, t and their gradients are *planes*, dense
[B, H, R, N] with R and N padded to multiples of 16 by zeros. `sums` holds the gradients of a
stage's parameters in fp32 or wider, one after another.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudakern import native
from cudakern.ops import checks, repeat
from cudakern.ops.gradient import Gradient
from cudakern.ops.launch import ALIGNMENT, View, core_problem, enqueue, launch, query_for
from cudakern.ops.layout import Result
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul import composed, family
from cudakern.ops.trimul.call import OPTION_SCHEMA, TENSOR_SCHEMA, TENSORS, Call
from cudakern.ops.trimul.product import operand_dtype
from cudakern.selection import devices
from cudakern.selection.selector import prepared_calls

PLANE_STEP = 16

Shapes = list[tuple[int, ...]]


def project(call: Call) -> tuple[Tensor, Tensor]:
    """a and b."""
    planes: tuple[Tensor, Tensor] = _project.call(*call.arguments())
    return planes


def emit(call: Call, t: Tensor) -> Tensor:
    result: Tensor = _emit.call(*call.arguments(t))
    return result


def emit_grad(call: Call, grad: Tensor, t: Tensor, trains: bool) -> tuple[Tensor, Tensor, Any]:
    """Its share of x's gradient, t's gradient, and if it `trains`, the sums for `emit_shapes`."""
    found: tuple[Tensor, Tensor, Any] = _emit_grad.call(*call.arguments(grad, t, trains))
    return found


def project_grad(
    call: Call, earlier: Tensor, grad_a: Tensor, grad_b: Tensor, trains: bool, wants_mask: bool
) -> tuple[Tensor, Any, Any]:
    """`earlier` plus its share of x's gradient, the mask's as [B, R, N], and the sums."""
    arguments = call.arguments(earlier, grad_a, grad_b, trains, wants_mask)
    found: tuple[Tensor, Any, Any] = _project_grad.call(*arguments)
    return found


def emit_shapes(call: Call) -> Shapes:
    """The weight and the bias of norm_in, norm_out, p_out and g_out."""
    c, h = call.x.shape[-1], call.hidden
    gates = h if call.gate == "hidden" else c
    return [(c,), (c,), (h,), (h,), (c, h), (c,), (gates, c), (gates,)]


def project_shapes(call: Call) -> Shapes:
    """Those of norm_in, p_in and g_in, with a's rows and then b's."""
    c, both = call.x.shape[-1], 2 * call.hidden
    return [(c,), (c,), (both, c), (both,), (both, c), (both,)]


def _planes(call: Call) -> Result:
    items, *sides, _ = call.x.shape
    padded = ((side + PLANE_STEP - 1) // PLANE_STEP * PLANE_STEP for side in sides)
    return Result((items, call.hidden, *padded), operand_dtype(call))


def _wide(call: Call, shape: Sequence[int]) -> Result:
    return Result(tuple(shape), torch.promote_types(call.update_dtype, torch.float32))


def _sums(call: Call, shapes: Shapes) -> Result:
    return _wide(call, [sum(math.prod(each) for each in shapes)])


def _in_vectors(tensor: Tensor, may_have_gaps: bool) -> Tensor:
    """The tensor, or a copy that the kernels can read 16 bytes at a time."""
    if tensor.data_ptr() % ALIGNMENT == 0:
        if tensor.is_contiguous():
            return tensor
        *outer, inner = tensor.stride()
        if may_have_gaps and inner == 1 and math.gcd(*outer) * tensor.itemsize % ALIGNMENT == 0:
            return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Stage(Gradient):
    """It runs on a variant if one takes calls of its kind, and is otherwise composed."""

    planes: tuple[str, ...] = ()
    """Its last tensors."""
    native_stage: int
    """As in its family's header."""

    @abstractmethod
    def result(self, call: Call, *arguments: Any) -> Result:
        """`arguments` are those between the weights and the options."""

    @abstractmethod
    def compose(self, call: Call, arguments: Sequence[Any], *results: Any) -> None:
        """Fill the results."""

    def output(self, *arguments: Any) -> Result:
        call = Call.of(arguments)
        trimul_checks.registered_options(call)
        trimul_checks.rows(call.x, call.mask, call.weights, call.gate)
        planes = _planes(call)
        given = arguments[self.tensor_count - len(self.planes) :]
        for name, tensor in zip(self.planes, given, strict=False):
            self.expect(name, tensor, planes, call)
        return self.result(call, *arguments[TENSORS:-6])

    def expect(self, name: str, tensor: Tensor, like: Result, call: Call) -> None:
        checks.typed_tensor(self.name, name, tensor, (like.dtype,))
        checks.same_device(self.name, name, tensor, "x", call.x)
        if tuple(tensor.shape) != like.shape:
            raise ValueError(
                f"{self.name}: {name} has shape {tuple(tensor.shape)}; it must be {like.shape}"
            )

    def reference(self, *arguments: Any) -> Any:
        described = self.output(*arguments), *self.by_products(*arguments)
        results = [each and each.empty(arguments[0]) for each in described]
        self.compose(Call.of(arguments), arguments[TENSORS:-6], *results)
        return tuple(results) if len(results) > 1 else results[0]

    def problem(self, out: View, *arguments: Any) -> native.core.Problem:
        end = len(arguments) - (self.result_count - 1)
        inputs = (*arguments[: self.tensor_count], *[None] * self.absent_tensors)
        options = Call.of(arguments[:end]).native_options()
        options |= {"stage": self.native_stage, "incoming": False, "frugal": False}
        return core_problem(inputs, (*arguments[end:], out), options)

    def _launch(self, arguments: Sequence[Any], out: Tensor | None = None) -> Any:
        x = arguments[0]
        if x.numel() and Call.of(arguments).update_dtype == torch.bfloat16:
            fit = [*arguments]
            for index in (0, *range(TENSORS, self.tensor_count)):
                fit[index] = _in_vectors(fit[index], index < self.tensor_count - len(self.planes))
            if self._has_variant(fit):
                found = repeat.find(self, fit)
                return enqueue(*found) if found else launch(self, fit)
        return self._run_reference(arguments)

    def _has_variant(self, arguments: Sequence[Any]) -> bool:
        call = Call.of(arguments)
        x = call.x
        key = self, x.get_device(), x.dtype, x.shape[-1], call.hidden, call.gate
        if (known := prepared_calls.get(key)) is None:
            known = bool(query_for(self, arguments, devices.present(x.get_device())).ranking)
            prepared_calls.put(key, known)
        return bool(known)


class _Project(_Stage):
    name = "trimul_project"
    schema = f"({TENSOR_SCHEMA}, {OPTION_SCHEMA}) -> (Tensor, Tensor)"
    family = family.FORWARD
    native_stage = 1

    def result(self, call: Call, *_: Any) -> Result:
        return _planes(call)

    def by_products(self, *arguments: Any) -> Sequence[Result | None]:
        return (_planes(Call.of(arguments)),)

    def compose(self, call: Call, _: Sequence[Any], *results: Any) -> None:
        composed.project(call, *results)


class _Emit(_Stage):
    name = "trimul_emit"
    schema = f"({TENSOR_SCHEMA}, Tensor t, {OPTION_SCHEMA}) -> Tensor"
    family = family.FORWARD
    planes = ("t",)
    native_stage = 2

    def result(self, call: Call, *_: Any) -> Result:
        return Result(tuple(call.x.shape), call.result_dtype)

    def compose(self, call: Call, arguments: Sequence[Any], *results: Any) -> None:
        composed.emit(call, arguments[0], *results)


class _EmitGrad(_Stage):
    name = "trimul_emit_grad"
    schema = (
        f"({TENSOR_SCHEMA}, Tensor grad, Tensor t, bool trains, {OPTION_SCHEMA}) "
        "-> (Tensor, Tensor, Tensor)"
    )
    family = family.BACKWARD
    planes = ("t",)
    native_stage = 2
    absent_tensors = 1

    def result(self, call: Call, *arguments: Any) -> Result:
        self.expect("grad", arguments[0], Result(tuple(call.x.shape), call.result_dtype), call)
        return Result(tuple(call.x.shape), call.x.dtype)

    def by_products(self, *arguments: Any) -> Sequence[Result | None]:
        call, trains = Call.of(arguments), arguments[self.tensor_count]
        return _planes(call), _sums(call, emit_shapes(call)) if trains else None

    def compose(self, call: Call, arguments: Sequence[Any], *results: Any) -> None:
        composed.emit_grad(call, arguments[0], arguments[1], *results)


class _ProjectGrad(_Stage):
    name = "trimul_project_grad"
    schema = (
        f"({TENSOR_SCHEMA}, Tensor earlier, Tensor grad_a, Tensor grad_b, bool trains, "
        f"bool wants_mask, {OPTION_SCHEMA}) -> (Tensor, Tensor, Tensor)"
    )
    family = family.BACKWARD
    planes = ("grad_a", "grad_b")
    native_stage = 1

    def result(self, call: Call, *arguments: Any) -> Result:
        result = Result(tuple(call.x.shape), call.x.dtype)
        self.expect("earlier", arguments[0], result, call)
        return result

    def by_products(self, *arguments: Any) -> Sequence[Result | None]:
        call, (trains, wants_mask) = Call.of(arguments), arguments[self.tensor_count : -6]
        return (
            _wide(call, call.x.shape[:-1]) if wants_mask else None,
            _sums(call, project_shapes(call)) if trains else None,
        )

    def compose(self, call: Call, arguments: Sequence[Any], *results: Any) -> None:
        composed.project_grad(call, arguments[0], arguments[1:3], *results)


_project, _emit, _emit_grad, _project_grad = _Project(), _Emit(), _EmitGrad(), _ProjectGrad()
