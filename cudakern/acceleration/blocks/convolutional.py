"""The convolutional blocks of torchvision, timm and transformers."""

import operator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.acceleration.blocks.steps import (
    ADD,
    ADD_IN_PLACE,
    ADD_TO_KEPT,
    FORK,
    AnyLayout,
    Join,
    add_to_kept,
)
from cudakern.acceleration.blocks.table import Steps, block, chain, either, parts
from cudakern.acceleration.blocks.trial import StandIn

_SCALE = Join(operator.mul)
_MEAN = AnyLayout(lambda x: x.mean((2, 3), keepdim=True))


def _residual(module: Any, names: str, shortcut: str, activation: str) -> Steps:
    branch, last = parts(module, f"{shortcut} {activation}")
    return [FORK, *parts(module, names), Join(operator.iadd, branch), last]


def _skipped(module: Any, names: str, has_skip: bool, drop: str = "", join: Join = ADD) -> Steps:
    layers = parts(module, names)
    return [FORK, *layers, *parts(module, drop), join] if has_skip else layers


# torchvision


@block("BasicBlock", "conv1 bn1 relu conv2 bn2 downsample")
def _basic_block(m: Any) -> Steps:
    return _residual(m, "conv1 bn1 relu conv2 bn2", "downsample", "relu")


@block("Bottleneck", "conv1 bn1 relu conv2 bn2 conv3 bn3 downsample")
def _bottleneck(m: Any) -> Steps:
    return _residual(m, "conv1 bn1 relu conv2 bn2 relu conv3 bn3", "downsample", "relu")


_RESNET = "conv1 bn1 relu maxpool layer1 layer2 layer3 layer4 avgpool"


@block("ResNet", f"_forward_impl {_RESNET} torch flatten fc")
def _resnet(m: Any) -> Steps:
    return [*parts(m, _RESNET), lambda x: torch.flatten(x, 1), m.fc]


@block("ResBottleneckBlock", "proj f activation", {}, {"proj": None})
def _regnet_block(m: Any) -> Steps:
    return [FORK, m.f, Join(add_to_kept, m.proj), m.activation]


@block("InvertedResidual", "use_res_connect conv", *either("use_res_connect"))
def _mobilenet_v2_block(m: Any) -> Steps:
    return _skipped(m, "conv", m.use_res_connect, "", ADD_TO_KEPT)


@block("InvertedResidual", "block use_res_connect", *either("use_res_connect"))
def _mobilenet_v3_block(m: Any) -> Steps:
    return _skipped(m, "block", m.use_res_connect, "", ADD_IN_PLACE)


@block("MBConv FusedMBConv", "block use_res_connect stochastic_depth", *either("use_res_connect"))
def _efficientnet_block(m: Any) -> Steps:
    return _skipped(m, "block", m.use_res_connect, "stochastic_depth", ADD_IN_PLACE)


_SQUEEZE = "avgpool fc1 activation fc2 scale_activation"


@block("SqueezeExcitation", f"_scale {_SQUEEZE}")
def _squeeze_excitation(m: Any) -> Steps:
    return [FORK, *parts(m, _SQUEEZE), _SCALE]


@block("BasicConv2d", "conv bn F relu")
def _inception_conv(m: Any) -> Steps:
    return [*parts(m, "conv bn"), torch.relu_]


# timm


@block("BasicBlock", "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path downsample act2")
def _timm_basic_block(m: Any) -> Steps:
    return _residual(m, "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path", "downsample", "act2")


_BOTTLENECK = "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path"


@block("Bottleneck", f"{_BOTTLENECK} downsample act3")
def _timm_bottleneck(m: Any) -> Steps:
    return _residual(m, _BOTTLENECK, "downsample", "act3")


def _features(classes: str, stem: str, rest: str) -> None:
    reads = f"{stem} grad_checkpointing torch jit is_scripting checkpoint_seq {rest}"
    block(classes, reads, {"grad_checkpointing": False}, method="forward_features")(
        lambda m: None if m.grad_checkpointing else parts(m, f"{stem} {rest}")
    )


_features("ResNet", "conv1 bn1 act1 maxpool", "layer1 layer2 layer3 layer4")
_features("EfficientNet", "conv_stem bn1", "blocks conv_head bn2")
_features("MobileNetV3", "conv_stem bn1", "blocks")


def _mobile_block(classes: str, names: str) -> None:
    def steps(m: Any) -> Steps:
        lacks_s2d = names.startswith("conv_s2d") and m.conv_s2d is None
        layers = names.removeprefix("conv_s2d bn_s2d") if lacks_s2d else names
        return _skipped(m, layers, m.has_skip, "drop_path")

    examples = {"has_skip": True}, {"has_skip": False, "conv_s2d": None}
    block(classes, f"{names} has_skip drop_path", *examples)(steps)


