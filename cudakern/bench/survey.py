"""Calls that are drawn at random from real models' layers, so that nobody chose them.

No shipped table is tuned on them, and no cost model is fitted to them. Epilogues are left out,
since fusing one wins against an eager peer whatever the kernel is worth.
"""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from cudakern.bench.case import Case
from cudakern.bench.parsing import cases
from cudakern.bench.suite import Suite

_T = TypeVar("_T")


class _Transformer(NamedTuple):
    hidden: int
    intermediate: int
    qkv: int
    fewest_tokens: int = 1
    """An encoder takes a whole image or sequence at once."""


class _Convnet(NamedTuple):
    batches: tuple[int, int]
    layers: str


_TRANSFORMERS = {
    "SmolLM2 360M": _Transformer(960, 2560, 1600),
    "Qwen3 0.6B": _Transformer(1024, 3072, 4096),
    "Llama 3.2 1B": _Transformer(2048, 8192, 3072),
    "Qwen2.5 1.5B": _Transformer(1536, 8960, 2048),
    "Pythia 2.8B": _Transformer(2560, 10240, 7680),
    "Gemma 3 4B": _Transformer(2560, 10240, 4096),
    "Falcon 7B": _Transformer(4544, 18176, 4672),
    "Qwen3 8B": _Transformer(4096, 12288, 6144),
    "Mistral NeMo": _Transformer(5120, 14336, 6144),
    "Phi-4": _Transformer(5120, 17920, 7680),
    "Qwen2.5 32B": _Transformer(5120, 27648, 7168),
    "ESM-2 35M": _Transformer(480, 1920, 1440, 128),
    "ESM C 600M": _Transformer(1152, 3072, 3456, 128),
    "ModernBERT large": _Transformer(1024, 2624, 3072, 128),
    "SigLIP So400m": _Transformer(1152, 4304, 3456, 256),
    "DINOv2 giant": _Transformer(1536, 4096, 4608, 257),
    "T5 XXL's encoder": _Transformer(4096, 10240, 12288, 128),
    "FLUX.1": _Transformer(3072, 12288, 9216, 1024),
}
_CONVNETS = {
    "AlexNet": _Convnet((32, 256), "224x224,3/64,11,s4,p2 27x27,64/192,5 13x13,384/256,3"),
    "VGG-16": _Convnet((8, 64), "224x224,64,3 112x112,64/128,3 56x56,256,3 28x28,256/512,3"),
    "ResNet-34": _Convnet((8, 256), "56x56,64/128,3,s2 56x56,64/128,1,s2 14x14,256/512,3,s2"),
    "Wide ResNet-50": _Convnet((8, 128), "56x56,256/128,1 28x28,256,3 7x7,1024/2048,1 7x7,1024,3"),
    "DenseNet-121": _Convnet((16, 256), "56x56,128/32,3 28x28,352/128,1 14x14,128/32,3"),
    "Inception v3": _Convnet(
        (16, 128), "147x147,32/64,3 35x35,48/64,5 17x17,192,7x1 8x8,448/384,3"
    ),
    "MobileNetV3": _Convnet((32, 256), "56x56,24/72,1 28x28,120,5,dw 14x14,672/112,1 7x7,960,5,dw"),
    "EfficientNet-B3": _Convnet((16, 128), "75x75,192,3,dw 38x38,48/288,1 19x19,816,5,dw"),
    "RegNetY 8GF": _Convnet((16, 128), "56x56,224,3,g4 28x28,448,3,g8 14x14,896,1"),
    "ConvNeXt-L": _Convnet((8, 128), "56x56,192,7,dw 28x28,384/768,2,s2 14x14,768,7,dw"),
    "YOLOv8l": _Convnet((1, 32), "320x320,64/128,3,s2 80x80,128,3 40x40,2048/512,1 20x20,256,3"),
    "Mask R-CNN": _Convnet((1, 8), "200x304,256,3 100x152,512/256,1 25x38,256,3"),
    "SDXL's U-Net": _Convnet((1, 8), "128x128,320,3 64x64,1920/640,3 32x32,1280,3 128x128,4/320,3"),
    "SDXL's decoder": _Convnet((1, 2), "128x128,512,3 512x512,512/256,3 1024x1024,128/3,3"),
    "DCGAN": _Convnet((32, 256), "8x8,256/128,4,s2,p1,transposed 32x32,64/128,4,s2,p1"),
    "R3D-18": _Convnet((2, 32), "16x56x56,64,3 8x28x28,128/256,3,s2 2x7x7,512,3"),
    "EnCodec": _Convnet((4, 32), "24000,32/64,4,s2,p1 3000,128/256,10,s5,p3 600,256/128,3"),
}
# Pair stacks and template stacks, with the settings that they are run in.
_FOLDING = {
    "Boltz-2": "128,autocast 128,mixed 64,autocast",
    "Protenix": "128,autocast 128,bf16 64,bf16",
    "OpenFold3": "128,bf16 128,mixed 64,mixed",
    "OpenFold": "128,bf16,bias 128,tf32,bias 64,bf16,bias",
    "ESMFold": "128,fp32,bias 128,fp16,bias",
    "ESMFold2": "256,bf16 256,autocast",
}


