"""Compares a layer's own forward with ours, since names do not prove what it computes."""

from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration.folding.accelerated import Accelerated
from cudakern.compat import children_of, parameters_of, state_of

_TOLERANCE = 0.03  # the program may have let fp32 products run in bf16
_SETTINGS = (bool, int, float, str, type(None))

_agreed: set[object] = set()
"""A model has dozens of each layer, which differ in their weights alone."""


def disagreement(layer: torch.nn.Module, accelerated: type[Accelerated]) -> str | None:
    """Try small CPU copies with random weights. The layer's own may be zeros, or not loaded yet."""
    key = accelerated, *((path, _description(each)) for path, each in layer.named_modules())
    if key in _agreed:
        return None
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),  # some layers ask about it on any device
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        try:
            if not _agrees(_with_random_weights(layer), accelerated):
                return "it computes something else than cudakern's ops"
        except Exception as error:  # the model's code may raise anything
            return f"a trial on the CPU raised {type(error).__name__}: {error}"
    _agreed.add(key)
    return None


def _description(module: torch.nn.Module) -> tuple[Any, ...]:
    settings = [(name, x) for name, x in vars(module).items() if type(x) in _SETTINGS]
    shapes = [(name, x.shape) for name, x in parameters_of(module).items() if x is not None]
    return type(module), type(module).forward, *settings, *shapes


def _agrees(theirs: torch.nn.Module, accelerated: type[Accelerated]) -> bool:
    """In the results, and in the random numbers that are drawn."""
    ours: Any = _copy(theirs, accelerated)
    parts = ours._read()
    trials = [(False, given) for given in ours._trials(parts)]
    for training, given in (*trials, (True, trials[0][1])):
        for module in (ours, *theirs.modules()):
            module.training = training
        found = _outcome(ours.forward if training else lambda **x: ours._try(parts, x), given)
        for result, expected in zip(found, _outcome(theirs.forward, given), strict=True):
            if not _is_close(result, expected):
                return False
    return True


def _outcome(forward: Any, given: dict[str, Any]) -> list[Any]:
    copies = {id(each): each.clone() for each in given.values() if isinstance(each, Tensor)}
    torch.default_generator.manual_seed(1)
    found = forward(**{name: copies.get(id(each), each) for name, each in given.items()})
    return [*(found if isinstance(found, tuple) else [found]), torch.randn(16)]


def _is_close(result: Tensor | None, expected: Tensor | None) -> bool:
    if result is None or expected is None:
        return result is expected
    is_alike = result.shape == expected.shape
    return is_alike and bool((result - expected).norm() <= _TOLERANCE * result.norm())


def _with_random_weights(module: Any) -> torch.nn.Module:
    parameters = dict.fromkeys(parameters_of(module))
    for name, old in module.named_parameters(recurse=False, remove_duplicate=False):
        scale = old.shape[1] ** -0.5 if old.dim() == 2 else 1
        parameters[name] = torch.randn(old.shape, dtype=torch.float32) * scale
    members = children_of(module).items()
    children = {name: x if x is None else _with_random_weights(x) for name, x in members}
    kind = type(module)
    if kind.__name__ == "FusedLayerNorm":  # Protenix's, which runs on GPUs alone
        kind = torch.nn.LayerNorm
    return _copy(module, kind, parameters=parameters, children=children, training=False)


def _copy(module: torch.nn.Module, kind: type[torch.nn.Module], **changes: Any) -> torch.nn.Module:
    clone = object.__new__(kind)
    vars(clone).update(state_of(module, **changes))
    return clone
