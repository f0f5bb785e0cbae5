"""The suites of the small ops. Each case moves 100 MB or more."""

from cudakern.bench import bandwidth
from cudakern.bench.case import Case
from cudakern.bench.pointwise.cases import PARSERS
from cudakern.bench.suite import Suite, texts

_MATRIX, _MAPS, _IMAGES = "8192x8192", "128x256x56x56", "512x3x224x224"


def _cases(prefix: str, shapes: str, suffixes: str = "") -> list[Case]:
    return [PARSERS[prefix](text) for text in texts(prefix, shapes, suffixes)]


SUITES = {
    "small-ops": Suite(
        "arange, add, polynomial_activation and mixup against a copy's bandwidth",
        [
            *_cases("arange:", "67108864", ",int64 ,fp32 ,bf16"),
            *_cases("add:", _MATRIX, ",bf16 ,fp32 ,fp64 ,int32 ,uint8 ,fp32,+bf16"),
            *_cases("add:", _MATRIX, ",row ,column ,scalar ,offset"),
            *_cases("add:", "8191x8193", " ,row"),
            *_cases("add:", _MAPS, ",fp16,nhwc ,channel ,nhwc,channel"),
            *_cases("polynomial:", _MATRIX, ",bf16 ,fp32 ,backward"),
            *_cases("polynomial:", _MAPS, ",fp16,nhwc"),
            *_cases("mixup:", _IMAGES, ",bf16 ,fp32 ,fp16,nhwc ,uint8 ,backward"),
            *_cases("mixup:", "256x3x299x299"),
        ],
        summarise=bandwidth.summary,
        plotted="share_of_copy",
    ),
    "small-ops-expression": Suite(
        "a * b + sin(c) by pointwise against a copy's bandwidth",
        _cases("expression:", _MATRIX, ",bf16 ,fp32") + _cases("expression:", _MAPS, ",fp16,nhwc"),
        summarise=bandwidth.summary,
        plotted="share_of_copy",
    ),
}
