"""Parses a TriMul call's description, and gives its inputs, global state and minimum work."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import precisions
from cudakern.bench.case import Inputs, Stage

# "gpumode" is that leaderboard's call, gate and weights, in TF32.
_SETTINGS = precisions.SETTINGS | {"gpumode": precisions.SETTINGS["tf32"]}
_FLAGS = (
    *("incoming", "hidden", "bias", "nomask", "residual", "inplace"),
    *("train", "frozen", "cauchy", "cueq"),
)
_SIZE = "([1-9][0-9]{0,5})"

GRAMMAR = f"trimul:[Bx]N[,C[/H]][,{'|'.join(_SETTINGS)}]{''.join(f'[,{f}]' for f in _FLAGS)}"


@dataclass(frozen=True)
class Shape:
    label: str
    batch: int
    n: int
    c: int
    h: int
    setting: str
    flags: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Read text such as "trimul:701,128/128,incoming,fp16".

        The defaults are batch 1, C = 128, H = C, bf16, outgoing, masked, with biases on the norms
        alone. "cauchy" is the distribution of x, and "cueq" makes cuEquivariance the peer.
        "train" adds the backward pass, and "frozen" adds it for the gradient of x alone.
        """
        label = text.lower().replace(" ", "")
        match = re.fullmatch(
            rf"trimul:(?:{_SIZE}x)?{_SIZE}(?:,{_SIZE}(?:/{_SIZE})?)?((?:,\w+)*)", label
        )
        words = match[5].split(",")[1:] if match else []
        settings, flags = [w for w in words if w in _SETTINGS], {w for w in words if w in _FLAGS}
        if not match or len(settings[:1]) + len(flags) != len(words):
            raise ValueError(f"{text!r} is not a shape; write {GRAMMAR}, with sizes from 1 up")
        setting, c = (settings or ["bf16"])[0], int(match[3] or 128)
        flags |= {"hidden"} if setting == "gpumode" else set()
        flags |= {"train"} if "frozen" in flags else set()
        if flags >= {"train", "inplace"}:
            raise ValueError(f"{text!r}: inplace has no backward pass")
        if "cueq" in flags and flags & {"hidden", "residual", "inplace"}:
            raise ValueError(f"{text!r}: cuEquivariance has no hidden gate, residual or inplace")
        sizes = int(match[1] or 1), int(match[2]), c, int(match[4] or c)
        return cls(label, *sizes, setting, frozenset(flags))

    @property
    def direction(self) -> str:
        return "incoming" if "incoming" in self.flags else "outgoing"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of our call that differ from their defaults."""
        options: dict[str, Any] = {"precision": "tf32"} if self.setting == "gpumode" else {}
        options |= {"gate": "hidden"} if "hidden" in self.flags else {}
        return options | dict.fromkeys(self.flags & {"residual", "inplace"}, True)

    @property
    def result_dtype(self) -> torch.dtype:
        narrows = self.setting == "autocast" and not self.flags & {"residual", "inplace"}
        return torch.bfloat16 if narrows else _SETTINGS[self.setting][0]

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The projection, contraction and output stages, with 16-bit a, b and t between them.

        A backward pass makes a, b and t again, and then goes back through the three.
        """
        pairs = self.batch * self.n**2
        x, plane = pairs * self.c * _SETTINGS[self.setting][0].itemsize, pairs * self.h * 2
        y = pairs * self.c * self.result_dtype.itemsize
        project, contract = Stage(0, x + 2 * plane), Stage(2 * pairs * self.n * self.h, 3 * plane)
        forward = project, contract, Stage(0, plane + x + y)
        if "train" not in self.flags:
            return forward
        output_grad, project_grad = Stage(0, 2 * plane + 2 * x + y), Stage(0, 2 * plane + 3 * x)
        return *forward, project, contract, output_grad, contract, contract, project_grad

    def global_state(self, device: str) -> contextlib.AbstractContextManager[None]:
        keeps_casts = "train" not in self.flags  # in training, each step has new weights to cast
        setting = "tf32" if self.setting == "gpumode" else self.setting
        return precisions.global_state(setting, device, keeps_casts)

    def make_inputs(self, device: str) -> Inputs:
        """x, the mask and the twelve parameters, in the order that `trimul` takes them."""
        (dtype, weight_dtype), c, h = _SETTINGS[self.setting], self.c, self.h
        is_leaderboard = self.setting == "gpumode"

        def normal(*shape: int, mean: float = 0, std: float = 1) -> Tensor:
            return torch.empty(shape, dtype=weight_dtype, device=device).normal_(mean, std)

        def norm(width: int) -> tuple[Tensor, Tensor]:
            if is_leaderboard:
                return normal(width), normal(width)
            return normal(width, mean=1, std=0.2), normal(width, std=0.2)

        def linear(rows: int, columns: int, leaderboards_fan: int) -> tuple[Tensor, Tensor | None]:
            std = (leaderboards_fan if is_leaderboard else columns) ** -0.5
            bias = normal(rows, std=0.2) if "bias" in self.flags else None
            return normal(rows, columns, std=std), bias

        x = torch.empty(self.batch, self.n, self.n, c, dtype=dtype, device=device)
        # In x's dtype, since cuEquivariance spends a pass on casting a bool mask.
        mask = (torch.rand(x.shape[:-1], device=device) < 0.9).to(dtype)
        return (
            x.cauchy_(0, 2) if "cauchy" in self.flags else x.normal_(),
            None if "nomask" in self.flags else mask,
            *norm(c),
            *linear(2 * h, c, h),
            *linear(2 * h, c, h),
            *norm(h),
            *linear(c, h, c),
            *linear(h if "hidden" in self.flags else c, c, h),
        )
