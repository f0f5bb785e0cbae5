"""The two registered ops of `trimul`: one for any call, and one that saves a, b and t."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudakern import compat
from cudakern.dispatch import checks
from cudakern.dispatch.autograd import WithAuxOutputs, is_nested, reads_aux_outputs
from cudakern.dispatch.launch import run_cached
from cudakern.dispatch.layout import Result
from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument, Problem, View, Views
from cudakern.dispatch.replay import Recorder
from cudakern.ops.pairwise.operator import Arithmetic, Pairwise
from cudakern.ops.trimul import checks as trimul_checks
from cudakern.ops.trimul import reference, stages
from cudakern.ops.trimul.backward import Contraction, gradients, with_one_batch
from cudakern.ops.trimul.call import SCHEMA, TENSOR_COUNT, Call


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

    def backward(
        self, grad: Tensor, needed: PerArgument, saved: Call | WithAuxOutputs
    ) -> Gradients:
        call, planes = saved if isinstance(saved, WithAuxOutputs) else (saved, None)
        if is_nested():
            return super().backward(grad, needed, call)
        return gradients(call, grad, needed, Contraction(call), planes)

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


class _Training(_Trimul):
    """Runs the stages separately, and also gives a, b and t, so that the backward pass has them."""

    name = "trimul_training"
    schema = f"({', '.join(SCHEMA)}) -> (Tensor, Tensor, Tensor, Tensor)"
    frees_aux_outputs = True

    def aux_outputs(self, call: Call) -> Sequence[Result | None]:
        return [stages.planes_of(call)] * 3

    def reference(self, call: Call) -> Any:
        """y, a, b and t. This runs within an op's kernel, where autograd must see nothing."""
        with torch.no_grad(), compat.set_forward_grad_enabled(False):
            flat = with_one_batch(call)
            a, b = stages.project(flat)
            t = Contraction(flat).forward(a, b)
            y = stages.output_stage(flat, t)
        if flat is not call:
            y.resize_(call.x.shape)  # autograd would forbid in-place changes to a view
        return y, a, b, t

    def _launch(self, arguments: tuple[Any, ...], *_: Any) -> Any:
        """On CUDA tensors, the reference's stages are kernels."""
        if (found := run_cached(self, arguments)) is not NotImplemented:
            return found
        self.check(arguments)
        call, options = self.named(arguments), arguments[TENSOR_COUNT:]
        return Recorder.record(self, [*call[:TENSOR_COUNT]], lambda: self.reference(call), *options)


UPDATE, TRAINING = _Trimul(), _Training()


def should_save_planes(arguments: Sequence[Any]) -> bool:
    """Only in bf16 are separate stages as fast as the whole op."""
    if not (isinstance(arguments[0], Tensor) and reads_aux_outputs(*arguments[:TENSOR_COUNT])):
        return False
    return bool(UPDATE.named(UPDATE.autocast(arguments)).update_dtype == torch.bfloat16)
