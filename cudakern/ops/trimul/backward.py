"""`trimul`'s backward pass. It makes a, b and t again, unless the forward pass has saved them.

Each tensor is dropped as soon as it has been used, so at most five of x's size are alive.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cudakern.dispatch.operator import Gradients
from cudakern.dispatch.problem import PerArgument
from cudakern.dispatch.replay import Results
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.layered import split_sums
from cudakern.ops.trimul import stages
from cudakern.ops.trimul.call import Call
from cudakern.ops.trimul.product import product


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
    dropout_mask: Tensor | None = None,
    planes: list[Tensor] | None = None,
) -> Gradients:
    """The `needed` gradients. `planes` holds a, b and t if they were saved, and is emptied."""
    call = with_one_batch(given)
    if call is not given:
        grad = grad.reshape(call.x.shape)

    dropout_mask = dropout.with_one_batch(dropout_mask, given.x)
    results: Any = _through_stages(call, grad, needed, contraction, dropout_mask, planes)
    grad_x, grad_mask, *all_sums = results

    found: Gradients = {}
    if needed.x:
        found["x"] = grad_x if call is given else grad_x.view(given.x.shape)
    if needed.mask and given.mask is not None:
        grad_mask = grad_mask.view(given.x.shape[:-1]).sum_to_size(given.mask.shape)
        found["mask"] = grad_mask.to(given.mask.dtype)
    for names, sums in zip((stages.PROJECT_SUMS, stages.OUTPUT_STAGE_SUMS), all_sums, strict=True):
        if _trains(needed, names):
            shapes = stages.summed_shapes(call, names)
            found |= split_sums(contraction.total(sums), shapes, call, needed)
    return found


def _trains(needed: PerArgument, names: Sequence[str]) -> bool:
    return any(getattr(needed, name) for name in names)


def _through_stages(
    call: Call,
    grad: Tensor,
    needed: Any,
    contraction: Contraction,
    dropout_mask: Tensor | None,
    planes: list[Tensor] | None,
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
    trains = _trains(needed, stages.OUTPUT_STAGE_SUMS)
    grad_z, grad_t, sums = stages.output_stage_grad(call, grad, t, dropout_mask, trains)
    del t
    trains = _trains(needed, stages.PROJECT_SUMS)
    if not (needed.x or needed.mask or trains):
        return None, None, None, sums
    grad_t = contraction.operand(grad_t)
    grad_a = contraction.grad_a(grad_t, b)
    del b
    grad_b = contraction.grad_b(grad_t, a)
    del a, grad_t
    grad_residual = grad if call.residual else None
    found = stages.project_grad(call, grad_z, grad_a, grad_b, grad_residual, trains, needed.mask)
    return (*found, sums)
