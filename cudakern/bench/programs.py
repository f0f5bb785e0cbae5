"""Whole programs before and after cudakern, in wall time.

A case is named "model,mode[,words]". Training is a step of AdamW under bf16 autocast. The weights
are random.
"""

import copy
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cudakern.acceleration.convert import accelerate
from cudakern.bench import speed, timing
from cudakern.bench.case import Case, Inputs, Samples
from cudakern.bench.cnn import models as cnns
from cudakern.bench.program_models import TRANSFORMERS, UNet, add_lora
from cudakern.bench.suite import Suite

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CNNS = {
    "resnet50": "resnet50",
    "mobilenetv3": "mobilenet_v3_large",
    "efficientnet": "efficientnet_b0",
    "convnext": "convnext_tiny",
}
_NEW_TOKENS = 16


class _Program(NamedTuple):
    model: str
    mode: str
    """A dtype for inference, or "train", "lora", "generate", or "generate-autocast"."""
    batch: int
    length: int = 224
    """In tokens, or an image's side."""
    layout: torch.memory_format = torch.contiguous_format
    layers: int | None = None
    compiler: str = ""
    """Our "backend", or "accelerate" and then Inductor. The peer is then compiled too."""
    compile_mode: str | None = None

    @classmethod
    def parse(cls, text: str) -> "_Program":
        model, mode, *words = text.split(",")
        numbers = {each[0]: int(each[1:]) for each in words if each[1:].isdigit()}
        return cls(
            model,
            mode,
            numbers["b"],
            numbers.get("n", 224),
            torch.channels_last if "nhwc" in words else torch.contiguous_format,
            numbers.get("l"),
            next((each for each in ("backend", "accelerate") if each in words), ""),
            "reduce-overhead" if "graphs" in words else None,
        )

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "lora")

    def build(self, device: str) -> tuple[nn.Module, Tensor]:
        """In the dtype in which its weights are stored."""
        is_narrow = self.mode in ("lora", "generate")
        dtype = _DTYPES.get(self.mode, torch.bfloat16 if is_narrow else torch.float32)
        x = (
            cnns.random_images((self.batch, 3, self.length, self.length), device)
            if self.is_visual
            else None
        )
        with torch.device(device):
            if self.model in _CNNS and x is not None:
                model = cnns.build("torchvision", _CNNS[self.model], x[:8])
            elif self.model == "unet":
                model = UNet()
            else:
                model = TRANSFORMERS[self.model](
                    importlib.import_module("transformers"), self.layers
                )
            if self.mode == "lora":
                add_lora(model)
        model.to(dtype=dtype, memory_format=self.layout).train(self.trains)  # type: ignore[call-overload]
        if x is None:
            return model, torch.randint(1000, (self.batch, self.length), device=device)
        return model, x.to(dtype, memory_format=self.layout)

    @property
    def is_visual(self) -> bool:
        return self.model in (*_CNNS, "unet", "vit")

    def output(self, model: Callable[..., Any], x: Tensor, casts: bool = True) -> Tensor:
        casts = casts and self.mode in ("train", "lora", "generate-autocast")
        with torch.autocast(x.device.type, torch.bfloat16, enabled=casts):
            result = model(x)
        found: Tensor = result if isinstance(result, Tensor) else result[0]
        return found

    def stepper(self, model: Any, x: Tensor, is_ours: bool) -> Callable[[], object]:
        run = model
        if self.compiler:
            backend = "cudakern" if is_ours and self.compiler == "backend" else "inductor"
            run = torch.compile(model, backend=backend, mode=self.compile_mode)
        if self.mode.startswith("generate"):
            limits = dict.fromkeys(("min_new_tokens", "max_new_tokens"), _NEW_TOKENS)
            run = partial(model.generate, do_sample=False, pad_token_id=0, **limits)
        if not self.trains:
            return torch.no_grad()(partial(self.output, run, x))
        weights = [each for each in model.parameters() if each.requires_grad]
        optimiser = torch.optim.AdamW(weights, lr=1e-7)

        @torch.enable_grad()
        def step() -> None:
            self.output(run, x).float().square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    def make_inputs(self, device: str) -> Inputs:
        peer, x = self.build(device)
        ours = copy.deepcopy(peer)
        return x, ours if self.compiler == "backend" else accelerate(ours), peer

    @torch.no_grad()
    def sample(self, x: Tensor, ours: Any, peer: Any) -> Samples:
        """The forward pass in evaluation mode, against the model in fp32, or in fp64."""
        x, wide = x[:8], torch.float64 if self.mode == "fp32" else torch.float32
        ours.load_state_dict(peer.state_dict())  # the two have taken different numbers of steps
        if self.compiler == "backend":
            ours = torch.compile(ours, backend="cudakern")
        found = [self.output(each.eval(), x) for each in (ours, peer)]
        exact = self.output(peer.to(wide), x.to(wide) if x.is_floating_point() else x, casts=False)
        return Samples(found[0], found[1], exact.double())


