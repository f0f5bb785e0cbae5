"""Each model's way of calling its layer. A layer takes the convention that has its signature.

Chunk sizes and choices of kernel are accepted and ignored. `super().forward` is the model's own.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern.nn.folding import layouts
from cudakern.nn.folding.accelerated import Accelerated
from cudakern.nn.folding.overwrite import update_over
from cudakern.ops.trimul.op import update


class _OpenFoldFamily(Accelerated):
    LAYOUTS = (layouts.APART, layouts.FUSED)
    CALLERS_READ_Z: ClassVar[bool] = True
    """Whether a caller drops an in-place call's result, as OpenFold's template stack does."""

    _outgoing: bool

    def _update(
        self, parts: layouts.Parts, z: Tensor, mask: Tensor | None, inplace: bool, add: bool
    ) -> Tensor:
        weights, eps = parts
        direction = "outgoing" if self._outgoing else "incoming"
        if inplace and (add or self._layout == layouts.APART):
            return update_over(z, mask, weights, direction, eps, bool(add), self.CALLERS_READ_Z)
        y = update(z, mask, weights, direction, eps)
        # These layers follow their input's dtype, which an fp32 mask widens from the product on.
        p_out: Any = weights[8]
        is_widened = mask is not None and y.dtype != mask.dtype == p_out.dtype == torch.float32
        if is_widened and y.element_size() == 2 and not (inplace or _is_autocast(z)):
            return y.float()
        return y


class OpenFold(_OpenFoldFamily):
    """Also ESMFold's, in transformers."""

    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> Any:
        if parts := self._parts():
            return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        return super().forward(z, mask, inplace_safe, _add_with_inplace, _inplace_chunk_size)


class OpenFoldWithKernels(_OpenFoldFamily):
    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        use_cuequivariance_multiplicative_update: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> Any:
        if parts := self._parts():
            return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        flags = inplace_safe, use_cuequivariance_multiplicative_update, _add_with_inplace
        return super().forward(z, mask, *flags, _inplace_chunk_size)


class OpenFold3(_OpenFoldFamily):
    CALLERS_READ_Z = False

    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        use_cueq_triangle_kernels: bool = False,
        use_triton_triangle_kernels: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> Any:
        if parts := self._parts():
            # With that kernel the model returns the bare update, whatever the other flags say.
            inplace = inplace_safe and not use_cueq_triangle_kernels
            return self._update(parts, z, mask, inplace, _add_with_inplace)
        flags = inplace_safe, use_cueq_triangle_kernels, use_triton_triangle_kernels
        return super().forward(z, mask, *flags, _add_with_inplace, _inplace_chunk_size)


class OpenFold3WithoutTriton(_OpenFoldFamily):
    CALLERS_READ_Z = False

    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        use_cueq_triangle_kernels: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> Any:
        if parts := self._parts():
            inplace = inplace_safe and not use_cueq_triangle_kernels
            return self._update(parts, z, mask, inplace, _add_with_inplace)
        flags = inplace_safe, use_cueq_triangle_kernels, _add_with_inplace, _inplace_chunk_size
        return super().forward(z, mask, *flags)


class Protenix(_OpenFoldFamily):
    CALLERS_READ_Z = False

    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
        triangle_multiplicative: str = "torch",
    ) -> Any:
        if parts := self._parts():
            return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        flags = inplace_safe, _add_with_inplace, _inplace_chunk_size, triangle_multiplicative
        return super().forward(z, mask, *flags)


class Boltz(Accelerated):
    LAYOUTS = (layouts.BOLTZ,)

    def forward(self, x: Tensor, mask: Tensor, use_kernels: bool = False) -> Any:
        if parts := self._parts():
            return update(x, mask, parts.weights, self._named_direction, parts.eps)
        return super().forward(x, mask, use_kernels)


class BoltzWithoutKernels(Accelerated):
    LAYOUTS = (layouts.BOLTZ,)

    def forward(self, x: Tensor, mask: Tensor) -> Any:
        if parts := self._parts():
            return update(x, mask, parts.weights, self._named_direction, parts.eps)
        return super().forward(x, mask)


class EsmFold2(Accelerated):
    LAYOUTS = (layouts.BUNDLED,)

    flow: str

    def forward(self, pair_grid: Tensor, visibility: Tensor | None = None) -> Any:
        if parts := self._parts():
            return update(pair_grid, visibility, parts.weights, self.flow, parts.eps)
        return super().forward(pair_grid, visibility)


CONVENTIONS: tuple[type[Accelerated], ...] = (
    *(OpenFold, OpenFoldWithKernels, OpenFold3, OpenFold3WithoutTriton, Protenix),
    *(Boltz, BoltzWithoutKernels, EsmFold2),
)


def _is_autocast(z: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if z.is_cuda else "cpu")
