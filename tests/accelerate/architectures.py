"""Small forms of the libraries' models, each of one float tensor, and what is fused in them."""

from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import nn

WIDTH, LAYERS = 16, 2


class Architecture(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    fused: dict[str, int] | None
    """In inference. None where that is not the point."""

    def input(self, device):
        return torch.randn(self.shape, device=device, dtype=torch.float64)


def of_timm(name, fused=None, size=(33, 36), **options):
    return Architecture(
        lambda: timm.create_model(name, num_classes=8, **options), (3, 3, *size), fused
    )


def of_torchvision(name, fused=None, **options):
    make = torchvision.models.get_model
    return Architecture(lambda: make(name, num_classes=8, **options), (3, 3, 33, 36), fused)


class Hidden(nn.Module):
    """From embeddings, images or audio features to the last hidden state."""

    def __init__(self, kind, config, keyword):
        super().__init__()
        self.model, self.keyword = getattr(transformers, kind)(config), keyword
        # Dynamo 2.7 fails inside transformers' own cache.
        is_cached = getattr(config, "use_cache", False)
        self.has_untraceable_cache = is_cached and torch.__version__ < "2.8"

    def forward(self, x):
        given = {self.keyword: x}
        if self.model.config.is_encoder_decoder:
            given["decoder_inputs_embeds"] = x.flatten(1)[:, : 3 * WIDTH].view(-1, 3, WIDTH)
        if self.has_untraceable_cache and torch.compiler.is_dynamo_compiling():
            given["use_cache"] = False
        return self.model(**given).last_hidden_state


def of_transformers(name, fused, shape, keyword, **options):
    def make():
        config = getattr(transformers, f"{name}Config")(**options, attn_implementation="eager")
        return Hidden(f"{name}Model", config, keyword)

    return Architecture(make, shape, fused)


def cnn(name, fused, **options):
    return of_transformers(name, fused, (3, 3, 33, 36), "pixel_values", **options)


_SIZES = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": LAYERS}
_TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def in_each_layer(*ops):
    return {op: LAYERS * ops.count(op) for op in ops}


def text(name, *ops, **options):
    options = _SIZES | _TOKENS | options
    return of_transformers(
        name, in_each_layer(*ops) or None, (2, 5, WIDTH), "inputs_embeds", **options
    )


def decoder(name, *ops, **options):
    return text(name, *ops, **{"num_key_value_heads": 1, "head_dim": 8} | options)


def vision(name, *ops, **options):
    options = _SIZES | {"image_size": 8, "patch_size": 4} | options
    return of_transformers(
        name, in_each_layer(*ops) or None, (2, 3, 8, 8), "pixel_values", **options
    )


def resnet(blocks, convs_a_block, shortcuts):
    """Each block's last convolution takes the add. The stem is like the others."""
    return {
        "conv norm relu": 1 + blocks * (convs_a_block - 1),
        "conv norm add relu": blocks,
        "conv norm": shortcuts,
    }


def inverted(blocks, skips, activation):
    """A stem, a head, and blocks that expand (but for the first), filter and project."""
    return {
        f"conv norm {activation}": 2 * blocks + 1,
        "conv norm add": skips,
        "conv norm": blocks - skips,
    }


def small_convnext():
    stages = [(8, 16, 1), (16, None, 2)]
    blocks = [torchvision.models.convnext.CNBlockConfig(*each) for each in stages]
    return torchvision.models.ConvNeXt(blocks, 0.2, num_classes=8)


def torch_transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, activation="gelu")
    return nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)


