"""The matmul family's cases. The peer is cuBLAS, through PyTorch."""

import re

import torch
from torch import Tensor

from cudakern.bench.case import Case, Stage
from cudakern.bench.suite import texts
from cudakern.ops.linear import linear
from cudakern.ops.matmul import matmul

SHAPE_GRAMMAR = "MxNxK[,nt|nn|tn|tt][,bf16|fp16|fp32|fp64][,bias][,grad]"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float, "fp64": torch.double}
# As in BLAS, but for row-major A [M, K] and B [K, N]. A layer's forward pass is nt, its input's
# gradient nn, and its weight's gradient tn.
_LAYOUTS = ("nt", "nn", "tn", "tt")


def case(text: str) -> Case:
    """The case for text such as "4096x4096x1024,nn,fp16".

    The defaults are nt and bf16. With "grad", B requires a gradient, so autograd records the call.
    """
    sizes, *words = text.lower().replace(" ", "").split(",")
    match = re.fullmatch(r"([1-9][0-9]{0,9})x([1-9][0-9]{0,9})x([1-9][0-9]{0,9})", sizes)
    layouts, dtypes = ([w for w in words if w in known] for known in (_LAYOUTS, _DTYPES))
    has_bias, has_grad = "bias" in words, "grad" in words
    if not match or len(layouts[:1]) + len(dtypes[:1]) + has_bias + has_grad != len(words):
        raise ValueError(f"{text!r} is not a shape; write {SHAPE_GRAMMAR}, with sizes from 1 up")
    m, n, k = map(int, match.groups())
    layout, dtype = (layouts or ["nt"])[0], _DTYPES[(dtypes or ["bf16"])[0]]
    is_linear = layout == "nt" or has_bias

    def make_inputs(device: str) -> tuple[Tensor, ...]:
        def matrix(rows: int, columns: int, letter: str) -> Tensor:
            shape = (columns, rows) if letter == "t" else (rows, columns)
            values = torch.randn(shape, dtype=dtype, device=device)
            return values.T if letter == "t" else values

        a, b = matrix(m, k, layout[0]), matrix(k, n, layout[1])
        b = b.detach().requires_grad_(has_grad)
        bias = [torch.randn(n, dtype=dtype, device=device)] if has_bias else []
        return (a, b.T, *bias) if is_linear else (a, b)

    return Case(
        ",".join([sizes, *words]),
        linear if is_linear else matmul,
        torch.nn.functional.linear if is_linear else torch.matmul,
        make_inputs,
        (Stage(2 * m * n * k, (m * k + n * k + m * n) * dtype.itemsize),),
        has_floor=dtype.itemsize == 2,
    )


def _cases(text: str, suffixes: str = "") -> list[Case]:
    return [case(each) for each in texts("", text, suffixes)]


_SHAPES = """
    1024x1024x1024 2048x2048x2048 4096x4096x4096 8192x8192x8192 1x4096x4096 16x14336x4096
    128x4096x14336 512x6144x4096 4096x14336x4096 4096x4096x14336 12608x3072x768 262144x128x128
    256x256x65536
"""
FORWARD = _cases(_SHAPES)
BACKWARD = _cases(_SHAPES, ",nn ,tn")

# Layers of Llama, Qwen, Gemma, GPT-2, BERT, ViT, ESM-2 and pair stacks, at odd numbers of tokens.
# No shipped table may hold them, and the cost model is not fitted to them.
UNSEEN = _cases("""
    1x18944x3584 4x3584x18944 8x10240x8192 24x5120x13824 40x11008x4096 72x2304x9216
    200x6400x1600 333x1280x5120,fp16,bias 600x3840x1280,fp16,bias 900x8192x8192
    1500x1536x384,fp16,bias 2500x1024x4096,bias 3000x13824x5120 5000x4608x3584 7000x2048x5632
    16448x4096x1024,bias 40000x384x1536,fp16,bias 147456x512x128 90000x64x256 777x768x768,bias
    48x4096x11008,nn 1100x1600x6400,nn 2600x5120x1280,nn 6000x3584x4608,nn 100000x128x512,nn
    768x3072x6304,tn 1280x1280x9000,tn 128x512x147456,tn 5120x13824x700,tn 2304x2304x160,tn
""")

# Llama 3 8B's layers from decoding to prefill, and BERT-base's.
MODELS = [
    case(f"{tokens}x{layer}")
    for tokens in (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
    for layer in ("1024x4096", "4096x4096", "14336x4096", "4096x14336")
] + [
    case(f"{tokens}x{layer},fp16,bias")
    for tokens in (128, 512, 2048, 8192)
    for layer in ("768x768", "3072x768", "768x3072")
]

SMALL = _cases("16x256x256,bias 16x256x256 128x768x768,fp16,bias 16x256x256,bias,grad")
DEMO = _cases("4096x4096x4096 16x14336x4096 12608x3072x768,fp16,bias 256x256x65536,tn")
DEMO_ON_CPU = _cases("96x128x64,bias 64x48x256,tn")
