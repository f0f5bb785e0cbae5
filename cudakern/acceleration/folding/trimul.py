"""The calling convention of each model's TriMul layer. A layer gets the one with its signature.

A flag that chooses a kernel matters only where it changes the model's result, or whether that is
written to `z`. Chunk sizes never do. `super().forward` is the model's own, which is
not asked for cuEquivariance unless that is installed.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern.acceleration.folding.accelerated import Accelerated, parameters_taken, trial_pairs
from cudakern.acceleration.folding.kernel_flags import CUEQUIVARIANCE, is_installed
from cudakern.acceleration.folding.layouts import Parts, customised
from cudakern.acceleration.folding.overwrite import update_in_place
from cudakern.compat import children_of
from cudakern.dispatch import autocast
from cudakern.nn.bypass import may_bypass
from cudakern.ops.trimul.call import PARAMETER_NAMES
from cudakern.ops.trimul.masks import expanded_for
from cudakern.ops.trimul.op import update

_SHARED = ("layer_norm_out", "linear_z", "linear_g")
_SEPARATE = ("layer_norm_in", "linear_a_p", "linear_a_g", *_SHARED, "linear_b_p", "linear_b_g")
_FUSED = ("layer_norm_in", "linear_ab_p", "linear_ab_g", *_SHARED)
_BOLTZ = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
_BUNDLED = ("norm_start", "proj_bundle", "norm_mix", "proj_emit", "proj_gate")
"""`proj_bundle` holds p_in over g_in."""

_P_OUT = PARAMETER_NAMES.index("p_out_weight")


class AnyTrimul(Accelerated):
    NAMED = r"tri(angle|angular)?_?mul"

    # Set by `accelerated_class`.
    _named_direction: ClassVar[str]
    _calls_std: ClassVar[bool]

    @classmethod
    def _takes(cls, forward: Callable[..., Any]) -> bool:
        ours, theirs = (
            [(each.name, each.default) for each in parameters_taken(function)]
            for function in (cls.forward, forward)
        )
        return ours == theirs

    @classmethod
    def _members(cls, original: type[torch.nn.Module]) -> dict[str, Any]:
        is_incoming = any("Incoming" in base.__name__ for base in original.__mro__)
        return {
            "_named_direction": "incoming" if is_incoming else "outgoing",
            "_calls_std": "std" in original.forward.__code__.co_names,
        }

    def _trials(self, parts: Parts) -> list[dict[str, Any]]:
        names = [each.name for each in parameters_taken(type(self).forward)]
        return [dict(zip(names, trial_pairs(parts.weights[2].shape[1]), strict=False))]

    def _read(self) -> Parts | str:
        if isinstance(parts := super()._read(), str):
            return parts
        sigmoid = children_of(self).get("sigmoid")  # not in the layouts, which pickles hold
        if sigmoid is not None and not may_bypass(sigmoid):
            return customised("sigmoid", sigmoid)
        layout, weights = type(self)._layout, parts.weights
        is_bundled = len(layout) == len(_BUNDLED)
        if parts.sublayers[layout[2 if is_bundled else 3]].eps != parts.eps:
            return "its two norms differ in eps"
        if is_bundled:
            p_in, g_in = weights[2].chunk(2)
            p_bias, g_bias = (None, None) if weights[3] is None else weights[3].chunk(2)
            weights[2:4] = p_in, p_bias, g_in, g_bias
        if len(layout) != len(_SEPARATE):
            weights += None, None, None, None
        return parts

    @property
    def _direction(self) -> str:
        return self._named_direction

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


def widens(z: Tensor, mask: Tensor | None, parts: Parts) -> bool:
    """Outside autocast, layers of fp32 weights follow a 16-bit `z` until an fp32 mask widens it."""
    if z.element_size() != 2 or mask is None:
        return False
    return mask.dtype == parts.weights[_P_OUT].dtype == torch.float32 and not autocast.dtype_for(z)


def takes_cuequivariance(choice: object, parts: Parts) -> bool:
    """Protenix does so only where C = H, and then leaves z as it is."""
    rows, columns = parts.weights[_P_OUT].shape
    return bool(choice == "cuequivariance" and rows == columns)


class _OpenFoldFamily(AnyTrimul):
    LAYOUTS = (_SEPARATE, _FUSED)

    _outgoing: bool

    @property
    def _direction(self) -> str:
        return "outgoing" if self._outgoing else "incoming"

    def _update(
        self, parts: Parts, z: Tensor, mask: Tensor | None, inplace: bool, add: bool
    ) -> Tensor:
        """Computes what the model's PyTorch code does, in the same dtype."""
        if inplace and (add or self._layout == _SEPARATE):
            return update_in_place(z, mask, parts, self._direction, add)
        y = update(expanded_for(z, mask), mask, parts.weights, self._direction, parts.eps)
        return y.float() if not inplace and widens(z, mask, parts) else y

    def _as_cuequivariance(self, parts: Parts, z: Tensor, mask: Tensor | None) -> Tensor:
        return update(z, mask, parts.weights, self._direction, parts.eps)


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
        use_kernel = use_cuequivariance_multiplicative_update and is_installed(CUEQUIVARIANCE)
        flags = inplace_safe, use_kernel, _add_with_inplace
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
        if use_cueq_triangle_kernels and not is_installed(CUEQUIVARIANCE):
            return super().forward(z, mask)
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
        if use_cueq_triangle_kernels and not is_installed(CUEQUIVARIANCE):
            return super().forward(z, mask)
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
            if takes_cuequivariance(triangle_multiplicative, parts):
                if inplace_safe and _add_with_inplace:
                    return update_in_place(z, mask, parts, self._direction, True, must_write=False)
                return self._as_cuequivariance(parts, z, mask)
            if not self._rescales(inplace_safe):
                return self._update(parts, z, mask, inplace_safe, _add_with_inplace)
        if triangle_multiplicative == "cuequivariance" and not is_installed(CUEQUIVARIANCE):
            z, triangle_multiplicative = z.clone() if inplace_safe else z, "torch"
        flags = inplace_safe, _add_with_inplace, _inplace_chunk_size, triangle_multiplicative
        return super().forward(z, mask, *flags)


class Boltz(AnyTrimul):
    LAYOUTS = (_BOLTZ,)

    def forward(self, x: Tensor, mask: Tensor, use_kernels: bool = False) -> Any:
        if parts := self._parts():
            x = x if use_kernels else expanded_for(x, mask)
            return update(x, mask, parts.weights, self._direction, parts.eps)
        return super().forward(x, mask, use_kernels and is_installed(CUEQUIVARIANCE))


class BoltzWithoutKernels(AnyTrimul):
    LAYOUTS = (_BOLTZ,)

    def forward(self, x: Tensor, mask: Tensor) -> Any:
        if parts := self._parts():
            x = expanded_for(x, mask)
            return update(x, mask, parts.weights, self._direction, parts.eps)
        return super().forward(x, mask)


class EsmFold2(AnyTrimul):
    LAYOUTS = (_BUNDLED,)

    flow: str

    @property
    def _direction(self) -> str:
        return self.flow

    def forward(self, pair_grid: Tensor, visibility: Tensor | None = None) -> Any:
        if parts := self._parts():
            pair_grid = expanded_for(pair_grid, visibility)
            return update(pair_grid, visibility, parts.weights, self.flow, parts.eps)
        return super().forward(pair_grid, visibility)


TRIMULS: tuple[type[Accelerated], ...] = (
    *(OpenFold, OpenFoldWithKernels, OpenFold3, OpenFold3WithoutTriton, Protenix),
    *(Boltz, BoltzWithoutKernels, EsmFold2),
)
