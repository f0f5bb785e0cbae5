"""The autograd function of every op.

It is single-level: `torch.func` peels its levels off in the dispatcher and reaches this function
once for each, so derivatives nest in any order.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cudakern import compat
from cudakern.dispatch.autocast import note_backward
from cudakern.dispatch.replay import replay

# Asking about a leaf that `torch.autograd.grad` takes raises an error, which is slower than most
# kernels. So once a backward pass has shown such a leaf, its later ops count every leaf as wanted.
_tasks_that_take_leaves: deque[int] = deque(maxlen=8)
_MOST_TAKEN = 2  # and after so many, that op does too


class WithAuxOutputs(NamedTuple):
    saved: Any
    aux: list[Tensor]
    """`backward` empties it, so that each is freed after its last use."""


class _Function(compat.SingleLevelFunction):
    """Takes an op's arguments and then (operator, compute, whether a tensor may be dual)."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        operator, compute, may_be_dual = inputs[-1]
        args = operator.named(inputs[:-1])
        result = compute(args)
        aux = ()
        if operator.result_count > 1:
            aux = result[1:]
            if not operator.differentiates_aux_outputs:
                ctx.mark_non_differentiable(*[each for each in aux if each is not None])
            ctx.set_materialize_grads(False)
        saved = operator.save(operator.named(ctx.needs_input_grad[:-1]), args, aux)
        record: type = type(saved)
        count = _tensor_count(record)
        ctx.save_for_backward(*saved[:count], *(aux if operator.frees_aux_outputs else ()))
        ctx.operator, ctx.record, ctx.values = operator, record, saved[count:]
        if may_be_dual:
            ctx.save_for_forward(*args[: operator.tensor_count])
            ctx.options = args[operator.tensor_count :]
            ctx.set_materialize_grads(False)  # inputs with no tangent then cost no product
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        note_backward()
        operator, wanted = ctx.operator, _wanted(ctx)
        grad: Any = grads if operator.differentiates_aux_outputs else grads[0]
        if grad is None or (grad is grads and all(each is None for each in grads)):
            return (None,) * len(wanted)
        tensors, values, count = ctx.saved_tensors, ctx.values, _tensor_count(ctx.record)
        saved = ctx.record(*tensors[:count], *values)
        if operator.frees_aux_outputs:
            saved, tensors = WithAuxOutputs(saved, [*tensors[count:]]), tensors[:count]
            if not compat.is_intercepted():
                ctx.maybe_clear_saved_tensors()  # unless the graph is retained

        def run() -> tuple[Tensor | None, ...]:
            by_name = operator.backward(grad, operator.named(wanted[:-1]), saved)
            return tuple(map(by_name.get, operator.tensor_names))

        with compat.no_autocast():  # the forward pass chose the dtypes
            if operator.replays_backward and may_replay(grad):
                name = operator, ctx.record, *wanted
                found = replay(name, (grad, *tensors, *values), 1 + count, run)
            else:
                found = run()
        return (*found, *[None] * (len(wanted) - len(found)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        operator = ctx.operator
        # PyTorch turns forward mode off here, which would make a jvp of a jvp silently zero.
        with compat.set_forward_grad_enabled(True), compat.no_autocast():
            primals = [
                None if each is None else forward_ad.unpack_dual(each, level=0).primal
                for each in ctx.saved_tensors
            ]
            args = operator.named((*primals, *ctx.options))
            result = operator.jvp(operator.named(tangents[:-1]), args)
        if operator.differentiates_aux_outputs:
            return result
        return (result, *[None] * (operator.result_count - 1))


@functools.cache
def _tensor_count(record: type) -> int:
    """How many of a named tuple's fields are tensors, by their annotations."""
    return sum("Tensor" in str(each) for each in record.__annotations__.values())


def function_named(name: str) -> Callable[..., Any]:
    """A profile shows its forward pass as `name`, and its backward pass as `name + "Backward"`."""
    function: Any = type(name, (_Function,), {})
    apply: Callable[..., Any] = function.apply
    return apply


def is_needed(*tensors: Tensor | None) -> bool:
    """Whether autograd will record an op on these. For torch.fx's proxies, no one knows."""
    if torch.is_grad_enabled():
        for each in tensors:
            if each is not None and isinstance(each, Tensor) and each.requires_grad:
                return True
    return False


def is_nested() -> bool:
    """In a backward pass: whether the gradients may be differentiated in their turn."""
    return torch.is_grad_enabled() or compat.in_forward_mode()


def may_replay(grad: Tensor) -> bool:
    """In a backward pass: whether nothing needs to see the ops that it runs."""
    return grad.is_cuda and not is_nested() and not compat.is_intercepted()


def _wanted(ctx: Any) -> Sequence[bool]:
    """The inputs that require a gradient, less those that this backward pass does not ask for."""
    wanted = list(ctx.needs_input_grad)
    if compat.runs_every_node():
        return wanted
    task = compat.backward_pass_id()
    taken = _MOST_TAKEN if task in _tasks_that_take_leaves else 0
    nodes = iter([node for node, _ in ctx.next_functions if node is not None])
    for index in itertools.compress(range(len(wanted)), wanted):
        node = next(nodes)
        if not (taken >= _MOST_TAKEN and type(node) is compat.LeafNode):
            try:
                wanted[index] = compat.will_execute(node)
            except RuntimeError:
                _tasks_that_take_leaves.append(task)
                taken += 1
    return wanted