_B0 = inverted(16, 9, "silu")
_SQUEEZES = {"conv silu": 16, "conv sigmoid": 16}
# Of 15 blocks, the first 6 use ReLU and 8 squeeze. The gate, a hard sigmoid, is not fused.
_V3 = {"conv norm relu": 11, "conv norm hardswish": 20, "conv norm add": 10, "conv norm": 5}
_V3 |= {"conv relu": 8}
_NARROW = {"embedding_size": 8, "hidden_sizes": [16, 32, 48, 64]}
_VIT = {"img_size": 32, "embed_dim": WIDTH, "depth": LAYERS, "num_heads": 2, "size": (32, 32)}
_LLAMA, _BERT = ("pair silu", "linear add"), ("linear gelu", "linear add", "linear add")
_EXPERTS = {"experts_implementation": "eager", "num_experts_per_tok": 2}
_T5 = {"d_ff": 24, "d_kv": 8, "num_decoder_layers": LAYERS, "use_cache": False}
_WHISPER = {"d_model": WIDTH, "num_mel_bins": 8, "max_source_positions": 5, "suppress_tokens": None}
_WHISPER |= {"decoder_start_token_id": 1, "dropout": 0.1, "activation_dropout": 0.2}
_WHISPER |= {"use_cache": False}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": LAYERS, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}

