"""The text of a whole prediction's case, and the models and proteins that it stands for."""

import copy
import functools
from typing import NamedTuple

import torch
from torch import nn

from cudakern.bench.prediction.program import Features, Prediction, Program
from cudakern.bench.prediction.programs import PROGRAMS
from cudakern.bench.words import Words

OPTIONS = "[,pPASSES][,sSTEPS][,dSAMPLES][,mSEQUENCES][,bBLOCKS]"


class Shape(NamedTuple):
    name: str
    n: int
    passes: int
    steps: int
    samples: int
    sequences: int
    depth: int | None

    @classmethod
    def parse(cls, words: Words, passes: int = 4, steps: int = 200) -> "Shape":
        """Leaves the words that it does not know."""
        if (name := words.word()) not in PROGRAMS:
            raise words.error(f"{name!r} is no model")
        return cls(
            name,
            words.sizes("length", {1})[0],
            words.option("passes", [passes])[0],
            words.option("steps", [steps], least=2)[0],
            words.option("diffusion samples", [1])[0],
            words.option("msa depth", [1024])[0],
            words.option("blocks", [0])[0] or None,
        )

    @property
    def program(self) -> Program:
        return PROGRAMS[self.name]

    def features(self, device: str, seed: int = 0) -> Features:
        return self.program.features(self.n, self.sequences, device, seed)

    def predict(
        self, model: nn.Module, features: Features, kernels: bool, seed: int = 0
    ) -> Prediction:
        counts = {"passes": self.passes, "steps": self.steps, "samples": self.samples}
        return self.program.predict(model, features, kernels, **counts, seed=seed)

    def models(self, device: str) -> tuple[nn.Module, nn.Module]:
        """A copy for `accelerate`, and the model as it comes. Consecutive cases share them."""
        return _models(self.name, self.depth, device)


@functools.lru_cache(maxsize=1)
def _models(name: str, depth: int | None, device: str) -> tuple[nn.Module, nn.Module]:
    with torch.device(device):
        own = PROGRAMS[name].build(depth)
    return copy.deepcopy(own), own


def weight_bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters())
