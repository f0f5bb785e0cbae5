"""A model's cases: bf16 inference, or a forward and backward pass under bf16 autocast."""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cudakern.acceleration.convert import accelerate
from cudakern.bench import cudnn, speed
from cudakern.bench.case import Case, Inputs, Samples
from cudakern.bench.cnn import models
from cudakern.bench.words import Words

GRAMMAR = (
    f"cnn:{'|'.join(models.LIBRARIES)}/MODEL[,bBATCH][,rRESOLUTION][,nhwc|nchw][,infer|train]"
    "[,compile]"
)

_LAYOUTS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}
_MODES = ("infer", "train")
_CHECKED_IMAGES = 8
_ROUNDS, _CALLS_PER_TRIAL = 3, 4  # a step takes milliseconds, so a few give a stable time


def cases(text: str) -> list[Case]:
    """For text such as "cnn:timm/resnet50,b128,train". Without a layout or a mode, it has both.

    The defaults are 64 images of 224 x 224. With "compile", `torch.compile` is timed too.
    """
    words = Words(text, GRAMMAR)
    library, _, name = words.word().partition("/")
    if library not in models.LIBRARIES or not name:
        raise words.error("it must start with a library and one of its models")
    (batch,), (size,) = words.option("batch", [64]), words.option("resolution", [224])
    layouts, modes = words.one_of(_LAYOUTS), words.one_of(_MODES)
    compiles = words.flag("compile")
    words.finish()

    return [
        _case(library, name, batch, size, layout, mode, compiles)
        for layout in ([layouts] if layouts else _LAYOUTS)
        for mode in ([modes] if modes else _MODES)
    ]


class _Inputs(NamedTuple):
    """The models are among them, so that they are freed after their row."""

    images: Tensor
    labels: Tensor
    accelerated: nn.Module
    eager: nn.Module


def _case(
    library: str, name: str, batch: int, size: int, layout: str, mode: str, compiles: bool
) -> Case:
    training = mode == "train"

    def make_inputs(device: str) -> Inputs:
        dtype = torch.float32 if training else torch.bfloat16
        images = models.random_images((batch, 3, size, size), device)
        model = models.build(library, name, images[:_CHECKED_IMAGES]).train(training)
        model.to(dtype=dtype, memory_format=_LAYOUTS[layout])  # type: ignore[call-overload]
        images = images.to(dtype, memory_format=_LAYOUTS[layout])
        labels = torch.randint(models.CLASSES, (batch,), device=device)
        return _Inputs(images, labels, accelerate(copy.deepcopy(model)), model)

    def step(model: nn.Module, images: Tensor, labels: Tensor, casts: bool = True) -> Any:
        """The logits, or in training the parameters' gradients."""
        if not training:
            with torch.no_grad():
                return models.logits(model, images)
        with torch.enable_grad():
            with torch.autocast(images.device.type, torch.bfloat16, enabled=casts):
                loss = F.cross_entropy(models.logits(model, images), labels)
            return torch.autograd.grad(loss, list(model.parameters()))

    def sample(images: Tensor, labels: Tensor, accelerated: nn.Module, eager: Any) -> Samples:
        """The reference is in fp32."""
        count = len(images) if training else _CHECKED_IMAGES
        wide = copy.deepcopy(eager).to(dtype=torch.float32, memory_format=torch.contiguous_format)
        with cudnn.unused():
            exact = step(wide, images[:count].float().contiguous(), labels, casts=False)
        ours, peers, exact = (
            torch.cat([grad.flatten() for grad in each]) if training else each[:count]
            for each in (step(accelerated, images, labels), step(eager, images, labels), exact)
        )
        return Samples(ours, peers, exact.double())

    return Case(
        f"cnn:{library}/{name},b{batch},r{size},{layout},{mode}" + ",compile" * compiles,
        lambda images, labels, accelerated, _: step(accelerated, images, labels),
        lambda images, labels, _, eager: step(eager, images, labels),
        make_inputs,
        stages=(),
        global_state=lambda _: cudnn.at_its_best(),
        packages=(library,),
        sample=sample,
        measure=lambda case: speed.model_row(case, compiles, _ROUNDS, _CALLS_PER_TRIAL),
        is_one_call=False,
    )
