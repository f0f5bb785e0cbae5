"""transformers' mixtures of experts, as in Mixtral and Qwen3-MoE, on `grouped_mm`."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.acceleration import policy
from cudakern.acceleration.blocks.table import Steps, block
from cudakern.acceleration.blocks.trial import values
from cudakern.compat import constant_in_graphs
from cudakern.nn.conversion import home_of
from cudakern.nn.overlay import Overlay
from cudakern.ops.gemm.grouped_mm import grouped_mm

_FORM = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
_FORM |= {"has_post_expert_norm": False, "_is_expert_parallel": False}


def _example() -> dict[str, Any]:
    return {
        "config": SimpleNamespace(_experts_implementation="eager"),
        "num_experts": 3,
        "gate_up_proj": values("gate_up_proj", (3, 12, 4)),
        "down_proj": values("down_proj", (3, 4, 6)),
        "hidden_states": values("hidden_states", (3, 4)),
        "top_k_index": torch.tensor([[2, 0], [0, 1], [2, 1]]),
        "top_k_weights": values("top_k_weights", (3, 2)),
    }


@block(
    "MixtralExperts Qwen3MoeExperts",
    "torch zeros_like no_grad nn functional one_hot num_experts permute greater sum nonzero where "
    "linear gate_up_proj chunk act_fn down_proj index_add_ to dtype",
    _example,
    is_static=False,
    least=0,
)
def _experts(m: Any, top_k_index: Tensor, top_k_weights: Tensor) -> Steps:
    """`generate` asks for "batched_mm" while it decodes, and a user may register other forms."""
    is_usual = m.config._experts_implementation in (None, "eager", "grouped_mm")
    if not is_usual or any(getattr(m, name, value) != value for name, value in _FORM.items()):
        return None
    if "_apply_gate" in m.__dict__ or _has_own_gate(type(m)):
        return None
    return [partial(_mixed, m, top_k_index, top_k_weights)]


@constant_in_graphs
def _has_own_gate(kind: type) -> bool:
    gate = getattr(kind, "_apply_gate", None)
    return gate is not None and home_of(gate) != "transformers.integrations.moe._default_apply_gate"


def _mixed(m: Any, index: Tensor, weights: Tensor, x: Tensor) -> Any:
    """Each token has a row for each of its experts, and the rows are sorted by expert."""
    first, second, given = m.gate_up_proj, m.down_proj, x.dtype
    if isinstance(m, Overlay):  # and not a trial's stand-in
        call = policy.call_of("matmul", x, first, second)
        if call is None or call.dtype not in policy.NARROW:
            return m._original.forward(m, x, index, weights)
        # The model's own code casts slices of the weights, which autocast does not cache.
        x, first, second = (each.to(call.dtype) for each in (x, first, second))
    experts, order = index.flatten().sort(stable=True)
    numbers = torch.arange(first.shape[0], device=x.device, dtype=experts.dtype)
    offsets = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    rows = torch.arange(order.shape[0], device=x.device)
    tokens, rows = order // index.shape[1], rows.scatter(0, order, rows).view(index.shape)
    scales = weights.flatten().gather(0, order).to(x.dtype)[:, None]

    gate, up = grouped_mm(_move(x, tokens, rows, False), first.mT, offsets).chunk(2, -1)
    hidden = m.act_fn(gate) * up
    if second.shape[2] < second.shape[1]:  # the narrower values are scaled
        y = grouped_mm(hidden * scales, second.mT, offsets)
    else:
        y = grouped_mm(hidden, second.mT, offsets) * scales
    return _move(y, tokens, rows, True).to(given)


def _move(x: Tensor, tokens: Tensor, rows: Tensor, is_sum: bool) -> Tensor:
    """Copies each token to its rows, or sums each token's rows."""
    if torch.compiler.is_compiling():
        return x[rows].sum(1) if is_sum else x[tokens]
    moved: Tensor = _Move.apply(x, tokens, rows, is_sum)  # type: ignore[no-untyped-call]
    return moved


class _Move(torch.autograd.Function):
    """Each direction is the other's gradient, so no pass needs a sort or atomics to scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor, is_sum: bool) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        ctx.is_sum = is_sum
        return F.embedding_bag(rows, x, mode="sum") if is_sum else x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, rows = ctx.saved_tensors
        return _move(grad, tokens, rows, not ctx.is_sum), None, None, None
