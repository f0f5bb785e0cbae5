"""Boltz's confidence module, which runs while the model still holds all that the trunk made.

A prediction's memory peaks there, and little of its time goes there. So its blocks work in place,
and its embeddings of pair features go by parts.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from cudakern import compat
from cudakern.acceleration.binding import imitating
from cudakern.acceleration.folding import overwrite, ownership
from cudakern.acceleration.folding.accelerated import RESIDUES, Wrapper
from cudakern.acceleration.folding.flagged import Flagged, Given
from cudakern.acceleration.folding.layouts import Layout, Parts

Features = Mapping[str, Tensor]


class BoltzConfidence(Wrapper):
    NAMED, METHOD = "ConfidenceModule", "forward"
    CHILDREN = ("confidence_heads", "pairformer_stack")

    @classmethod
    def _wrapped(cls, original: type[torch.nn.Module]) -> Callable[..., Any]:
        def forward(self: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch.is_grad_enabled():
                return original.forward(self, *args, **kwargs)
            stack = compat.children_of(self)["pairformer_stack"]
            with overwrite.saving_memory(), ownership.within(stack):
                return original.forward(self, *args, **kwargs)

        return imitating(forward, original.forward)


class _PairEmbedding(Flagged):
    """A pair's result depends on its two tokens alone, and takes four pair tensors to make.

    So the model's own code runs on each two thirds of the tokens, which is 4/9 of the pairs.
    """

    LAYOUTS: ClassVar[tuple[Layout, ...]] = ((),)
    INPUTS = ("feats",)
    FEATURES: ClassVar[tuple[str, ...]]
    """Those that it may read: each is [B, N], or else [B, N, N, ...]."""

    @classmethod
    def _layout_of(cls, module: torch.nn.Module) -> Layout | None:
        has_layers = compat.children_of(module).keys() == {*cls.CALLED}
        return super()._layout_of(module) if has_layers else None

    def _run(self, parts: Parts, given: Given, features: Features) -> Any:
        if torch.compiler.is_compiling() or not overwrite.is_saving_memory():
            return None
        if any(map(compat.is_customised, [*self.modules()][1:])):  # a hook would run thrice
            return None
        try:
            return None if self._couples_pairs(features) else self._by_parts(features)
        except (RuntimeError, IndexError):  # it read a further feature, which still has all tokens
            return None

    def _couples_pairs(self, features: Features) -> bool:
        return False

    def _try(self, parts: Parts, given: Given) -> Any:
        return self._by_parts(given["feats"])

    def _by_parts(self, features: Features) -> Any:
        read = {name: features[name] for name in self.FEATURES if name in features}
        first = next(iter(read.values()))
        n = first.shape[1]
        result: Any = None
        thirds = torch.arange(n, device=first.device).tensor_split(3)
        for tokens in map(torch.cat, itertools.combinations(thirds, 2) if n > 1 else [thirds]):
            pairs = slice(None), tokens[:, None], tokens
            own = {name: x[pairs] if x.dim() > 2 else x[:, tokens] for name, x in read.items()}
            part = type(self)._replaced(self, {**features, **own})
            if result is None:
                result = part.new_empty(len(part), n, n, *part.shape[3:])
            result[pairs] = part
            del part
        return result


class BoltzRelativePositions(_PairEmbedding):
    NAMED, CALLED = "RelativePositionEncoder", ("linear_layer",)
    FEATURES = "asym_id", "entity_id", "sym_id", "residue_index", "token_index", "cyclic_period"

    def _couples_pairs(self, features: Features) -> bool:
        """With one cyclic chain, the others get a period too."""
        periods = (
            features.get("cyclic_period") if self.__dict__.get("cyclic_pos_enc", True) else None
        )
        return periods is not None and bool(periods.any())

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        features = {name: torch.randint(3, (2, 2 * RESIDUES)) for name in self.FEATURES}
        return (features | {"cyclic_period": torch.zeros(2, 2 * RESIDUES)},)


class BoltzContacts(_PairEmbedding):
    NAMED, CALLED = "ContactConditioning", ("fourier_embedding", "encoder")
    OWN_PARAMETERS = "encoding_unspecified", "encoding_unselected"
    FEATURES = "contact_conditioning", "contact_threshold"

    def _examples(self, parts: Parts) -> tuple[Any, ...]:
        channels, inputs = compat.children_of(self)["encoder"].weight.shape
        kinds = torch.rand(2, RESIDUES, RESIDUES, inputs - channels + 1, dtype=torch.float32)
        return ({"contact_conditioning": kinds, "contact_threshold": 9 * kinds[..., 0].mT},)


CONFIDENCE = BoltzConfidence, BoltzRelativePositions, BoltzContacts
