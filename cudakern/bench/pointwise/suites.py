"""The suites of the small ops. Each case moves 100 MB or more."""

from cudakern.bench import bandwidth
from cudakern.bench.parsing import cases

_MATRIX, _MAPS, _IMAGES = "8192x8192", "128x256x56x56", "512x3x224x224"

SUITES = {
    "small-ops": bandwidth.suite(
        "arange, add, polynomial_activation and mixup against a copy's bandwidth",
        [
            *cases("arange:67108864", ",int64 ,fp32 ,bf16"),
            *cases(f"add:{_MATRIX}", ",bf16 ,fp32 ,fp64 ,int32 ,uint8 ,fp32,+bf16"),
            *cases(f"add:{_MATRIX}", ",row ,column ,scalar ,offset"),
            *cases("add:8191x8193", " ,row"),
            *cases(f"add:{_MAPS}", ",fp16,nhwc ,channel ,nhwc,channel"),
            *cases(f"polynomial:{_MATRIX}", ",bf16 ,fp32 ,backward"),
            *cases(f"polynomial:{_MAPS}", ",fp16,nhwc"),
            *cases(f"mixup:{_IMAGES}", ",bf16 ,fp32 ,fp16,nhwc ,uint8 ,backward"),
            *cases("mixup:256x3x299x299"),
        ],
    ),
    "small-ops-expression": bandwidth.suite(
        "a * b + sin(c) by pointwise against a copy's bandwidth",
        cases(f"expression:{_MATRIX}", ",bf16 ,fp32") + cases(f"expression:{_MAPS}", ",fp16,nhwc"),
    ),
}
