"""`trimul`'s backward pass. It makes a, b and t again, unless the forward pass has saved them.

Each tensor is dropped as soon as it has been used, so at most five of x's size are alive.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument
from cudakern.dispatch.replay import Results
from cudakern.ops.trimul import stages
from cudakern.ops.trimul.call import Call
from cudakern.ops.trimul.product import product


def _parameters(*layers: str) -> tuple[str, ...]:
    return tuple(f"{layer}_{kind}" for layer in layers for kind in ("weight", "bias"))


# The parameters in the order of each stage's sums.
_OUTPUT_STAGE = _parameters("norm_out", "p_out", "g_out")
_PROJECT = _parameters("norm_in", "p_in", "g_in")
_PROJECT_SEPARATE = (
    *_parameters("norm_in"),
    *("p_in_weight", "p_b_weight", "p_in_bias", "p_b_bias"),
    *("g_in_weight", "g_b_weight", "g_in_bias", "g_b_bias"),
)
_of_project, _of_output_stage = attrgetter(*_PROJECT_SEPARATE), attrgetter(*_OUTPUT_STAGE)


class _Wants(NamedTuple):
    x: bool
    mask: bool
    project_sums: bool
    output_stage_sums: bool


class Contraction:
    """t and the gradients of a and b, all as planes. A subclass may spread them over GPUs."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.is_outgoing = call.direction == "outgoing"

    def operand(self, planes: Tensor) -> Any:
        """a, b or t's gradient, in the form that the three products take."""
        return planes

    def forward(self, a: Any, b: Any) -> Tensor:
        return self.product(a, b.mT) if self.is_outgoing else self.product(a.mT, b)

    def grad_a(self, grad_t: Any, b: Any) -> Tensor:
        return self.product(grad_t, b) if self.is_outgoing else self.product(b, grad_t.mT)

    def grad_b(self, grad_t: Any, a: Any) -> Tensor:
        return self.product(grad_t.mT, a) if self.is_outgoing else self.product(a, grad_t)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return product(self.call, left, right)

    def total(self, sums: Tensor) -> Tensor:
        """A stage's sums over all pairs, from those over this rank's pairs."""
        return sums


def with_one_batch(call: Call) -> Call:
    """The call with `x` as [B, R, N, C], which the stages take."""
    x, mask = call.x, call.mask
    if x.dim() == 4:
        return call
    shape = (math.prod(x.shape[:-3]), *x.shape[-3:])
    if mask is not None and mask.dim() > 2:
        mask = mask.expand(x.shape[:-1]).reshape(shape[:-1])
    return call._replace(x=x.reshape(shape), mask=mask)


def gradients(
    given: Call,
    grad: Tensor,
    needed: PerArgument,
    contraction: Contraction,
    planes: list[Tensor] | None = None,
) -> Gradients:
    """The `needed` gradients. `planes` holds a, b and t if they were saved, and is emptied."""
    call = with_one_batch(given)
    if call is not given:
        grad = grad.reshape(call.x.shape)

    wants = _Wants(needed.x, needed.mask, any(_of_project(needed)), any(_of_output_stage(needed)))
    results: Any = _through_stages(call, grad, wants, contraction, planes)
    grad_x, grad_mask, project_sums, output_stage_sums = results

    found: Gradients = {}
    if wants.x:
        found["x"] = grad_x if call is given else grad_x.view(given.x.shape)
    if wants.mask and given.mask is not None:
        grad_mask = grad_mask.view(given.x.shape[:-1]).sum_to_size(given.mask.shape)
        found["mask"] = grad_mask.to(given.mask.dtype)
    if wants.project_sums:
        names, shapes = _PROJECT, stages.project_shapes(call)
        if call.p_b_weight is not None:
            names = _PROJECT_SEPARATE
            shapes[2:] = [(call.hidden, *each[1:]) for each in shapes[2:] for _ in "ab"]
        found |= _split(contraction.total(project_sums), names, shapes, call, needed)
    if wants.output_stage_sums:
        shapes = stages.output_stage_shapes(call)
        found |= _split(contraction.total(output_stage_sums), _OUTPUT_STAGE, shapes, call, needed)
    return found


def _through_stages(
    call: Call, grad: Tensor, wants: _Wants, contraction: Contraction, planes: list[Tensor] | None
) -> Results:
    """The gradients of x and the mask, and the sums of `project` and of the output stage."""
    if planes:
        a, b, t = planes
        planes.clear()
    else:
        a, b = stages.project(call)
        a = contraction.operand(a)
        b = contraction.operand(b)
        t = contraction.forward(a, b)
    grad_z, grad_t, sums = stages.output_stage_grad(call, grad, t, wants.output_stage_sums)
    del t
    if not (wants.x or wants.mask or wants.project_sums):
        return None, None, None, sums
    grad_t = contraction.operand(grad_t)
    grad_a = contraction.grad_a(grad_t, b)
    del b
    grad_b = contraction.grad_b(grad_t, a)
    del a, grad_t
    found = stages.project_grad(call, grad_z, grad_a, grad_b, grad, wants.project_sums, wants.mask)
    return (*found, sums)


def _split(
    sums: Tensor, names: Sequence[str], shapes: stages.Shapes, call: Call, needed: PerArgument
) -> Gradients:
    """The parameters' gradients, from a stage's sums. One cast serves all those of a dtype."""
    found: Gradients = {}
    pieces = {}
    for index, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        if getattr(needed, name):
            dtype = getattr(call, name).dtype
            if dtype not in pieces:
                pieces[dtype] = sums.to(dtype).split_with_sizes([*map(math.prod, shapes)])
            piece = pieces[dtype][index]
            found[name] = piece.view(shape) if len(shape) > 1 else piece
    return found
