"""The matmul family's suites."""

import statistics
from collections.abc import Callable, Sequence

from cudakern.bench import selection
from cudakern.bench.figures import SPEED, largest, mean, reduced, summary
from cudakern.bench.gemm import dense
from cudakern.bench.parsing import cases
from cudakern.bench.speed import Row
from cudakern.bench.suite import Suite


def _with_means(**patterns: str) -> Callable[[Sequence[Row]], Row]:
    """Adds a geometric mean for the rows whose case matches each of these expressions."""
    means = {f"geometric_mean_{name}": mean(where=each) for name, each in patterns.items()}
    return summary(**SPEED, **means)


_SHAPES = """
    1024x1024x1024 2048x2048x2048 4096x4096x4096 8192x8192x8192 1x4096x4096 16x14336x4096
    128x4096x14336 512x6144x4096 4096x14336x4096 4096x4096x14336 12608x3072x768 262144x128x128
    256x256x65536
"""
FORWARD = cases(_SHAPES)
BACKWARD = cases(_SHAPES, ",nn ,tn")

# Layers of Llama, Qwen, Gemma, GPT-2, BERT, ViT, ESM-2 and pair stacks, at odd numbers of tokens.
# No shipped table may hold them, and the cost model is not fitted to them.
UNSEEN = cases("""
    1x18944x3584 4x3584x18944 8x10240x8192 24x5120x13824 40x11008x4096 72x2304x9216
    200x6400x1600 333x1280x5120,fp16,bias 600x3840x1280,fp16,bias 900x8192x8192
    1500x1536x384,fp16,bias 2500x1024x4096,bias 3000x13824x5120 5000x4608x3584 7000x2048x5632
    16448x4096x1024,bias 40000x384x1536,fp16,bias 147456x512x128 90000x64x256 777x768x768,bias
    48x4096x11008,nn 1100x1600x6400,nn 2600x5120x1280,nn 6000x3584x4608,nn 100000x128x512,nn
    768x3072x6304,tn 1280x1280x9000,tn 128x512x147456,tn 5120x13824x700,tn 2304x2304x160,tn
""")

