"""When a layer's work may be done from its parameters, without calling the layer."""

from typing import Any

import torch
from torch import Tensor

from cudakern.compat import ORDINARY_TYPES, TRACER_TYPES, BatchNorm, is_customised, member
from cudakern.dispatch.checkpoint import as_in_first_pass
from cudakern.ops.norm.batch_norm import Norm


def may_bypass(layer: torch.nn.Module) -> bool:
    """Whether a call of `layer` runs its class's `forward`, and nothing else."""
    return not as_in_first_pass(layer, is_customised(layer), False)


def is_subclass(tensor: Any) -> bool:
    """Whether it brings its own ops, as a quantised weight or a DTensor does."""
    kind = type(tensor)
    return kind not in ORDINARY_TYPES and kind not in TRACER_TYPES and isinstance(tensor, Tensor)


def count_batch(norm: BatchNorm) -> Norm:
    """Update `num_batches_tracked`, and return what `norm` would pass to `F.batch_norm`."""
    mean, var = member(norm, "running_mean"), member(norm, "running_var")
    weight, bias, momentum = member(norm, "weight"), member(norm, "bias"), norm.momentum
    if not norm.training:
        lacks_statistics = mean is None and var is None
        return Norm(mean, var, weight, bias, lacks_statistics, 0.0, norm.eps)
    if not norm.track_running_stats:
        mean = var = None
    elif (count := member(norm, "num_batches_tracked")) is not None:
        count.add_(1)
        momentum = 1.0 / float(count) if momentum is None else momentum
    return Norm(mean, var, weight, bias, True, momentum or 0.0, norm.eps)
