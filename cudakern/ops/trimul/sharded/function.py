"""The sharded call and its gradients: the stages on a rank's rows, with exchanges between them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cudakern.dispatch.autograd import is_nested
from cudakern.ops.pairwise import dropout
from cudakern.ops.pairwise.sharded.placement import Sharding, check_eager, placed_like
from cudakern.ops.trimul import checks, stages
from cudakern.ops.trimul.backward import gradients, with_one_batch
from cudakern.ops.trimul.call import Call
from cudakern.ops.trimul.sharded.exchange import Exchange


def _update_of_dtensor(call: Call, dropout_mask: Tensor | None) -> Tensor:
    check_eager("trimul", call)
    checks.arguments(call)
    result: Tensor = _ShardedTrimul.apply(dropout_mask, *call)  # type: ignore[no-untyped-call]
    return result


update = torch.compiler.disable(_update_of_dtensor)
"""Under `torch.compile` it breaks the graph, and runs as it is."""


class _ShardedTrimul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dropout_mask: Tensor | None, *arguments: Any) -> Tensor:
        given = Call(*arguments)
        ctx.sharding, ctx.options = Sharding("trimul", given), given.options
        dropout_mask = ctx.sharding.own_part(dropout_mask)
        ctx.save_for_backward(dropout_mask, *given.tensors)
        local = ctx.sharding.local(given)
        call = with_one_batch(local)
        t = Exchange(call, ctx.sharding).forward_over(*stages.project(call))
        y = stages.output_stage(call, t, dropout.with_one_batch(dropout_mask, local.x))
        return placed_like(given.x, y.view(local.x.shape))

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor | None, ...]:
        if is_nested():
            raise NotImplementedError(
                "trimul: x is a DTensor, which has no second derivative; leave out create_graph"
            )
        sharding: Sharding = ctx.sharding
        dropout_mask, *tensors = ctx.saved_tensors
        given, needed = Call(*tensors, *ctx.options), Call(*ctx.needs_input_grad[1:])
        call = sharding.local(given)
        if needed.mask and call.mask is not None:  # its gradient is rounded after the ranks' sum
            wide = torch.promote_types(call.mask.dtype, torch.float32)
            call = call._replace(mask=call.mask.to(wide))
        own = grad.redistribute(sharding.mesh, sharding.placements).to_local()
        found: dict[str, Any] = gradients(call, own, needed, Exchange(call, sharding), dropout_mask)
        if needed.mask and given.mask is not None:
            found["mask"] = sharding.mask_gradient(given.mask, found["mask"]).to(given.mask.dtype)
        placed = {name: placed_like(getattr(given, name), part) for name, part in found.items()}
        return None, *map(placed.get, Call._fields)