# Llama 3 8B's layers from decoding to prefill, and BERT-base's.
MODELS = [
    dense.case(f"{tokens}x{layer}")
    for tokens in (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
    for layer in ("1024x4096", "4096x4096", "14336x4096", "4096x14336")
] + [
    dense.case(f"{tokens}x{layer},fp16,bias")
    for tokens in (128, 512, 2048, 8192)
    for layer in ("768x768", "3072x768", "768x3072")
]

DEMO = cases("4096x4096x4096 16x14336x4096 12608x3072x768,fp16,bias 256x256x65536,tn")
DEMO_ON_CPU = cases("96x128x64,bias 64x48x256,tn")

_EIGHT_BITS = "4096x4096x4096 4096x14336x4096 32x4096x4096"

# Both projections of the experts of Mixtral 8x7B, DeepSeek-V2-Lite and Qwen2-57B-A14B.
_EXPERTS = """
    4096x14336x4096,g8 4096x4096x14336,g8 24576x2816x2048,g64 24576x2048x1408,g64
    16384x2560x3584,g64
"""

# Layers of Whisper, ViT, BERT, GPT-2, Llama, Qwen, Gemma, Phi-3, ESM-2, OLMoE and pair stacks.
# As with UNSEEN, no shipped table may hold them, and the cost model is not fitted to them.
FUSED_UNSEEN = cases("""
    3000x5120x1280,fp16,bias,gelu 16448x4096x1024,bias,gelu_tanh 8x3072x768,fp16,bias,gelu
    2500x1024x4096,bias,residual 24x3584x18944,residual 6304x3072x768,bias,gelu,train
    1x18944x3584,gated 40x11008x4096,gated 1500x9216x2304,gated,gelu_tanh 90000x256x64,gated
    2000x8192x3072,gated,train 1023x30522x768,fp16,bias 7x50257x1600 1777x32011x3072
    1100x5120x13824,int8 8x8192x8192,int8 scaled:2600x3584x18944,int8,bias
    scaled:16x10240x8192 scaled:3000x13824x5120 scaled:900x8192x8192,fast,tensorwise
    2500x3840x1280,tf32,bias 1500x1536x384,fp32,bias,gelu grouped:64x14336x4096,g8
    grouped:20000x1024x2048,g64 grouped:9600x768x2048,g128 grouped:8000x1408x2048,g60,wgrad
""")

SUITES = {
    "gemm": Suite("linear against cuBLAS, device time", FORWARD),
    "gemm-backward": Suite("the same shapes in the backward pass's layouts", BACKWARD),
    "gemm-models": Suite("Llama 3 8B's and BERT-base's layers", MODELS),
    "gemm-unseen": Suite("shapes that no shipped table holds", UNSEEN),
    "gemm-gelu": Suite(
        "bias and GELU against eager PyTorch, and against cuBLASLt's fused form",
        cases("12608x3072x768", ",bias,gelu ,bias,gelu_tanh"),
        summarise=summary(**SPEED, geometric_mean_against_cublaslt=mean("cublaslt_fused_ratio")),
    ),
    "gemm-gated": Suite(
        "SwiGLU against eager PyTorch with one product",
        cases("4096x14336x4096 262144x512x128", ",gated"),
    ),
    "gemm-ragged": Suite("odd sizes against cuBLAS", cases("4095x4097x4099 4096x50257x768")),
    "gemm-int8": Suite("int8 to int32 against torch._int_mm", cases(_EIGHT_BITS, ",int8")),
    "gemm-fp8": Suite(
        "row-wise fp8 against torch._scaled_mm, like accumulation with like",
        cases(_EIGHT_BITS, " ,fast", prefix="scaled:"),
        summarise=_with_means(accurate="(?<!fast)$", fast="fast$"),
    ),
    "gemm-fp32": Suite(
        "fp32 against cuBLAS, with TF32 on and off",
        cases("4096x4096x4096 4096x4096x4096,nn", ",tf32 ,fp32"),
        summarise=_with_means(tf32="tf32", fp32="fp32"),
    ),
    "gemm-grouped": Suite(
        "uneven experts and their gradients against torch._grouped_mm",
        cases(_EXPERTS, prefix="grouped:")
        + cases("4096x14336x4096,g8 24576x2816x2048,g64", ",nn ,dgrad ,wgrad", prefix="grouped:"),
        summarise=_with_means(forward="(?<!grad)$", gradients="grad$"),
    ),
    "gemm-fused-unseen": Suite(
        "fused, ragged, 8-bit, fp32 and grouped shapes that no shipped table holds", FUSED_UNSEEN
    ),
    "quantize": Suite(
        "quantize_rows against a copy's bandwidth, and W8A8 layers against bf16 F.linear",
        cases("4096x4096 4096x14336 65536x768", ",int8 ,e4m3", prefix="quantize:")
        + cases(f"{_EIGHT_BITS} 4096x4096x14336", ",int8 ,e4m3", prefix="w8a8:"),
        summarise=summary(
            geometric_mean_share_of_copy=mean("share_of_copy", where="quantize:"),
            geometric_mean_of_layers=mean(where="w8a8:"),
            largest_noise=largest("noise"),
        ),
    ),
    "llama-block": Suite(
        "a Llama 3 8B block after accelerate against eager PyTorch, device time",
        cases("llama:4096"),
    ),
    "llama-block-compile": Suite(
        "the same, and against torch.compile", cases("llama:4096,compile")
    ),
    "selection": Suite(
        "the selector against the best variant, on the unseen shapes",
        UNSEEN,
        selection.selection_row,
        summary(
            mean_auto_over_best=reduced(statistics.mean, "auto_over_best"),
            mean_model_over_best=reduced(statistics.mean, "model_over_best"),
            largest_share_of_allowance=lambda rows: max(
                row["first_call_ms"] / row["allowed_ms"] for row in rows
            ),
        ),
        plotted="auto_over_best",
    ),
}
