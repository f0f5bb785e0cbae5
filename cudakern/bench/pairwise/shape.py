"""Parses the description of a call, and gives its inputs and its minimum work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern.bench.case import Stage
from cudakern.bench.precisions import SETTINGS
from cudakern.bench.words import Words

Tensors = dict[str, Any]
"""By the op's names for them. The first is its input."""


class _Kind(NamedTuple):
    sizes: dict[str, int]
    """The defaults of those that it has: channels, heads, a head's dimension, the expansion."""
    flags: tuple[str, ...]


_UPDATE = "residual", "inplace"
_TRAINING = "train", "frozen"
_KINDS = {
    "attention": _Kind(
        {"h": 4, "d": 32}, ("nomask", "padded", "strided", "bias16", "train", "cueq")
    ),
    "attention-layer": _Kind(
        {"c": 128, "h": 4, "d": 32}, ("nomask", "padded", "ending", *_UPDATE, *_TRAINING, "cueq")
    ),
    "transition": _Kind({"c": 128, "e": 4}, ("relu", *_UPDATE, *_TRAINING)),
    "pair-bias": _Kind({"c": 128, "h": 16}, _TRAINING),
}
GRAMMARS = {
    name: f"{name}:N"
    + "".join(f"[,{letter}{size}]" for letter, size in kind.sizes.items())
    + "".join(f"[,{word}]" for word in ("|".join(SETTINGS), *kind.flags))
    for name, kind in _KINDS.items()
}

_FLOPS_PER_EXPONENTIAL = 210
"""What Hopper's tensor cores do in the time of one, at 16 for each SM and cycle."""


@dataclass(frozen=True)
class Shape:
    label: str
    kind: str
    n: int
    setting: str
    flags: frozenset[str]
    c: int = 0
    h: int = 0
    d: int = 0
    e: int = 0

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Read text such as "attention-layer:701,c64,d16,ending,autocast".

        The default mask has random holes; "padded" hides the last quarter of the residues instead.
        The core's bias is fp32 unless "bias16", and "strided" gives it the models' strides.
        "relu" is a transition with no gate, and "cueq" puts cuEquivariance's core in the peer.
        "train" adds the backward pass, which with "frozen" gives only the input's gradient.
        """
        name = text.lower().partition(":")[0]
        kind, words = _KINDS[name], Words(text, GRAMMARS[name])
        (n,) = words.sizes("length", {1})
        sizes = {letter: words.option(letter, [size])[0] for letter, size in kind.sizes.items()}
        setting = words.one_of(SETTINGS) or "bf16"
        flags = frozenset(filter(words.flag, kind.flags))
        words.finish()
        if ("train" in flags and "inplace" in flags) or (
            "frozen" in flags and "train" not in flags
        ):
            raise words.error('"frozen" needs "train", and "inplace" has no gradient')
        return cls(words.label, name, n, setting, flags, **sizes)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of our call that differ from their defaults."""
        options: dict[str, Any] = dict.fromkeys(self.flags & {*_UPDATE}, True)
        options |= {"node": "ending"} if "ending" in self.flags else {}
        return options | ({"activation": "relu"} if "relu" in self.flags else {})

    @property
    def stages(self) -> tuple[Stage, ...]:
        """At the 16-bit rate, with three products for each of exact fp32's."""
        pairs, c, hidden = self.n**2, self.c, self.h * self.d
        size, terms = SETTINGS[self.setting][0].itemsize, 3 if self.setting == "fp32" else 1
        narrow = 2 if self.setting == "autocast" else size
        x, y = pairs * c * size, pairs * c * (size if self.flags & {*_UPDATE} else narrow)
        if self.kind == "pair-bias":
            return (Stage(2 * terms * pairs * c * self.h, x + pairs * self.h * narrow),)
        if self.kind == "transition":
            products = 2 if "relu" in self.flags else 3
            return (Stage(2 * terms * products * pairs * self.e * c**2, x + y),)
        flops = pairs * self.n * self.h * max(4 * terms * self.d, _FLOPS_PER_EXPONENTIAL)
        if self.kind == "attention":
            return (Stage(flops, pairs * hidden * (3 * size + narrow)),)
        plane, product = pairs * hidden * (4 if terms > 1 else 2), 2 * terms * pairs * c * hidden
        last = Stage(2 * product, plane + x + y)
        return Stage(3 * product, x + 3 * plane), Stage(flops, 4 * plane), last

    def make_upstream(self, x: Tensor) -> Tensor:
        """A gradient of the result."""
        is_narrowed = self.setting == "autocast" and "residual" not in self.flags
        shape = (1, self.h, *x.shape[1:3]) if self.kind == "pair-bias" else x.shape
        return torch.randn(shape, dtype=torch.bfloat16 if is_narrowed else x.dtype, device=x.device)

    def make_tensors(self, device: str) -> Tensors:
        (dtype, weight_dtype), n, c, hidden = (
            SETTINGS[self.setting],
            self.n,
            self.c,
            self.h * self.d,
        )

        def normal(*shape: int, dtype: torch.dtype = weight_dtype, std: float = 1) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).normal_(0, std)

        def weights(rows: int, columns: int, *names: str) -> Tensors:
            return {name: normal(rows, columns, std=columns**-0.5) for name in names}

        if self.kind == "attention":
            is_strided, mask = "strided" in self.flags, self._mask(device)
            bias_dtype = dtype if "bias16" in self.flags else torch.float32
            tensors: Tensors = {
                name: normal(1, n, n, self.h, self.d, dtype=dtype).transpose(2, 3) for name in "qkv"
            }
            tensors["bias"] = normal(1, 1, n, n, self.h, dtype=bias_dtype).movedim(-1, 2)
            tensors = {name: x if is_strided else x.contiguous() for name, x in tensors.items()}
            return tensors | {"mask": None if mask is None else mask[:, :, None, None]}
        tensors = {"x": normal(1, n, n, c, dtype=dtype)}
        tensors |= {"norm_weight": 1 + normal(c, std=0.2), "norm_bias": normal(c, std=0.2)}
        if self.kind == "pair-bias":
            return tensors | weights(self.h, c, "weight")
        if self.kind == "transition":
            names = ["up_weight", "gate_weight"][: 1 if "relu" in self.flags else 2]
            return tensors | weights(self.e * c, c, *names) | weights(c, self.e * c, "down_weight")
        tensors |= weights(hidden, c, "q_weight", "k_weight", "v_weight", "gate_weight")
        tensors |= weights(self.h, c, "bias_weight") | weights(c, hidden, "out_weight")
        return tensors | {"mask": self._mask(device)}

    def _mask(self, device: str) -> Tensor | None:
        if "padded" in self.flags:
            is_residue = torch.arange(self.n, device=device) < self.n - self.n // 4
            return (is_residue[:, None] & is_residue)[None]
        return (
            None if "nomask" in self.flags else torch.rand(1, self.n, self.n, device=device) < 0.9
        )
