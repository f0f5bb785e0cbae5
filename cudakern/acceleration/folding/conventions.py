"""The calling convention of each model's TriMul layer. A layer gets the one with its signature.

A flag that chooses a kernel matters only where it changes the model's result, or whether that is
written to `z`. Chunk sizes never do. `super().forward` is the model's own.
"""

from typing import Any

import torch
from torch import Tensor

from cudakern.acceleration.folding import layouts
from cudakern.acceleration.folding.accelerated import Accelerated
from cudakern.acceleration.folding.overwrite import update_in_place
from cudakern.dispatch import autocast
from cudakern.ops.trimul.masks import expanded_for
from cudakern.ops.trimul.op import update


class _OpenFoldFamily(Accelerated):
    LAYOUTS = (layouts.SEPARATE, layouts.FUSED)

    _outgoing: bool

    @property
    def _direction(self) -> str:
        return "outgoing" if self._outgoing else "incoming"

    def _update(
        self, parts: layouts.Parts, z: Tensor, mask: Tensor | None, inplace: bool, add: bool
    ) -> Tensor:
        """Computes what the model's PyTorch code does, in the same dtype."""
        if inplace and (add or self._layout == layouts.SEPARATE):
            return update_in_place(z, mask, parts, self._direction, add)
        y = update(expanded_for(z, mask), mask, parts.weights, self._direction, parts.eps)
        # These layers follow their input's dtype, which an fp32 mask widens from the product on.
        p_out = parts.p_out_weight
        is_widened = mask is not None and y.dtype != mask.dtype == p_out.dtype == torch.float32
        if is_widened and y.element_size() == 2 and not (inplace or autocast.dtype_for(z)):
            return y.float()
        return y

    def _as_cuequivariance(self, parts: layouts.Parts, z: Tensor, mask: Tensor | None) -> Tensor:
        return update(z, mask, parts.weights, self._direction, parts.eps)

    def _rescales(self, inplace: bool) -> bool:
        """Whether the model's PyTorch code would divide a and b by their standard deviations.

        OpenFold's and Protenix's does, under CUDA's fp16 autocast. That changes the result wherever
        the variance of t is near eps, and the op has no such step.
        """
        return (
            self._calls_std
            and not inplace
            and torch.is_autocast_enabled("cuda")
            and torch.get_autocast_dtype("cuda") == torch.float16
        )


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
        if (parts := self._parts()) and not self._rescales(inplace_safe):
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
            if use_cuequivariance_multiplicative_update and not inplace_safe:
                return self._as_cuequivariance(parts, z, mask)
            if not self._rescales(inplace_safe):
                return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        flags = inplace_safe, use_cuequivariance_multiplicative_update, _add_with_inplace
        return super().forward(z, mask, *flags, _inplace_chunk_size)


class OpenFold3(_OpenFoldFamily):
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
            if use_cueq_triangle_kernels:  # the bare update, whatever the other flags say
                return self._as_cuequivariance(parts, z, mask)
            if use_triton_triangle_kernels and inplace_safe:  # then the fused form writes z too
                return update_in_place(z, mask, parts, self._direction, _add_with_inplace)
            return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        flags = inplace_safe, use_cueq_triangle_kernels, use_triton_triangle_kernels
        return super().forward(z, mask, *flags, _add_with_inplace, _inplace_chunk_size)


class OpenFold3WithoutTriton(_OpenFoldFamily):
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
            if use_cueq_triangle_kernels:
                return self._as_cuequivariance(parts, z, mask)
            return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        flags = inplace_safe, use_cueq_triangle_kernels, _add_with_inplace, _inplace_chunk_size
        return super().forward(z, mask, *flags)


class Protenix(_OpenFoldFamily):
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
            p_out = parts.p_out_weight
            # Protenix takes cuEquivariance only where C = H, and then leaves z as it is.
            if triangle_multiplicative == "cuequivariance" and p_out.shape[0] == p_out.shape[1]:
                if inplace_safe and _add_with_inplace:
                    return update_in_place(z, mask, parts, self._direction, True, must_write=False)
                return self._as_cuequivariance(parts, z, mask)
            if not self._rescales(inplace_safe):
                return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        flags = inplace_safe, _add_with_inplace, _inplace_chunk_size, triangle_multiplicative
        return super().forward(z, mask, *flags)


class Boltz(Accelerated):
    LAYOUTS = (layouts.BOLTZ,)

    def forward(self, x: Tensor, mask: Tensor, use_kernels: bool = False) -> Any:
        if parts := self._parts():
            x = x if use_kernels else expanded_for(x, mask)
            return update(x, mask, parts.weights, self._named_direction, parts.eps)
        return super().forward(x, mask, use_kernels)


class BoltzWithoutKernels(Accelerated):
    LAYOUTS = (layouts.BOLTZ,)

    def forward(self, x: Tensor, mask: Tensor) -> Any:
        if parts := self._parts():
            x = expanded_for(x, mask)
            return update(x, mask, parts.weights, self._named_direction, parts.eps)
        return super().forward(x, mask)


class EsmFold2(Accelerated):
    LAYOUTS = (layouts.BUNDLED,)

    flow: str

    def forward(self, pair_grid: Tensor, visibility: Tensor | None = None) -> Any:
        if parts := self._parts():
            pair_grid = expanded_for(pair_grid, visibility)
            return update(pair_grid, visibility, parts.weights, self.flow, parts.eps)
        return super().forward(pair_grid, visibility)


CONVENTIONS: tuple[type[Accelerated], ...] = (
    *(OpenFold, OpenFoldWithKernels, OpenFold3, OpenFold3WithoutTriton, Protenix),
    *(Boltz, BoltzWithoutKernels, EsmFold2),
)
