"""What the layers of a folding model share: parameters named as their op's arguments."""

from typing import ClassVar

import torch
from torch import Tensor

from cudakern.compat import member
from cudakern.ops.pairwise.checks import Shapes

Device = torch.device | str | int | None


class PairwiseLayer(torch.nn.Module):
    PARAMETERS: ClassVar[tuple[str, ...]]
    """In the op's order. A bias follows its weight."""
    SETTINGS: ClassVar[tuple[tuple[str, ...], tuple[str, ...]]]
    """The attributes that `repr` gives by position, and those that it gives by name."""

    def reset_parameters(self) -> None:
        """Initialise as `torch.nn.LayerNorm` and `torch.nn.Linear` do."""
        for name, values in zip(self.PARAMETERS, self._weights(), strict=True):
            if values is None:
                continue
            if "norm" in name:
                torch.nn.init.constant_(values, float(name.endswith("weight")))
                continue
            if values.dim() == 2:
                bound = values.shape[1] ** -0.5
            torch.nn.init.uniform_(values, -bound, bound)

    def extra_repr(self) -> str:
        by_position, by_name = self.SETTINGS
        named = (f"{name}={getattr(self, name)!r}" for name in by_name)
        return ", ".join([*(repr(getattr(self, name)) for name in by_position), *named])

    def _check_sizes(self, **sizes: object) -> None:
        for name, size in sizes.items():
            if not isinstance(size, int) or isinstance(size, bool):
                raise TypeError(f"{type(self).__name__}: {name} is {size!r}; it must be an int")
            if size < 1:
                raise ValueError(f"{type(self).__name__}: {name} is {size}; it must be 1 or more")

    def _make_parameters(
        self, shapes: Shapes, bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        """Those without a shape are None, and so are the projections' biases without `bias`."""
        for name in self.PARAMETERS:
            parameter = None
            if name in shapes and (bias or "norm" in name or name.endswith("weight")):
                values = torch.empty(shapes[name], device=device, dtype=dtype)
                parameter = torch.nn.Parameter(values)
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def _weights(self) -> list[Tensor | None]:
        return [member(self, name) for name in type(self).PARAMETERS]
