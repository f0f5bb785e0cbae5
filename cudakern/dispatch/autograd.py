"""The autograd function of every op.

It is single-level: `torch.func` peels its levels off in the dispatcher and reaches this function
once for each, so derivatives nest in any order.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from cudakern import compat
from cudakern.compat import may_run_plans, runs_every_node
from cudakern.dispatch import autocast, replay, snapshots

# Asking about a leaf that `torch.autograd.grad` takes raises an error, which is slower than most
# kernels. So once a backward pass has shown such a leaf, its later ops count every leaf as wanted.
_tasks_that_take_leaves: deque[int] = deque(maxlen=8)
_MOST_TAKEN = 2  # and after so many, that op does too

_Backward = Callable[[tuple[bool, ...], list[Any]], replay.Results]


class WithAuxOutputs(NamedTuple):
    saved: Any
    aux: list[Tensor]
    """`backward` empties it, so that each is freed after its last use."""


class Application:
    """How a call is computed, and what it saves. The calls that share a plan share this too."""

    saved: list[int] | None = None
    """Indices into the arguments, then the aux outputs, and then None."""
    weights: Sequence[tuple[int, int]] = ()
    """Of each float32 weight that is saved under autocast: its position there, and its index."""

    def __init__(
        self, operator: Any, compute: Any, may_be_dual: bool = False, is_shared: bool = False
    ) -> None:
        self.operator, self.compute = operator, compute
        self.may_be_dual, self.is_shared = may_be_dual, is_shared
        self._replay = replay.Replay()

    def choose_saved(self, needed: Sequence[bool], arguments: Any, aux: Any) -> list[int]:
        operator = self.operator
        saved = operator.save(operator.named(needed[:-1]), operator.named(arguments), aux)
        self.record: type = type(saved)
        self.count = sum("Tensor" in str(each) for each in self.record.__annotations__.values())
        self.values = saved[self.count :]
        indices = {id(each): index for index, each in enumerate((*arguments, *aux, None))}
        tensors = *saved[: self.count], *(aux if operator.frees_aux_outputs else ())
        positions = [indices[id(each)] for each in tensors]
        weights = operator.float32_weights(arguments)
        self.weights = [(at, index) for at, index in enumerate(positions) if index in weights]
        self.saved = positions
        return self.saved

    def replayed(self, wanted: tuple[bool, ...], tensors: list[Any]) -> replay.Results:
        return self._replay(wanted, tensors, self.gradients)

    def gradients(self, wanted: tuple[bool, ...], tensors: list[Any]) -> replay.Results:
        """For each input. It empties `tensors`: the results' gradients, and then those saved."""
        operator = self.operator
        first = operator.result_count if operator.differentiates_aux_outputs else 1
        grad = tuple(tensors[:first]) if operator.differentiates_aux_outputs else tensors[0]
        saved = self.record(*tensors[first : first + self.count], *self.values)
        if operator.frees_aux_outputs:
            saved = WithAuxOutputs(saved, tensors[first + self.count :])
        tensors.clear()
        by_name = operator.backward(grad, operator.named(wanted[:-1]), saved)
        return (*map(by_name.get, operator.Arguments._fields), None)


class _Function(compat.SingleLevelFunction):
    """Takes an op's arguments and then an `Application`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        arguments, application = inputs[:-1], inputs[-1]
        operator, result, aux = application.operator, application.compute(arguments), ()
        if operator.result_count > 1:
            aux = result[1:]
            if not operator.differentiates_aux_outputs:
                ctx.non_differentiable = tuple([each for each in aux if each is not None])
            ctx.materialize_grads = False
        saved = application.saved or application.choose_saved(ctx.needs_input_grad, arguments, aux)
        ctx.application, ctx.to_save = (
            application,
            tuple(map((*arguments, *aux, None).__getitem__, saved)),
        )
        if application.weights:
            snapshots.watch(ctx, {at: arguments[index] for at, index in application.weights})
        if application.may_be_dual:
            ctx.save_for_forward(*arguments[: operator.tensor_count])
            ctx.options = arguments[operator.tensor_count :]
            ctx.materialize_grads = False  # inputs with no tangent then cost no product
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> replay.Results:
        if all(each is None for each in grads):
            return (None,) * len(ctx.needs_input_grad)
        application = ctx.application
        operator, gradients = application.operator, application.gradients
        tensors = [
            *(grads if operator.differentiates_aux_outputs else grads[:1]),
            *ctx.saved_tensors,
        ]
        if application.weights:
            snapshots.note_backward(ctx)
        replayed = application.replayed if application.is_shared else gradients
        return run_backward(ctx, tensors, replayed, gradients, operator.frees_aux_outputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        operator = ctx.application.operator
        # PyTorch turns forward mode off here, which would make a jvp of a jvp silently zero.
        with compat.set_forward_grad_enabled(True), compat.no_autocast():
            primals = [
                None if each is None else forward_ad.unpack_dual(each, level=0).primal
                for each in ctx.saved_tensors
            ]
            given = *primals, *ctx.options
            result = operator.jvp(*(operator.rounded(x, given) for x in (tangents[:-1], given)))
        if operator.differentiates_aux_outputs:
            return result
        return (result, *[None] * (operator.result_count - 1))


def run_backward(
    ctx: Any, tensors: list[Any], replayed: _Backward, gradients: _Backward, frees_saved: bool
) -> replay.Results:
    """By a plan if nothing needs to see its ops. `tensors` are the gradients and those saved."""
    if is_dynamo_compiling():  # by compiled autograd, after an eager forward pass
        eager: Callable[..., replay.Results] = torch.compiler.disable(run_backward)
        return eager(ctx, tensors, replayed, gradients, frees_saved)
    wanted = ctx.needs_input_grad if runs_every_node() else _wanted(ctx)
    if frees_saved and not compat.is_intercepted():
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained
    is_plain = may_run_plans() and not torch.is_grad_enabled()
    with autocast.Suspended():  # the forward pass chose the dtypes
        return (replayed if is_plain else gradients)(wanted, tensors)


def function_named(name: str, base: type = _Function) -> Callable[..., Any]:
    """A profile shows its forward pass as `name`, and its backward pass as `name + "Backward"`."""
    function: Any = type(name, (base,), {})
    apply: Callable[..., Any] = function.apply
    return apply


def is_needed(*tensors: Tensor | None) -> bool:
    """Whether autograd will record an op on these. For torch.fx's proxies, no one knows."""
    if torch.is_grad_enabled():
        for each in tensors:
            if each is not None and isinstance(each, Tensor) and each.requires_grad:
                return True
    return False


def reads_aux_outputs(*tensors: Tensor | None) -> bool:
    """Whether an op on these gains by saving more. `torch.func` would not read it, and an exported
    program seldom trains."""
    return is_needed(*tensors) and not (compat.in_torch_func() or compat.is_exporting())


def is_nested() -> bool:
    """In a backward pass: whether the gradients may be differentiated in their turn."""
    return torch.is_grad_enabled() or compat.in_forward_mode()


def _wanted(ctx: Any) -> tuple[bool, ...]:
    """The inputs that require a gradient, less those that this backward pass does not ask for."""
    wanted, task = list(ctx.needs_input_grad), compat.backward_pass_id()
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
    return tuple(wanted)
