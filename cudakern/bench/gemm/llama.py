"""One of transformers' Llama decoder layers in bf16 inference, with and without `accelerate`."""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cudakern.acceleration.convert import accelerate
from cudakern.bench import cublas, speed
from cudakern.bench.case import Case, Inputs, Part
from cudakern.bench.words import Words

GRAMMAR = "llama:TOKENS[,hHIDDEN][,iINTERMEDIATE][,qQUERY_HEADS][,kKEY_HEADS][,compile]"


class _Inputs(NamedTuple):
    """The layers are among them, so that they are freed after their row."""

    x: Tensor
    rotation: tuple[Tensor, Tensor]
    accelerated: nn.Module
    eager: nn.Module


def case(text: str) -> Case:
    """For text such as "llama:4096", one causal sequence. The defaults are Llama 3 8B's sizes.

    With "compile", `torch.compile` is timed too.
    """
    words = Words(text, GRAMMAR)
    (tokens,) = words.sizes("tokens", {1})
    sizes = {"hidden size": 4096, "intermediate size": 14336, "query heads": 32, "key heads": 8}
    hidden, intermediate, heads, key_heads = (words.option(x, [sizes[x]])[0] for x in sizes)
    compiles = words.flag("compile")
    words.finish()
    if hidden % (2 * heads) or heads % key_heads:
        raise words.error("the heads must have an even size, and share the key heads evenly")
    options = {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }
    return Case(
        words.label,
        lambda x, rotation, accelerated, _: _step(accelerated, x, rotation),
        lambda x, rotation, _, eager: _step(eager, x, rotation),
        partial(_make_inputs, tokens, options),
        stages=(),
        global_state=lambda _: cublas.tf32(False),
        packages=("transformers",),
        exact=_exact,
        measure=partial(speed.model_row, compiles=compiles),
        is_one_call=False,
    )


@torch.no_grad()
def _make_inputs(tokens: int, options: dict[str, int], device: str) -> Inputs:
    from transformers.models.llama import modeling_llama as llama  # noqa: PLC0415  # optional

    config = llama.LlamaConfig(**options, attn_implementation="sdpa")
    with torch.device(device):
        layer = llama.LlamaDecoderLayer(config, layer_idx=0).eval()
        for each in layer.parameters():  # so that each branch adds as much as x holds
            each.normal_(0, each.shape[1] ** -0.5 if each.dim() == 2 else 1)
        x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16)
        rotation = llama.LlamaRotaryEmbedding(config).to(device)(x, torch.arange(tokens)[None])
    layer.bfloat16()
    return _Inputs(x, rotation, accelerate(copy.deepcopy(layer)), layer)


@torch.no_grad()
def _step(layer: Any, x: Tensor, rotation: tuple[Tensor, ...]) -> Tensor:
    result = layer(x, position_embeddings=rotation)
    y: Tensor = result[0] if isinstance(result, tuple) else result  # a tuple in older versions
    return y


def _exact(x: Tensor, rotation: tuple[Tensor, ...], _: nn.Module, eager: nn.Module) -> Part:
    """The reference is in fp32."""
    wide = copy.deepcopy(eager).float()
    return ..., _step(wide, x.float(), tuple(each.float() for each in rotation)).double()
