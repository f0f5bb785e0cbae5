"""The MLPs of PyTorch's, timm's and transformers' transformers, and the layers that add them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern.acceleration.blocks.steps import ADD, ADD_TO_KEPT, FORK, Fork, Gate
from cudakern.acceleration.blocks.table import Steps, block, chain, either, parts
from cudakern.acceleration.blocks.trial import StandIn
from cudakern.acceleration.policy import ATTENTION_LAYER

chain("Mlp", "fc1 act drop1 norm fc2 drop2")
chain("ViTMLP CLIPMLP", "fc1 activation_fn fc2")
chain("GPT2MLP", "c_fc act c_proj dropout")
chain("BertIntermediate", "dense intermediate_act_fn")


def _feed_forward(classes: str, last: str) -> None:
    block(classes, f"linear2 dropout activation linear1 {last}", method="_ff_block")(
        lambda m: parts(m, f"linear1 activation dropout linear2 {last}")
    )


_feed_forward("TransformerEncoderLayer", "dropout2")
_feed_forward("TransformerDecoderLayer", "dropout3")


@block("SwiGLU", "fc1_g fc1_x act drop1 norm fc2 drop2")
def _swiglu(m: Any) -> Steps:
    return [Gate(*parts(m, "fc1_g act fc1_x")), *parts(m, "drop1 norm fc2 drop2")]


@block(
    "LlamaMLP MistralMLP Qwen2MLP Qwen3MLP GemmaMLP Gemma2MLP", "down_proj act_fn gate_proj up_proj"
)
def _gated_mlp(m: Any) -> Steps:
    gate, activation, up, down = parts(m, "gate_proj act_fn up_proj down_proj")
    return [Gate(gate, activation, up), down]


@block("Phi3MLP EsmFold2SwiGLU", "gate_up_proj chunk activation_fn down_proj")
def _halved_mlp(m: Any) -> Steps:
    both, activation, down = parts(m, "gate_up_proj activation_fn down_proj")
    return [Gate(both, activation), down]


@block("BertOutput BertSelfOutput", "dense dropout LayerNorm")
def _bert_output(m: Any, input_tensor: Tensor) -> Steps:
    dense, dropout, norm = parts(m, "dense dropout LayerNorm")
    return [Fork(input_tensor), dense, dropout, ADD, norm]


def _t5_output(m: Any) -> list[Any]:
    """T5 keeps this layer in fp32 in an fp16 model."""
    dropout, wo = parts(m, "dropout wo")

    def cast(x: Tensor) -> Tensor:
        is_cast = isinstance(wo.weight, Tensor) and wo.weight.dtype != torch.int8
        return x.to(wo.weight.dtype) if is_cast else x

    return [dropout, cast, wo]


_T5_OUTPUT = "dropout isinstance wo weight torch Tensor dtype int8 to"


@block("T5DenseActDense", f"wi act {_T5_OUTPUT}")
def _t5_mlp(m: Any) -> Steps:
    return [*parts(m, "wi act"), *_t5_output(m)]


@block("T5DenseGatedActDense", f"act wi_0 wi_1 {_T5_OUTPUT}")
def _t5_gated_mlp(m: Any) -> Steps:
    return [Gate(*parts(m, "wi_0 act wi_1")), *_t5_output(m)]


@block("T5LayerFF", "layer_norm DenseReluDense dropout")
def _t5_layer(m: Any) -> Steps:
    return [FORK, *parts(m, "layer_norm DenseReluDense dropout"), ADD_TO_KEPT]


def _attention(*names: str) -> dict[str, Any]:
    return {name: StandIn(name, gives_pair=True) for name in names}


def _pre_norm_layer(
    classes: str, first: str, second: str, drops: tuple[str, str] = ("", "")
) -> None:
    """Attention and an MLP, each after a norm and added to its input."""

    def steps(m: Any, **given: Any) -> Steps:
        norm, attention, *drop = parts(m, f"{first} self_attn {drops[0]}")
        attend = lambda x: attention(hidden_states=x, **given)[0]  # noqa: E731
        mlp = parts(m, f"{second} mlp {drops[1]}")
        return [FORK, norm, attend, *drop, ADD_TO_KEPT, FORK, *mlp, ADD_TO_KEPT]

    block(
        classes,
        f"{first} self_attn {drops[0]} {second} mlp {drops[1]}",
        _attention("self_attn"),
        least=ATTENTION_LAYER,
    )(steps)


_NORMS = "input_layernorm", "post_attention_layernorm"
_pre_norm_layer(
    "LlamaDecoderLayer MistralDecoderLayer Qwen2DecoderLayer Qwen3DecoderLayer GemmaDecoderLayer",
    *_NORMS,
)
_pre_norm_layer("Phi3DecoderLayer", *_NORMS, ("resid_attn_dropout", "resid_mlp_dropout"))
_pre_norm_layer("CLIPEncoderLayer", "layer_norm1", "layer_norm2")


@block(
    "ViTLayer",
    "layernorm_before attention dropout layernorm_after mlp",
    _attention("attention"),
    least=ATTENTION_LAYER,
)
def _vit_layer(m: Any, attention_mask: Any, **given: Any) -> Steps:
    first, attention, drop, *mlp = parts(
        m, "layernorm_before attention dropout layernorm_after mlp"
    )
    attend = lambda x: attention(x, attention_mask, **given)[0]  # noqa: E731
    return [FORK, first, attend, drop, ADD, FORK, *mlp, drop, ADD]


def _whisper_branch(m: Any, *steps: Any) -> list[Any]:
    return [FORK, *steps, _dropout(m, m.dropout), ADD_TO_KEPT]


def _whisper_mlp(m: Any) -> list[Any]:
    first = parts(m, "final_layer_norm fc1 activation_fn")
    return _whisper_branch(m, *first, _dropout(m, m.activation_dropout), m.fc2)


def _dropout(m: Any, rate: float) -> Any:
    return partial(F.dropout, p=rate) if m.training and rate else None


def _clamped_in_fp16(x: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max - 1000
    return x.clamp(-limit, limit) if x.dtype == torch.float16 else x


_WHISPER_START = "self_attn_layer_norm self_attn nn functional dropout training"
_WHISPER_MLP = "final_layer_norm activation_fn fc1 activation_dropout fc2"
_WHISPER_EXAMPLES = [
    _attention("self_attn", "encoder_attn") | {"dropout": 0.25, "activation_dropout": 0.5} | mode
    for mode in either("training")
]


@block(
    "WhisperEncoderLayer",
    f"{_WHISPER_START} {_WHISPER_MLP} dtype torch float16 finfo max clamp",
    *_WHISPER_EXAMPLES,
)
def _whisper_encoder_layer(m: Any, **given: Any) -> Steps:
    attend = lambda x: m.self_attn(hidden_states=x, **given)[0]  # noqa: E731
    return [*_whisper_branch(m, m.self_attn_layer_norm, attend), *_whisper_mlp(m), _clamped_in_fp16]


@block(
    "WhisperDecoderLayer",
    f"{_WHISPER_START} encoder_attn_layer_norm encoder_attn {_WHISPER_MLP}",
    *_WHISPER_EXAMPLES,
)
def _whisper_decoder_layer(
    m: Any,
    attention_mask: Any,
    encoder_hidden_states: Any,
    encoder_attention_mask: Any,
    use_cache: bool,
    **given: Any,
) -> Steps:
    attend = lambda x: m.self_attn(x, attention_mask=attention_mask, **given)[0]  # noqa: E731
    steps = _whisper_branch(m, m.self_attn_layer_norm, attend)
    if encoder_hidden_states is not None:
        keys = {"key_value_states": encoder_hidden_states, "attention_mask": encoder_attention_mask}
        cross = lambda x: m.encoder_attn(x, **keys, **given)[0]  # noqa: E731
        steps += _whisper_branch(m, m.encoder_attn_layer_norm, cross)
    return [*steps, *_whisper_mlp(m)]
