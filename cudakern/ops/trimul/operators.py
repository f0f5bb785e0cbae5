"""The registered ops of `trimul`: one for any call, and two that save a, b and t."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern import compat
from cudakern.dispatch import checks
from cudakern.dispatch.autograd import WithAuxOutputs, is_nested
from cudakern.dispatch.launch import run_cached
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.dispatch.replay import Recorder
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.operator import Arithmetic, Pairwise
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul import reference, stages
from cudakern.ops.trimul.backward import Contraction, gradients, with_one_batch
from cudakern.ops.trimul.call import SCHEMA, TENSOR_COUNT, Call, call_of, schema_with


class _Trimul(Pairwise[Call]):
    name = "trimul"
    schema = f"({', '.join(SCHEMA)}) -> Tensor"
    Arguments = Call
    family = stages.FORWARD

    def output(self, call: Call) -> Result:
        trimul_checks.arguments(call)
        return Result(tuple(call.x.shape), call.result_dtype)

    def formula(self, call: Call, arithmetic: Arithmetic) -> Tensor:
        return reference.trimul(call, arithmetic)

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        return Problem(views.tensors, (out,), views.native_options())

    def backward(self, grad: Tensor, needed: PerArgument, saved: Call) -> Gradients:
        if is_nested():
            return super().backward(grad, needed, saved)
        return gradients(saved, grad, needed, Contraction(saved))

    def vmap(self, dims: PerArgument, call: Call) -> Any:
        batched = {
            name: getattr(call, name).movedim(dim, 0)
            for name, dim in dims._asdict().items()
            if dim is not None
        }
        if batched.keys() - {"x", "mask"}:  # each item has weights of its own
            return super().vmap(dims, call)
        size = len(next(iter(batched.values())))
        item: dict[str, Any] = {name: checks.one_item(each) for name, each in batched.items()}
        shape = self.output(call._replace(**item)).shape
        if (mask := batched.get("mask")) is not None:
            call = call._replace(mask=mask[(slice(None), *[None] * (len(shape) - mask.dim()))])
        return self.call(*call._replace(x=batched.get("x", call.x).expand(size, *shape))), 0


def _dropout_mask(args: Any) -> Any:
    return getattr(args, "dropout_mask", None)


class _Training(Pairwise[Any]):
    """Runs the stages separately, and also gives a, b and t, so that the backward pass has them."""

    name = "trimul_training"
    schema = f"({', '.join(SCHEMA)}) -> (Tensor, Tensor, Tensor, Tensor)"
    Arguments: Any = Call
    family = stages.FORWARD
    frees_aux_outputs = True

    def output(self, args: Any) -> Result:
        return UPDATE.output(call_of(args))

    def aux_outputs(self, args: Any) -> Sequence[Result | None]:
        return [stages.planes_of(call_of(args))] * 3

    def formula(self, args: Any, arithmetic: Arithmetic) -> Tensor:
        return reference.trimul(call_of(args), arithmetic, _dropout_mask(args))

    def problem(self, views: PerArgument, out: View, aux: Views) -> Problem:
        return UPDATE.problem(call_of(views), out, ())

    def reference(self, args: Any) -> Any:
        """y, a, b and t. This runs within an op's kernel, where autograd must see nothing."""
        call = call_of(args)
        with torch.no_grad(), compat.set_forward_grad_enabled(False):
            flat = with_one_batch(call)
            a, b = stages.project(flat)
            t = Contraction(flat).forward(a, b)
            y = stages.output_stage(flat, t, dropout.with_one_batch(_dropout_mask(args), call.x))
        if flat is not call:
            y.resize_(call.x.shape)  # autograd would forbid in-place changes to a view
        return y, a, b, t

    def backward(self, grad: Tensor, needed: PerArgument, saved: WithAuxOutputs) -> Gradients:
        args, planes = saved
        if is_nested() or _dropout_mask(needed):
            return super().backward(grad, needed, args)
        call = call_of(args)
        return gradients(call, grad, needed, Contraction(call), _dropout_mask(args), planes)

    def _launch(self, arguments: tuple[Any, ...], *_: Any) -> Any:
        """On CUDA tensors, the reference's stages are kernels."""
        if (found := run_cached(self, arguments)) is not NotImplemented:
            return found
        self.check(arguments)
        args, count = self.named(arguments), self.tensor_count
        return Recorder.record(self, [*args[:count]], lambda: self.reference(args), *args[count:])


_FIELDS = [*Call.__annotations__.items()]
_FIELDS.insert(TENSOR_COUNT, ("dropout_mask", Tensor))


class _Dropout(_Training):
    name = "trimul_dropout"
    schema = (
        f"({', '.join(schema_with('Tensor dropout_mask'))}) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    Arguments = NamedTuple("DropoutArguments", _FIELDS)  # type: ignore[misc]

    def output(self, args: Any) -> Result:
        result = super().output(args)
        dropout.check("trimul", args)
        return result


UPDATE, TRAINING, DROPOUT = _Trimul(), _Training(), _Dropout()