ARCHITECTURES = {
    "torchvision/resnet18": of_torchvision("resnet18", resnet(8, 2, 3)),
    "torchvision/resnext": Architecture(
        lambda: torchvision.models.ResNet(
            torchvision.models.resnet.Bottleneck, [2, 1, 1, 1], 8, groups=2, width_per_group=4
        ),
        (3, 3, 33, 36),
        resnet(5, 3, 4),
    ),
    "torchvision/mobilenet_v2": of_torchvision(
        "mobilenet_v2", inverted(17, 10, "relu6"), width_mult=0.5
    ),
    "torchvision/mobilenet_v3": of_torchvision(
        "mobilenet_v3_large", _V3 | {"linear hardswish": 1}, width_mult=0.75
    ),
    "torchvision/efficientnet": of_torchvision("efficientnet_b0", _B0 | _SQUEEZES),
    "torchvision/convnext": Architecture(small_convnext, (3, 3, 33, 36), {"linear gelu": 3}),
    "torchvision/regnet": of_torchvision("regnet_y_400mf"),
    "torchvision/shufflenet": of_torchvision("shufflenet_v2_x0_5"),
    "torchvision/squeezenet": of_torchvision("squeezenet1_1"),
    "torchvision/googlenet": of_torchvision(
        "googlenet", {"conv norm relu": 57}, aux_logits=False, init_weights=False
    ),
    "timm/resnet50": of_timm("resnet50", resnet(16, 3, 4), channels=(4, 8, 12, 16)),
    "timm/seresnet": of_timm("seresnet18", channels=(16,) * 4, drop_path_rate=0.3),
    "timm/resnet_d_blur": of_timm("resnetblur50d", channels=(4,) * 4, layers=(1, 1, 2, 1)),
    "timm/mobilenetv1": of_timm("mobilenetv1_100", {"conv norm relu6": 27}),
    "timm/mobilenetv2": of_timm("mobilenetv2_050", inverted(17, 10, "relu6")),
    "timm/mobilenetv3": of_timm("mobilenetv3_large_100", _V3),
    "timm/mobilenetv4": of_timm("mobilenetv4_conv_small_050"),
    "timm/tf_efficientnet": of_timm("tf_efficientnet_b0", _B0 | _SQUEEZES),
    "timm/efficientnet_v2": of_timm("test_efficientnet"),
    "timm/efficientnet_group_norm": of_timm("test_efficientnet_gn"),
    "timm/convnext": of_timm("convnext_atto", {"conv gelu": 12}, dims=(8, 16, 24, 32)),
    "timm/byobnet": of_timm("test_byobnet"),
    "timm/nfnet": of_timm("test_nfnet"),
    "timm/ghostnet": of_timm("ghostnet_050"),
    "timm/regnet": of_timm("regnety_002"),
    "timm/vit": of_timm("vit_tiny_patch16_224", in_each_layer("linear gelu"), **_VIT),
    "timm/eva": of_timm("eva02_base_patch16_clip_224", in_each_layer("pair silu"), **_VIT),
    "timm/mixer": of_timm("mixer_s16_224", size=(32, 32), img_size=32),
    "timm/mambaout": of_timm("test_mambaout"),
    "transformers/resnet50": cnn("ResNet", resnet(16, 3, 4), **_NARROW),
    "transformers/resnet18": cnn(
        "ResNet", resnet(8, 2, 4), layer_type="basic", depths=[2] * 4, **_NARROW
    ),
    "transformers/regnet": cnn("RegNet", None, depths=[1, 2, 1, 1], groups_width=8, **_NARROW),
    "transformers/mobilenet_v1": cnn("MobileNetV1", {"conv norm relu6": 27}, depth_multiplier=0.25),
    "transformers/mobilenet_v2": cnn(
        "MobileNetV2", inverted(17, 10, "relu6"), depth_multiplier=0.5
    ),
    "transformers/efficientnet": cnn(
        "EfficientNet",
        _B0 | _SQUEEZES | {"conv norm silu": 32},
        width_coefficient=0.5,
        depth_coefficient=1.0,
        hidden_dim=640,
    ),
    "transformers/convnext": cnn(
        "ConvNext", {"linear gelu": 5}, hidden_sizes=[8, 16, 24, 32], depths=[1, 1, 2, 1]
    ),
    "transformers/llama": decoder("Llama", *_LLAMA),
    "transformers/llama_with_biases": decoder(
        "Llama", "pair gelu", "linear add", mlp_bias=True, hidden_act="gelu"
    ),
    "transformers/llama_with_relu2": decoder("Llama", "linear add", hidden_act="relu2"),
    "transformers/mistral": decoder("Mistral", *_LLAMA),
    "transformers/qwen2": decoder("Qwen2", *_LLAMA),
    "transformers/qwen3": decoder("Qwen3", *_LLAMA),
    "transformers/gemma": decoder("Gemma", "pair gelu_tanh", "linear add"),
    "transformers/gemma2": decoder("Gemma2", "pair gelu_tanh"),
    "transformers/phi3": decoder("Phi3", "halves silu", "linear add", resid_pdrop=0.1),
    "transformers/olmo2": decoder("Olmo2", "pair silu"),
    "transformers/granite": decoder("Granite", "pair silu", residual_multiplier=0.5),
    "transformers/mixtral": decoder(
        "Mixtral", "grouped", "grouped", num_local_experts=4, **_EXPERTS
    ),
    "transformers/qwen3_moe": decoder(
        "Qwen3Moe", "grouped", "grouped", num_experts=7, moe_intermediate_size=8, **_EXPERTS
    ),
    "transformers/gpt2": text("GPT2", "linear gelu_tanh"),
    "transformers/gpt_neox": text("GPTNeoX"),
    "transformers/falcon": text("Falcon"),
    "transformers/bert": text("Bert", *_BERT),
    "transformers/roberta": text("Roberta", *_BERT),
    "transformers/electra": text("Electra", *_BERT, embedding_size=WIDTH),
    "transformers/t5": text("T5", *("linear relu", "linear add") * 2, **_T5),
    "transformers/t5_gated": text(
        "T5", *("pair gelu_tanh", "linear add") * 2, feed_forward_proj="gated-gelu", **_T5
    ),
    "transformers/whisper": of_transformers(
        "Whisper",
        in_each_layer(
            "linear gelu", "linear gelu", "linear add"
        ),  # the encoder adds to a transpose
        (2, 8, 10),
        "input_features",
        **_WHISPER,
        **_TOKENS,
    ),
    "transformers/vit": vision("ViT", "linear gelu", "linear add"),
    "transformers/clip": vision("CLIPVision", "linear quick_gelu", "linear add"),
    "transformers/clip_with_gelu": vision(
        "CLIPVision", "linear gelu", "linear add", hidden_act="gelu"
    ),
    "transformers/siglip": vision("SiglipVision", vision_use_head=False),
    "transformers/dinov2": vision("Dinov2"),
    "transformers/beit": vision("Beit"),
    "torch/transformer": Architecture(
        torch_transformer, (5, 2, WIDTH), in_each_layer("linear gelu")
    ),
}
