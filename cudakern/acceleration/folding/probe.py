"""Compares a layer's own forward with the op, since names do not prove what it computes."""

from typing import Any

import torch

from cudakern.acceleration.folding.accelerated import Accelerated
from cudakern.compat import state_of

_RESIDUES = 5
_TOLERANCE = 0.03  # the program may have let fp32 products run in bf16


def disagreement(layer: torch.nn.Module, accelerated: type[Accelerated]) -> str | None:
    """Try small CPU copies with random weights. The layer's own may be zeros, or not loaded yet."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),  # some layers ask about it on any device
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        try:
            sublayers = {
                name: _with_random_weights(child) for name, child in layer.named_children()
            }
            first: Any = sublayers[accelerated._layout[1]]
            x = torch.randn(1, _RESIDUES, _RESIDUES, first.weight.shape[1], dtype=torch.float32)
            mask = (torch.rand(x.shape[:-1]) < 0.7).float()
            ours = _copy(layer, accelerated, children=sublayers).forward(x, mask)
            for training in (False, True):
                theirs = _copy(layer, type(layer), children=sublayers, training=training)
                expected = theirs.forward(x.clone(), mask)
                if not (ours - expected).norm() <= _TOLERANCE * ours.norm():
                    return "it computes something else than cudakern.trimul"
        except Exception as error:  # the model's code may raise anything
            return f"a trial on the CPU raised {type(error).__name__}: {error}"
    return None


def _with_random_weights(sublayer: Any) -> torch.nn.Module:
    parameters: dict[str, torch.Tensor | None] = {"weight": None, "bias": None}
    for name, old in sublayer.named_parameters(remove_duplicate=False):
        scale = old.shape[1] ** -0.5 if old.dim() == 2 else 1
        parameters[name] = torch.randn(old.shape, dtype=torch.float32) * scale
    kind = type(sublayer)
    if kind.__name__ == "FusedLayerNorm":  # Protenix's, which runs on GPUs alone
        kind = torch.nn.LayerNorm
    return _copy(sublayer, kind, parameters=parameters)


def _copy(module: torch.nn.Module, kind: type[torch.nn.Module], **changes: Any) -> torch.nn.Module:
    clone = object.__new__(kind)
    vars(clone).update(state_of(module, **changes))
    return clone
