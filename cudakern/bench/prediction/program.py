"""What the benchmarks know of a program that predicts structures."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor, nn

from cudakern.bench import cublas
from cudakern.bench.packages import imported
from cudakern.bench.pairwise.models import randomised

Features = dict[str, Tensor]


class Prediction(NamedTuple):
    s: Tensor
    """The trunk's single representation, [n, channels]."""
    z: Tensor
    """Its pair representation, [n, n, channels]."""
    coordinates: Tensor
    """[samples, atoms, 3]"""


class Build(Protocol):
    def __call__(self, depth: int | None = None) -> nn.Module:
        """The model with random weights, on the default device. No stack is deeper than `depth`."""


class MakeFeatures(Protocol):
    def __call__(self, n: int, sequences: int, device: str, seed: int = 0) -> Features:
        """One chain of n residues, with an MSA."""


class Program(NamedTuple):
    build: Build
    features: MakeFeatures
    forward: Callable[[Any, Features, bool, int, int, int], Prediction]
    """Takes what `predict` does, in that order, and sets no global state."""
    trunk: str
    """The name of its Pairformer stack. Sampling comes between that and `confidence`."""
    denoiser: str
    confidence: str
    autocast: bool
    tf32: bool
    grad_mode: Callable[[], contextlib.AbstractContextManager[object]] = torch.inference_mode

    def predict(
        self,
        model: nn.Module,
        features: Features,
        kernels: bool,
        *,
        passes: int = 4,
        steps: int = 200,
        samples: int = 1,
        seed: int = 0,
    ) -> Prediction:
        """Call the model as its own command does. `kernels` asks for cuEquivariance."""
        random.seed(seed)
        imported("numpy").random.seed(seed)
        torch.manual_seed(seed)
        with self.global_state(features["ref_pos"].device.type):
            return self.forward(model, dict(features), kernels, passes, steps, samples)

    @contextlib.contextmanager
    def global_state(self, device: str) -> Iterator[None]:
        """The CPU stays in fp32, since the models turn autocast off for CUDA alone."""
        casts = self.autocast and device == "cuda"
        with (
            cublas.tf32(self.tf32),
            self.grad_mode(),
            torch.autocast(device, torch.bfloat16, enabled=casts),
        ):
            yield


def with_random_weights(construct: Callable[[], nn.Module], *initialisers: str) -> nn.Module:
    """On the default device. `initialisers` are the modules that have a `trunc_normal_init_`.

    That is slow, so it is skipped. The constructors need the CPU.
    """
    device = torch.get_default_device()
    with contextlib.ExitStack() as stack, torch.device("cpu"):
        stack.enter_context(mock.patch.object(nn.Linear, "reset_parameters", _skip))
        for name in initialisers:
            stack.enter_context(mock.patch.object(imported(name), "trunc_normal_init_", _skip))
        model = construct()
    return randomised(model.to(device))


def at_most(depth: int | None, blocks: int) -> int:
    return min(depth or blocks, blocks)


def _skip(*_: object, **__: object) -> None:
    pass
