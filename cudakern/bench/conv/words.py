"""What the texts of convolutions, norms and pools share: sizes, then options in any order."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "tf32": torch.float, "fp32": torch.float}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

STORAGE_GRAMMAR = f"[,{'|'.join(_DTYPES)}][,nchw]"


class Storage(NamedTuple):
    precision: str
    channels_last: bool

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def empty(self, shape: Sequence[int], device: str | torch.device) -> Tensor:
        layout = _CHANNELS_LAST[len(shape)] if self.channels_last else torch.contiguous_format
        return torch.empty(shape, dtype=self.dtype, device=device, memory_format=layout)

    def normal(self, shape: Sequence[int], device: str, std: float = 1) -> Tensor:
        return self.empty(shape, device).normal_(0, std)


class Words:
    """A text's words between commas. Each method takes some, and `finish` refuses the rest."""

    def __init__(self, text: str, grammar: str) -> None:
        self.label = text.lower().replace(" ", "")
        self._text, self._grammar = text, grammar
        self._left = self.label.partition(":")[2].split(",")

    def error(self, reason: str) -> ValueError:
        return ValueError(f"{self._text!r} is not a shape: {reason}; write {self._grammar}")

    def word(self) -> str:
        """The next one, or nothing."""
        return self._left.pop(0) if self._left else ""

    def sizes(self, name: str, counts: Collection[int], separator: str = "x") -> tuple[int, ...]:
        """The next word, which is one of these `counts` of numbers."""
        return self._numbers(name, self.word(), counts, separator, least=1)

    def along(self, name: str, dims: int) -> tuple[int, ...]:
        """The next word: a number for each dimension, or one for them all."""
        return (self.sizes(name, {1, dims}) * dims)[:dims]

    def option(self, name: str, default: Sequence[int], least: int = 1) -> tuple[int, ...]:
        """Like `along`, but anywhere, and after the name's first letter, as in s2 or p1x0."""
        word = self.one_of([each for each in self._left if re.match(f"{name[0]}[0-9]", each)])
        if word is None:
            return tuple(default)
        dims = len(default)
        return (self._numbers(name, word[1:], {1, dims}, "x", least) * dims)[:dims]

    def one_of(self, known: Collection[str | None]) -> str | None:
        found = [word for word in self._left if word in known]
        if len(found) > 1:
            raise self.error(f"it has both {found[0]} and {found[1]}")
        self._left = [word for word in self._left if word not in found]
        return found[0] if found else None

    def flag(self, name: str) -> bool:
        return self.one_of([name]) is not None

    def storage(self, dims: int) -> Storage:
        """The defaults are bf16 and channels-last, a layout that PyTorch does not have in 1-D."""
        return Storage(self.one_of(_DTYPES) or "bf16", not self.flag("nchw") and dims > 1)

    def finish(self) -> None:
        if self._left:
            raise self.error(f"{self._left[0]!r} is no option")

    def _numbers(
        self, name: str, word: str, counts: Collection[int], separator: str, least: int
    ) -> tuple[int, ...]:
        parts = word.split(separator)
        if len(parts) in counts and all(re.fullmatch("[0-9]{1,9}", each) for each in parts):
            numbers = tuple(map(int, parts))
            if min(numbers) >= least:
                return numbers
        many = " or ".join(map(str, sorted(counts)))
        raise self.error(f"the {name} must be {many} numbers from {least} up, not {word!r}")
