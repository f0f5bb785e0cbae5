"""Lets `accelerate` see a model as it was before `fully_shard`.

FSDP2 gives each unit a new class that derives from `FSDPModule` and the unit's own, and exposes
parameters as DTensors between calls. During a call they are ordinary tensors, so our layers
themselves need not know of it.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from cudakern.compat import is_managed_by_fsdp, parameters_of
from cudakern.dispatch.checks import is_dtensor
from cudakern.nn.overlay import rebased


@contextlib.contextmanager
def unsharded_view(model: torch.nn.Module) -> Iterator[None]:
    """On exit, each unit gets an FSDP class again, derived from the class that it has by then."""
    # A program that has not imported FSDP has no units.
    unit_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            table = parameters_of(module) if is_managed_by_fsdp(module) else {}
            for name, parameter in table.items():
                if _is_unsharded_in_forward(parameter):
                    undo.callback(table.__setitem__, name, parameter)
                    table[name] = _meta_parameter(parameter)
            if isinstance(module, unit_class) and len(type(module).__bases__) == 2:
                undo.callback(_rewrap, module, type(module))
                module.__class__ = type(module).__bases__[1]
        yield


def _is_unsharded_in_forward(parameter: Any) -> bool:
    """FSDP's shard comes last, unless tensor parallelism has added a placement that stays."""
    if not is_dtensor(parameter):
        return False
    *replicas, last = parameter.placements
    return bool(last.is_shard()) and all(each.is_replicate() for each in replicas)


def _meta_parameter(parameter: torch.Tensor) -> torch.nn.Parameter:
    empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    return torch.nn.Parameter(empty, parameter.requires_grad)


_wrappers: dict[tuple[type, type], type] = {}


def _rewrap(module: torch.nn.Module, wrapper: type) -> None:
    bases = wrapper.__bases__[0], type(module)
    if bases != wrapper.__bases__:
        # Units of one class share a wrapper, or torch.compile would compile each separately.
        wrapper = _wrappers.setdefault(bases, rebased(wrapper, bases))
    module.__class__ = wrapper
