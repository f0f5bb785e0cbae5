"""The parts of `trimul` that work pair by pair, as ops. The contraction lies between them.

    project        x -> a, b            project_grad        dz, da, db -> dx, dmask, sums
    output_stage   t, x -> y            output_stage_grad   dy, t -> dz, dt, sums

z is norm_in's result, which both stages read. Only `project_grad` goes back through that norm.

`x` is [B, R, N, C]: any R rows of a pair tensor. a, b, t and their gradients are *planes*, dense
[B, H, R, N] with R and N padded to multiples of 16 by zeros. `sums` holds the gradients of a
stage's parameters in fp32 or wider, one after another.
"""

import math
from abc import abstractmethod
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudakern.compat import allows_tf32, zero_padded
from cudakern.dispatch import checks
from cudakern.dispatch.launch import launch
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradient
from cudakern.dispatch.problem import ALIGNMENT, PerArgument, Problem, View, Views
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.checks import Shapes
from cudakern.ops.pairwise.operator import tuned_family
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul import stage_reference as reference
from cudakern.ops.trimul.call import TENSOR_COUNT, Call, call_of, parameter_shapes, schema_with
from cudakern.ops.trimul.product import operand_dtype
from cudakern.selection.registry import Family, register_family

_SIZES = ("batch", "rows", "n")
FORWARD = tuned_family("trimul", "trimul", *_SIZES)
BACKWARD = register_family(Family("trimul_grad", (), _SIZES))

# The parameters in the order of each stage's sums, where a's rows come before b's.
PROJECT_SUMS = (
    *("norm_in_weight", "norm_in_bias"),
    *("p_in_weight", "p_b_weight", "p_in_bias", "p_b_bias"),
    *("g_in_weight", "g_b_weight", "g_in_bias", "g_b_bias"),
)
OUTPUT_STAGE_SUMS = (
    *("norm_out_weight", "norm_out_bias"),
    *("p_out_weight", "p_out_bias", "g_out_weight", "g_out_bias"),
)

_PLANE_STEP = 16
_PLANE_INPUTS = ("t", "grad_a", "grad_b")


def padded(side: int) -> int:
    return (side + _PLANE_STEP - 1) // _PLANE_STEP * _PLANE_STEP


def planes_of(call: Call) -> Result:
    *batch, rows, columns, _ = call.x.shape
    shape = math.prod(batch), call.hidden, padded(rows), padded(columns)
    return Result(shape, operand_dtype(call))


def summed_shapes(call: Call, names: Sequence[str]) -> Shapes:
    """The parts of a stage's sums. A bias has one even if it is None."""
    shapes = parameter_shapes(call.x.shape[-1], call.hidden, call.gate, call.p_b_weight is not None)
    return {name: shapes[name] for name in names if name in shapes}


def _pairs(call: Call, dtype: torch.dtype) -> Result:
    return Result(tuple(call.x.shape), dtype)


def _wide(call: Call, shape: Sequence[int]) -> Result:
    return Result(tuple(shape), torch.promote_types(call.update_dtype, torch.float32))


def _sums(call: Call, names: Sequence[str]) -> Result:
    return _wide(call, [sum(map(math.prod, summed_shapes(call, names).values()))])


def _as_planes(pairs: Tensor) -> Tensor:
    _, rows, columns, _ = pairs.shape
    extra = padded(rows) - rows, padded(columns) - columns
    return zero_padded(pairs.movedim(-1, 1), *extra).contiguous()


def _dropped(pairs: Tensor, args: Any) -> Tensor:
    return pairs * args.dropout_mask if "dropout_mask" in args._fields else pairs


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])


def _vectorisable(tensor: Tensor, may_have_gaps: bool) -> Tensor:
    """The tensor, or a copy that the kernels can read 16 bytes at a time."""
    if tensor.data_ptr() % ALIGNMENT == 0:
        if tensor.is_contiguous():
            return tensor
        *outer, inner = tensor.stride()
        if may_have_gaps and inner == 1 and math.gcd(*outer) * tensor.itemsize % ALIGNMENT == 0:
            return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Stage(Gradient[Any]):
    tf32_flags = staticmethod(allows_tf32)
    inputs: tuple[str, ...] = ()
    """Its own arguments in the schema."""
    returns = "(Tensor, Tensor, Tensor)"
    native_stage: int
    """As in its family's header."""

    def __init__(self) -> None:
        arguments = schema_with(*self.inputs)
        self.schema = f"({', '.join(arguments)}) -> {self.returns}"
        fields = [each.split()[1] for each in arguments]
        self.Arguments = namedtuple("StageArguments", fields)  # type: ignore[misc]
        super().__init__()
        names = ("x", *self.tensor_names[TENSOR_COUNT:])
        self._pair_inputs = {name: self.tensor_names.index(name) for name in names}
        """The inputs that have channels for each pair, with their indices."""

    def __call__(self, call: Call, *inputs: Tensor | bool | None) -> Any:
        return self.call(*call.tensors, *inputs, *call.options)

    @abstractmethod
    def results(self, call: Call, args: Any) -> Sequence[Any]:
        """A `Result` for the output and each auxiliary one, or None if this call omits it."""

    @abstractmethod
    def compute(self, call: Call, args: Any) -> Any:
        """The results, from inputs that are widened, with planes in the shape of x."""

    def output(self, args: Any) -> Any:
        call = call_of(args)
        trimul_checks.arguments(call, is_stage=True)
        if "dropout_mask" in self._pair_inputs:
            dropout.check(self.name, args)
        expected = dict.fromkeys(_PLANE_INPUTS, planes_of(call))
        expected["grad_z"] = _pairs(call, call.x.dtype)
        expected["grad"] = _pairs(call, call.result_dtype)
        if getattr(args, "grad_residual", None) is not None:
            expected["grad_residual"] = expected["grad"]
        for name, like in expected.items():
            if name in self._pair_inputs:
                checks.tensor_like(self.name, name, getattr(args, name), like, "x", call.x)
        return self.results(call, args)[0]

    def aux_outputs(self, args: Any) -> Sequence[Result | None]:
        return self.results(call_of(args), args)[1:]

    def reference(self, args: Any) -> Any:
        _, rows, columns, _ = args.x.shape
        wide = torch.promote_types(args.x.dtype, torch.float32)
        for name in self._pair_inputs:
            if (tensor := getattr(args, name)) is not None:
                if name in _PLANE_INPUTS:
                    tensor = tensor[:, :, :rows, :columns].movedim(1, -1)
                args = args._replace(**{name: tensor.to(wide).contiguous()})
        return self.compute(call_of(args), args)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        inputs = (*dropout.expanded(views)[: self.tensor_count], *[None] * self.absent_tensors)
        options = call_of(views).native_options()
        options |= {"stage": self.native_stage, "incoming": False, "frugal": False}
        return Problem(inputs, (*aux, out), options)

    def _launch(self, arguments: tuple[Any, ...], *_: Any) -> Any:
        if not self.named(arguments).x.numel():  # the sums are zeros, which no kernel would write
            return self._run_reference(arguments)
        readable = [*arguments]
        for name, index in self._pair_inputs.items():
            if readable[index] is not None:
                readable[index] = _vectorisable(readable[index], name not in _PLANE_INPUTS)
        return launch(self, tuple(readable))