_mobile_block("ConvBnAct", "conv bn1 aa")
_mobile_block("DepthwiseSeparableConv", "conv_s2d bn_s2d conv_dw bn1 aa se conv_pw bn2")
_mobile_block("InvertedResidual", "conv_s2d bn_s2d conv_pw bn1 conv_dw bn2 aa se conv_pwl bn3")
_mobile_block("EdgeResidual", "conv_exp bn1 aa se conv_pwl bn2")
_mobile_block("UniversalInvertedResidual", "dw_start pw_exp dw_mid se pw_proj dw_end layer_scale")


@block("SqueezeExcite", "mean conv_reduce act1 conv_expand gate")
def _squeeze_excite(m: Any) -> Steps:
    return [FORK, _MEAN, *parts(m, "conv_reduce act1 conv_expand gate"), _SCALE]


@block("SEModule", "mean add_maxpool amax fc1 act bn fc2 gate", {"add_maxpool": False})
def _se_module(m: Any) -> Steps:
    return None if m.add_maxpool else [FORK, _MEAN, *parts(m, "fc1 bn act fc2 gate"), _SCALE]


@block("ConvNormAct", "conv bn getattr aa", {}, {"aa": None})
def _conv_norm_act(m: Any) -> Steps:
    return [*parts(m, "conv bn"), getattr(m, "aa", None)]


chain("ConvMlp", "fc1 norm act drop fc2")

# transformers

chain("ResNetConvLayer RegNetConvLayer", "convolution normalization activation")
chain("ResNetShortCut RegNetShortCut", "convolution normalization")
chain("EfficientNetEmbeddings", "padding convolution batchnorm activation")
chain("EfficientNetExpansionLayer", "expand_conv expand_bn expand_act")


@block("ResNetBasicLayer ResNetBottleNeckLayer", "layer shortcut activation")
def _resnet_layer(m: Any) -> Steps:
    return _residual(m, "layer", "shortcut", "activation")


def _padded_as_in_tensorflow(conv: Any, x: Tensor) -> Tensor:
    sides = []
    for dim in (-1, -2):
        total = torch.sym_max(conv.kernel_size[dim] - 1 - (x.shape[dim] - 1) % conv.stride[dim], 0)
        sides += [total // 2, total - total // 2]
    return F.pad(x, sides)


def _mobilenet_example(tf_padding: bool, stride: int) -> dict[str, Any]:
    conv = StandIn("convolution", stride=(stride, 1), kernel_size=(3, 4), dilation=(1, 1))
    return {"config": SimpleNamespace(tf_padding=tf_padding), "convolution": conv}


@block(
    "MobileNetV1ConvLayer MobileNetV2ConvLayer",
    "config tf_padding apply_tf_padding convolution normalization activation",
    *(_mobilenet_example(*each) for each in ((True, 2), (True, 3), (False, 1))),
)
def _mobilenet_conv(m: Any) -> Steps:
    layers = parts(m, "convolution normalization activation")
    if not m.config.tf_padding or layers[0].kernel_size == (1, 1):
        return layers
    if layers[0].dilation != (1, 1):  # the two versions then pad differently
        return None
    return [AnyLayout(partial(_padded_as_in_tensorflow, layers[0])), *layers]


_INVERTED = "expand_1x1 conv_3x3 reduce_1x1"


@block("MobileNetV2InvertedResidual", f"{_INVERTED} use_residual", *either("use_residual"))
def _inverted_residual(m: Any) -> Steps:
    return _skipped(m, _INVERTED, m.use_residual, "", ADD_TO_KEPT)


_DEPTHWISE = "depthwise_conv depthwise_norm depthwise_act"


@block(
    "EfficientNetDepthwiseLayer",
    f"stride depthwise_conv_pad {_DEPTHWISE}",
    *({"stride": each} for each in (1, 2)),
)
def _depthwise_layer(m: Any) -> Steps:
    return [m.depthwise_conv_pad if m.stride == 2 else None, *parts(m, _DEPTHWISE)]


_EXCITE = "squeeze reduce act_reduce expand act_expand"


@block("EfficientNetSqueezeExciteLayer", f"{_EXCITE} torch mul")
def _squeeze_excite_layer(m: Any) -> Steps:
    return [FORK, *parts(m, _EXCITE), Join(lambda x, kept: kept * x)]


@block(
    "EfficientNetFinalBlockLayer",
    "project_conv project_bn apply_dropout dropout",
    *either("apply_dropout"),
)
def _final_layer(m: Any, hidden_states: Tensor) -> Steps:
    """Its first argument is the shortcut."""
    steps = [lambda _: hidden_states, *parts(m, "project_conv project_bn")]
    return [FORK, *steps, m.dropout, ADD] if m.apply_dropout else steps


@block(
    "ConvNextLayer",
    "dwconv permute layernorm pwconv1 act pwconv2 layer_scale_parameter drop_path",
    *({"layer_scale_parameter": each} for each in (0.5, None)),
)
def _convnext_layer(m: Any) -> Steps:
    scale = m.layer_scale_parameter
    return [
        *(FORK, m.dwconv, lambda x: x.permute(0, 2, 3, 1)),
        *parts(m, "layernorm pwconv1 act pwconv2"),
        lambda x: (x if scale is None else scale * x).permute(0, 3, 1, 2),
        *(m.drop_path, ADD_TO_KEPT),
    ]
