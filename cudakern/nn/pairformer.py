"""AlphaFold 3's Pairformer block."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.dispatch import checks
from cudakern.nn.pairwise import Device, PairwiseLayer
from cudakern.nn.single_attention import biased_attention
from cudakern.nn.transition import Transition
from cudakern.nn.triangle_attention import TriangleAttention
from cudakern.nn.trimul import TriangleMultiplication
from cudakern.ops.attention.pair_bias import PAIR_BIAS
from cudakern.ops.pairwise.checks import Shapes, with_biases

_NAME = "PairformerBlock"
_ROWS, _COLUMNS = -3, -2


def _attention_shapes(width: int, single_width: int, heads: int) -> Shapes:
    """The single track's norm, and then in the order of `single_attention`."""
    projections = dict.fromkeys(("gate", "out", "q", "k", "v"), (single_width, single_width))
    norms = {"single_norm": (single_width,), "pair_norm": (width,)}
    return with_biases(**norms, bias=(heads, width), **projections)


def _sharded() -> Any:
    return importlib.import_module("cudakern.ops.pairwise.sharded.block")  # it is slow


class PairformerBlock(PairwiseLayer):
    """Two triangle multiplications, two triangle attentions and a transition, each added to `z`.

    With a `single_width`, attention with a bias from `z` and a transition are then added to `s`.
    The block's own parameters are that attention's.
    """

    PARAMETERS = tuple(_attention_shapes(1, 1, 1))
    SETTINGS = ("width", "single_width"), ("single_heads", "dropout")

    def __init__(
        self,
        width: int = 128,
        single_width: int | None = None,
        *,
        hidden_width: int | None = None,
        heads: int = 4,
        head_width: int = 32,
        single_heads: int = 16,
        expansion: int = 4,
        dropout: float = 0.25,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._check_sizes(width=width, single_heads=single_heads, expansion=expansion)
        if not isinstance(dropout, (int, float)) or not 0 <= dropout <= 1:
            raise ValueError(f"{_NAME}: dropout is {dropout!r}; it must be from 0 to 1")
        self.width, self.single_width, self.single_heads = width, single_width, single_heads
        self.dropout, self.eps = dropout, eps
        options: dict[str, Any] = {"eps": eps, "device": device, "dtype": dtype}
        self.tri_mul_out = TriangleMultiplication(width, hidden_width, "outgoing", **options)
        self.tri_mul_in = TriangleMultiplication(width, hidden_width, "incoming", **options)
        self.tri_att_start = TriangleAttention(width, heads, head_width, "starting", **options)
        self.tri_att_end = TriangleAttention(width, heads, head_width, "ending", **options)
        self.pair_transition = Transition(width, expansion * width, **options)
        shapes: Shapes = {}
        if single_width is not None:
            self._check_sizes(single_width=single_width)
            if single_width % single_heads:
                raise ValueError(
                    f"{_NAME}: single_width is {single_width}; it must be a multiple of "
                    f"single_heads, {single_heads}"
                )
            self.single_transition = Transition(single_width, expansion * single_width, **options)
            shapes = _attention_shapes(width, single_width, single_heads)
            for name in ("bias", "gate", "out", "k", "v"):
                del shapes[f"{name}_bias"]
        self._make_parameters(shapes, True, device, dtype)

    def forward(
        self,
        s: Tensor | None,
        z: Tensor,
        mask: Tensor | None = None,
        pair_mask: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        """The new `s` [..., N, single_width] and `z` [..., N, N, width].

        `mask` [..., N] and `pair_mask` [..., N, N] are zero at padding. A block without a single
        track returns `s` as it is.
        """
        if self.single_width is not None:
            self._check_single(s, z, mask)
        for layer in (self.tri_mul_out, self.tri_mul_in, self.tri_att_start):
            z = self._add(layer, z, pair_mask, _ROWS)
        z = self._add(self.tri_att_end, z, pair_mask, _COLUMNS)
        z = self.pair_transition(z, residual=True)
        if s is None or self.single_width is None:
            return s, z
        weights, eps = self._weights(), float(self.eps)
        affine = [each if each is None else each.to(s.dtype) for each in weights[:2]]
        normal = F.layer_norm(s, (self.single_width,), affine[0], affine[1], eps)
        arguments = z, *weights[2:6], eps, None
        if checks.is_dtensor(z):
            bias = _sharded().whole_bias(*arguments)
        else:
            bias = PAIR_BIAS.call(*arguments)
        s = biased_attention(normal, bias, mask, weights[6:], s)
        return self.single_transition(s, residual=True), z

    def _add(self, layer: torch.nn.Module, z: Tensor, mask: Tensor | None, shared: int) -> Any:
        """In training, one dropout mask serves the whole of the dimension `shared`."""
        if not (self.training and self.dropout):
            return layer(z, mask, residual=True)
        checks.typed_tensor(_NAME, "z", z, checks.FLOATS)
        shape = [1 if dim == shared else size for dim, size in enumerate(z.shape, -z.dim())]
        kept = F.dropout(torch.ones(shape, dtype=z.dtype, device=z.device), self.dropout)
        if checks.is_dtensor(z):
            _sharded().share(kept, z)
        return layer(z, mask, residual=True, dropout_mask=kept)

    def _check_single(self, s: Any, z: Tensor, mask: Tensor | None) -> None:
        for name, tensor in (("s", s), ("z", z)):
            checks.typed_tensor(_NAME, name, tensor, checks.FLOATS)
        if tuple(s.shape) != (shape := (*z.shape[:-2], self.single_width)):
            raise ValueError(
                f"{_NAME}: s has shape {tuple(s.shape)}; with a z of shape {tuple(z.shape)} it "
                f"must be {shape}"
            )
        if mask is not None:
            checks.broadcasts(_NAME, "mask", mask, s.shape[:-1])
