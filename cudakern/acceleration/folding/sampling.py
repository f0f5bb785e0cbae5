"""The models' samplers, and the denoisers that they call hundreds of times with the same shapes."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from cudakern.acceleration.binding import imitating
from cudakern.acceleration.folding import replay
from cudakern.acceleration.folding.accelerated import Wrapper, is_named


class _Sampler(Wrapper):
    """Graphs live for as long as one call of its `METHOD`."""

    @classmethod
    def _wrapped(cls, original: type[torch.nn.Module]) -> Callable[..., Any]:
        name = cls.METHOD

        def sample(self: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return getattr(original, name)(self, *args, **kwargs)
            with replay.sampling():
                return getattr(original, name)(self, *args, **kwargs)

        return imitating(sample, getattr(original, name))


class BoltzSampler(_Sampler):
    NAMED, METHOD, CHILDREN = "AtomDiffusion", "sample", ("score_model",)


class ProtenixSampler(_Sampler):
    NAMED, METHOD, CHILDREN = "^Protenix$", "sample_diffusion", ("diffusion_module",)


class OpenFold3Sampler(_Sampler):
    NAMED, METHOD, CHILDREN = "SampleDiffusion", "forward", ("diffusion_module",)


class _Denoiser(Wrapper):
    NAMED: ClassVar[str] = "DiffusionModule"
    METHOD = "forward"

    @classmethod
    def _wrapped(cls, original: type[torch.nn.Module]) -> Callable[..., Any]:
        base = [each for each in original.__mro__ if is_named(each, cls.NAMED)][-1]
        package = base.__module__.partition(".")[0]

        def forward(self: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            if (sampling := replay.current()) is None:
                return original.forward(self, *args, **kwargs)

            def eager(given: replay.Arguments) -> Any:
                named = {name: given[name] for name in kwargs}
                return original.forward(self, *map(given.get, range(len(args))), **named)

            try:
                return sampling.call(self, package, eager, {**dict(enumerate(args)), **kwargs})
            except replay.NotReplayable as refusal:
                self._report(f"it is not replayed, as {refusal}")
                return refusal.result

        return imitating(forward, original.forward)


class BoltzDenoiser(_Denoiser):
    CHILDREN = ("single_conditioner", "token_transformer")


class ProtenixDenoiser(_Denoiser):
    CHILDREN = ("diffusion_conditioning", "atom_attention_encoder")


class OpenFold3Transformer(_Denoiser):
    """The rest of its denoiser reads the number of atoms from the GPU, which no graph can."""

    NAMED, CHILDREN = "DiffusionTransformer", ("layer_norm_z", "blocks")


SAMPLING = (
    *(BoltzSampler, ProtenixSampler, OpenFold3Sampler),
    *(BoltzDenoiser, ProtenixDenoiser, OpenFold3Transformer),
)