def _row(program: _Program, case: Case) -> speed.Row:
    torch.compiler.reset()
    x, *models = inputs = case.make_inputs("cuda")
    ours, peer = (program.stepper(each, x, each is models[0]) for each in models)
    for step in (ours, peer) * 3:  # tuning, compilation and recording
        step()
    times = timing.step_times(ours, peer)
    del ours, peer
    return speed.timed_row(case, inputs, times)


def case(text: str) -> Case:
    program = _Program.parse(text)

    def run(index: int, x: Tensor, *models: nn.Module) -> Any:
        return program.stepper(models[index], x, index == 0)()

    package = "torchvision" if program.model in _CNNS else "transformers"
    return Case(
        text,
        partial(run, 0),
        partial(run, 1),
        program.make_inputs,
        stages=(),
        has_floor=False,
        packages=(package,) * (program.model != "unet"),
        sample=program.sample,
        measure=partial(_row, program),
        is_one_call=False,
    )


def _cases(texts: Sequence[str]) -> list[Case]:
    return [case(each) for text in texts for each in text.split()]


_SMALL_CNNS = "mobilenetv3", "efficientnet", "convnext"
_ENCODER_MODES = "fp32,b1 fp32,b32 bf16,b1 bf16,b32 bf16,b256 train,b128".split()  # noqa: SIM905
_COMPILED = "resnet50,bf16,b32,nhwc", "bert,bf16,b32,n128,l4", "llama,bf16,b1,n4096,l2"

SUITES = {
    "programs-cnn": Suite(
        "CNNs after accelerate against eager PyTorch, wall time",
        _cases(
            [
                "resnet50,fp32,b1 resnet50,fp32,b32 resnet50,bf16,b32,nhwc resnet50,bf16,b256,nhwc",
                "resnet50,train,b32 resnet50,train,b64,nhwc resnet50,train,b256,nhwc",
                *(f"{each},fp32,b32 {each},train,b64,nhwc" for each in _SMALL_CNNS),
                "unet,fp16,b8,n128 unet,train,b8,n128",
            ]
        ),
    ),
    "programs-transformer": Suite(
        "transformers after accelerate against eager PyTorch, wall time",
        _cases(
            [
                *(f"bert,{each},n128" for each in _ENCODER_MODES),
                *(f"vit,{each}" for each in _ENCODER_MODES),
                "llama,generate,b1,n32 llama,generate-autocast,b1,n32 llama,bf16,b1,n4096",
                "llama,train,b2,n2048 llama,lora,b2,n2048",
                "qwen3-moe,bf16,b1,n4096 qwen3-moe,train,b2,n2048",
            ]
        ),
    ),
    "programs-compiled": Suite(
        "our back end, or accelerate and then Inductor, against Inductor alone, wall time",
        _cases(
            [
                *(
                    f"{each},{compiler}{graphs}"
                    for each in _COMPILED
                    for graphs in ("", ",graphs")
                    for compiler in ("backend", "accelerate")
                ),
                "resnet50,train,b64,nhwc,backend,graphs",
            ]
        ),
    ),
}
