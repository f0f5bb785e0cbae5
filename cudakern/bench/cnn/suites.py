"""The suites of whole models. The peer is the same model in eager PyTorch."""

from collections.abc import Sequence

from cudakern.bench.figures import SPEED, lowest, mean, summary
from cudakern.bench.parsing import cases
from cudakern.bench.speed import Row
from cudakern.bench.suite import Suite


def _inference_and_training(rows: Sequence[Row]) -> Row:
    inference, training = rows
    figures = {
        "inference_against_eager": inference["ratio"],
        "inference_against_compiled": inference.get("compiled_ratio"),
        "training_loop_against_eager": training["loop_ratio"],
        "training_loop_against_compiled": training.get("loop_compiled_ratio"),
    }
    noise = max(inference["noise"], training["loop_noise"])
    return {name: x for name, x in figures.items() if x is not None} | {"largest_noise": noise}


_RESNET = "cnn:torchvision/resnet50,b128,nhwc"
_KINDS = {
    "ResNets": "torchvision/resnet50 timm/resnet50 transformers/resnet",
    "ConvNeXts": "torchvision/convnext_tiny timm/convnext_tiny transformers/convnext",
    "MobileNets": """
        torchvision/mobilenet_v3_large timm/mobilenetv3_large_100 transformers/mobilenet_v2
        timm/tf_efficientnet_b0
    """,
}

SUITES = {
    "cnn-resnet50": Suite(
        "ResNet-50's inference and training step against eager PyTorch, device and loop time",
        cases(_RESNET),
        summarise=_inference_and_training,
    ),
    "cnn-resnet50-compile": Suite(
        "the same, and against torch.compile, which takes minutes to compile",
        cases(f"{_RESNET},compile"),
        summarise=_inference_and_training,
    ),
} | {
    f"cnn-{kind.lower()}": Suite(
        f"three libraries' {kind} against eager PyTorch, device and loop time",
        cases(models, prefix="cnn:"),
        summarise=summary(
            **SPEED, geometric_mean_loop=mean("loop_ratio"), lowest_loop_ratio=lowest("loop_ratio")
        ),
    )
    for kind, models in _KINDS.items()
}
