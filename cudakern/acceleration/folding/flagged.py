"""Conventions that hold for any choice and order of kernel flags, which differ by release."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern.acceleration import policy
from cudakern.acceleration.binding import bound, imitating
from cudakern.acceleration.folding import kernel_flags
from cudakern.acceleration.folding.accelerated import Accelerated, is_named, parameters_taken
from cudakern.acceleration.folding.layouts import Layout, Parts
from cudakern.compat import in_forward_mode
from cudakern.nn.bypass import is_subclass

Given = dict[str, Any]
"""A call's arguments by name, with the defaults."""


class Flagged(Accelerated):
    """Its `forward` has the model's signature, and calls `_run`."""

    INPUTS: ClassVar[tuple[str, ...]]
    """The spellings of the arguments that `_run` takes by position, each separated by spaces."""
    OPTIONS: ClassVar[tuple[str, ...]] = ()
    """Other arguments that the model's `forward` may have, beside the kernel flags."""
    IMPORTS_KERNELS: ClassVar[bool] = True
    """Whether the model's own `forward` acts on those flags, or hands them to layers of ours."""

    # Set by `accelerated_class`.
    _inputs: ClassVar[tuple[str, ...]]
    _defaults: ClassVar[Given]

    _run: Callable[..., Any]
    """Takes the parts, `Given` and the inputs. None leaves the call to the model's own code."""

    @classmethod
    def _layout_of(cls, module: torch.nn.Module) -> Layout | None:
        """A norm and two projections are common, so the name must fit before any code is tried."""
        return super()._layout_of(module) if is_named(type(module), cls.NAMED) else None

    @classmethod
    def _takes(cls, forward: Callable[..., Any]) -> bool:
        return " ".join(cls._inputs_of(forward)) in cls.INPUTS

    @classmethod
    def _inputs_of(cls, forward: Callable[..., Any]) -> tuple[str, ...]:
        others = *kernel_flags.FLAGS, *cls.OPTIONS
        taken = [each for each in parameters_taken(forward) if each.kind != each.VAR_KEYWORD]
        return tuple(each.name for each in taken if each.name not in others)

    @classmethod
    def _members(cls, original: type[torch.nn.Module]) -> dict[str, Any]:
        taken, inputs = parameters_taken(original.forward), cls._inputs_of(original.forward)
        names = tuple(each.name for each in taken if each.kind != each.VAR_KEYWORD)
        defaults = {x.name: x.default for x in taken if x.default is not inspect.Parameter.empty}
        takes_more, imports_kernels = len(names) < len(taken), cls.IMPORTS_KERNELS

        def forward(self: Flagged, /, *args: Any, **kwargs: Any) -> Any:
            if given := bound(names, takes_more, args, kwargs, defaults):
                values = [given[name] for name in inputs]
                if _are_ordinary(values) and (parts := self._parts()):
                    found = self._run(parts, given, *values)
                    if found is not None:
                        return found
                if imports_kernels and (changed := kernel_flags.turned_off(given)):
                    return original.forward(self, **{**given, **changed})
            return original.forward(self, *args, **kwargs)

        members = {"forward": imitating(forward, original.forward)}
        return members | {"_inputs": inputs, "_defaults": defaults}

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        """Inputs for a trial."""
        raise NotImplementedError

    def _trials(self, parts: Parts) -> list[Given]:
        """With the defaults, and with each switch that changes what is computed or written."""
        usual = self._defaults | dict(zip(self._inputs, self._examples(parts), strict=False))
        switches = ("inplace_safe", "transpose_bias", "_mask_trans")
        return [usual, *(usual | {name: not usual[name]} for name in switches if name in usual)]

    def _try(self, parts: Parts, given: Given) -> Any:
        return self._run(parts, given, *[given[name] for name in self._inputs])


def is_fast_inference(x: Tensor) -> bool:
    """Whether no gradient is needed, and our matrix products beat cuBLAS's: on Hopper alone."""
    if torch.is_grad_enabled() or in_forward_mode():
        return False
    return not x.is_cuda or policy.builds("matmul", x.get_device()) is not None


def width_of(layer: torch.nn.Module) -> int:
    """The channels of its input, which its first parameter reads."""
    return next(layer.parameters()).shape[-1]


def drops_out(parts: Parts) -> bool:
    for each in parts.sublayers.values():
        if type(each) is torch.nn.Dropout and each.training and each.p:
            return True
    return False


def _are_ordinary(values: list[Any]) -> bool:
    """Not torch.fx's proxies, and not tensors that bring their own ops, such as sharded ones."""
    for each in values:
        if type(each) is not Tensor and (is_subclass(each) or isinstance(each, torch.fx.Proxy)):
            return False
    return True
