"""`accelerate`: move an existing model onto cudakern's kernels."""

import logging
from typing import TypeVar

import torch

from cudakern.nn import linear

_log = logging.getLogger("cudakern")
_Model = TypeVar("_Model", bound=torch.nn.Module)

# Each converts a module in place and returns True, or says why not, or returns False if the module
# is not of its kind.
_ADOPTERS = (linear.adopt,)


def accelerate(model: _Model) -> _Model:
    """Convert the supported layers of `model` in place, and return it.

    Parameters, `state_dict` keys, hooks and tied weights stay as they are. The logger "cudakern"
    tells, at level INFO, which layers were left alone and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate: model is a {type(model).__name__}; it must be a nn.Module")
    converted = 0
    for name, module in model.named_modules():
        outcome = next((result for adopt in _ADOPTERS if (result := adopt(module))), False)
        if isinstance(outcome, str):
            _log.info("accelerate left %s alone: %s", name or "the model", outcome)
        converted += outcome is True
    _log.info("accelerate converted %d layers", converted)
    return model