class _Draw:
    """Built on `random()` alone, whose sequence is the same in every version of Python."""

    def __init__(self, seed: int) -> None:
        self._next = random.Random(seed).random

    def one_of(self, items: Sequence[_T]) -> _T:
        return items[int(self._next() * len(items))]

    def size(self, least: int, most: int) -> int:
        """Each doubling is as likely as any other."""
        return round(least * float((most / least) ** self._next()))


def _layer(draw: _Draw) -> tuple[int, int, int]:
    """Its outputs, its inputs, and the fewest tokens that it takes."""
    hidden, wide, qkv, fewest = draw.one_of(list(_TRANSFORMERS.values()))
    return *draw.one_of([(qkv, hidden), (hidden, hidden), (wide, hidden), (hidden, wide)]), fewest


def _uneven_product(draw: _Draw) -> str:
    """100 to 2,000 rows; or one in five, the gradient of a LoRA weight, which has few tiles."""
    n, k, _ = _layer(draw)
    precision, layout = draw.one_of(["bf16"] * 3 + ["fp16"]), draw.one_of(["nt"] * 3 + ["nn", "tn"])
    if layout == "tn":
        return f"{draw.one_of([16, 64, 128, 256])}x{k}x{draw.size(4096, 65536)},tn,{precision}"
    n, k = (n, k) if layout == "nt" else (k, n)
    return f"{draw.size(100, 2000)}x{n}x{k},{layout},{precision}"


def _product(draw: _Draw) -> str:
    n, k, fewest = _layer(draw)
    precision = draw.one_of(["bf16"] * 6 + ["fp16"] * 2 + ["tf32", "fp8"])
    layout = "nt" if precision == "fp8" else draw.one_of(["nt", "nt", "nt", "nn", "tn"])
    tokens = draw.size(fewest if layout == "nt" else max(fewest, 256), 16384)
    if precision == "fp8":
        return f"scaled:{tokens}x{n}x{k}"
    sizes = {"nt": (tokens, n, k), "nn": (tokens, k, n), "tn": (n, k, tokens)}[layout]
    return f"{'x'.join(map(str, sizes))},{layout},{precision}"


def _convolution(draw: _Draw) -> str:
    batches, layers = draw.one_of(list(_CONVNETS.values()))
    layer, batch = draw.one_of(layers.split()), draw.size(*batches)
    precision = draw.one_of(["bf16"] * 6 + ["fp16"] * 3 + ["tf32"])
    gradient = draw.one_of(["", "", "", ",dgrad", ",wgrad"])
    return f"conv:{batch}x{layer},{precision}{gradient}"


def _update(draw: _Draw) -> str:
    layer = draw.one_of(draw.one_of(list(_FOLDING.values())).split())
    direction = draw.one_of(["", ",incoming"])
    return f"trimul:{draw.size(100, 1600)},{layer}{direction},cueq"


def _drawn(text: Callable[[_Draw], str], count: int, seed: int = 0) -> list[Case]:
    draw, texts = _Draw(seed), dict[str, None]()
    while len(texts) < count:
        texts[text(draw)] = None
    return cases(" ".join(texts))


SUITES = {
    "survey-gemm": Suite(
        "transformers' products against cuBLAS, device time", _drawn(_product, 90)
    ),
    "survey-gemm-uneven": Suite(
        "16-bit products with few waves of tiles against cuBLAS, device time",
        _drawn(_uneven_product, 40, seed=1),
    ),
    "survey-conv": Suite("CNNs' layers against cuDNN, device time", _drawn(_convolution, 75)),
    "survey-trimul": Suite(
        "folding models' updates against cuEquivariance, device time", _drawn(_update, 35)
    ),
}
