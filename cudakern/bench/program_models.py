"""The models of the whole programs, beside torchvision's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _encoder(name: str, transformers: Any, layers: int | None) -> Any:
    config = getattr(transformers, f"{name}Config")(num_hidden_layers=layers or 12)
    return transformers.AutoModel.from_config(config, add_pooling_layer=False)


def _decoder(name: str, transformers: Any, layers: int, **sizes: int) -> Any:
    config = getattr(transformers, f"{name}Config")(
        num_hidden_layers=layers, vocab_size=32000, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config)


_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 64, "head_dim": 128}

TRANSFORMERS: dict[str, Callable[[Any, int | None], nn.Module]] = {
    "bert": lambda package, layers: _encoder("Bert", package, layers),
    "vit": lambda package, layers: _encoder("ViT", package, layers),
    "llama": lambda package, layers: _decoder("Llama", package, layers or 4, **_LLAMA),
    "qwen3-moe": lambda package, layers: _decoder("Qwen3Moe", package, layers or 4, **_QWEN),
}


class _Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x))


def add_lora(model: nn.Module) -> None:
    """Freezes a decoder, and gives its query and value projections adapters."""
    for module in list(model.requires_grad_(False).modules()):
        for name, child in module.named_children():
            if name in ("q_proj", "v_proj") and isinstance(child, nn.Linear):
                setattr(module, name, _Adapted(child))


class _Residual(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, width, 3, padding=1)
        )
        self.second = nn.Sequential(
            nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)
        )
        self.shortcut = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)

    def forward(self, x: Tensor) -> Any:
        return self.shortcut(x) + self.second(self.first(x))


class UNet(nn.Module):
    """As in diffusion models, without attention. It is no library's, so no block of it is known."""

    def __init__(self, widths: tuple[int, ...] = (128, 256, 512, 512)) -> None:
        super().__init__()
        inputs = (widths[0], *widths[:-1])
        self.stem, self.head = (
            nn.Conv2d(3, widths[0], 3, padding=1),
            nn.Conv2d(widths[0], 3, 3, padding=1),
        )
        self.down = nn.ModuleList(map(_Residual, inputs, widths))
        self.middle = _Residual(widths[-1], widths[-1])
        self.up = nn.ModuleList(
            _Residual(2 * width, each) for each, width in zip(inputs, widths, strict=True)
        )

    def forward(self, x: Tensor) -> Any:
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x := block(x))
            x = F.avg_pool2d(x, 2)
        x = self.middle(x)
        for block in reversed(self.up):
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)