class _Project(_Stage):
    name = "trimul_project"
    returns = "(Tensor, Tensor)"
    family = FORWARD
    native_stage = 1

    def results(self, call: Call, args: Any) -> Sequence[Result]:
        return [planes_of(call)] * 2

    def compute(self, call: Call, args: Any) -> Any:
        both = reference.Project(call).out
        return [_as_planes(each) for each in both.chunk(2, -1)]


class _OutputStage(_Stage):
    name = "trimul_emit"
    inputs: tuple[str, ...] = ("Tensor t",)
    returns = "Tensor"
    family = FORWARD
    native_stage = 2
    absent_tensors = 1

    def results(self, call: Call, args: Any) -> Sequence[Result]:
        return [_pairs(call, call.result_dtype)]

    def compute(self, call: Call, args: Any) -> Any:
        y = _dropped(reference.OutputStage(call, args.t).out, args)
        return call.x + y if call.residual else y


class _OutputStageGrad(_Stage):
    """Gives this stage's share of z's gradient, t's gradient, and if it `trains`, the sums."""

    name = "trimul_emit_grad"
    inputs: tuple[str, ...] = ("Tensor grad", "Tensor t", "bool trains")
    family = BACKWARD
    native_stage = 2
    absent_tensors = 2

    def results(self, call: Call, args: Any) -> Sequence[Result | None]:
        sums = _sums(call, OUTPUT_STAGE_SUMS) if args.trains else None
        return _pairs(call, call.x.dtype), planes_of(call), sums

    def compute(self, call: Call, args: Any) -> Any:
        stage = reference.OutputStage(call, args.t)
        grad_z, grad_t, sums = stage.backward(_dropped(args.grad, args))
        return grad_z, _as_planes(grad_t), _joined(sums)


class _DropoutStage(_OutputStage):
    """Exported programs hold the other ops' schemas, so those cannot gain an argument."""

    name = "trimul_emit_dropout"
    inputs, absent_tensors = ("Tensor t", "Tensor dropout_mask"), 0


class _DropoutStageGrad(_OutputStageGrad):
    name = "trimul_emit_dropout_grad"
    inputs, absent_tensors = ("Tensor grad", "Tensor t", "Tensor dropout_mask", "bool trains"), 1


class _ProjectGrad(_Stage):
    """Gives the gradients of x and of the mask, as [B, R, N], and the sums."""

    name = "trimul_project_grad"
    inputs = (
        *("Tensor grad_z", "Tensor grad_a", "Tensor grad_b", "Tensor? grad_residual"),
        *("bool trains", "bool wants_mask"),
    )
    family = BACKWARD
    native_stage = 1

    def results(self, call: Call, args: Any) -> Sequence[Result | None]:
        grad_mask = _wide(call, call.x.shape[:-1]) if args.wants_mask else None
        sums = _sums(call, PROJECT_SUMS) if args.trains else None
        return _pairs(call, call.x.dtype), grad_mask, sums

    def compute(self, call: Call, args: Any) -> Any:
        stage = reference.Project(call)
        grad_both = torch.cat([args.grad_a, args.grad_b], -1)
        grad_x, grad_mask, sums = stage.backward(grad_both, args.grad_z)
        grad_x = grad_x if args.grad_residual is None else grad_x + args.grad_residual
        return grad_x, grad_mask, _joined(sums)


project, project_grad = _Project(), _ProjectGrad()
_output, _output_grad = _OutputStage(), _OutputStageGrad()
_dropout, _dropout_grad = _DropoutStage(), _DropoutStageGrad()


def output_stage(call: Call, t: Tensor, dropout_mask: Tensor | None) -> Any:
    return _output(call, t) if dropout_mask is None else _dropout(call, t, dropout_mask)


def output_stage_grad(
    call: Call, grad: Tensor, t: Tensor, dropout_mask: Tensor | None, trains: bool
) -> Any:
    if dropout_mask is None:
        return _output_grad(call, grad, t, trains)
    return _dropout_grad(call, grad, t, dropout_mask, trains)
