"""Stacks of the real folding models' blocks, and the ways in which their programs call them."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from cudakern.bench.packages import imported

_SINGLE_WIDTH = 384


class Model(NamedTuple):
    package: str
    build: Callable[[int], nn.Module]
    """A stack of this many blocks."""
    call: Callable[..., tuple[Tensor, ...]]
    """Takes the stack, whether to ask for cuEquivariance, and then the inputs."""
    setting: str
    """Of `precisions.SETTINGS`."""
    width: int = 128
    batch: tuple[int, ...] = (1,)
    training_setting: str | None = None
    """If it is another."""

    def make_inputs(self, n: int, dtype: torch.dtype, device: str) -> tuple[Tensor, ...]:
        """z, s, and their masks."""
        pairs, singles = (*self.batch, n, n), (*self.batch, n)
        with torch.device(device):
            z = torch.randn(*pairs, self.width, dtype=dtype)
            s = torch.randn(*singles, _SINGLE_WIDTH, dtype=dtype)
            return z, s, torch.ones(pairs), torch.ones(singles)


@torch.no_grad()
def randomised(stack: nn.Module) -> nn.Module:
    """A fresh model holds zeros, behind which any mistake would hide."""
    for name, parameter in stack.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        spread = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.1
        parameter.normal_(float(is_scale), spread)
    return stack.eval()


def _boltz(blocks: int) -> Any:
    return imported("boltz.model.layers.pairformer").PairformerModule(
        _SINGLE_WIDTH, 128, blocks, v2=True, activation_checkpointing=True
    )


def _call_boltz(stack: Any, kernels: bool, z: Tensor, s: Tensor, *masks: Tensor) -> Any:
    with torch.inference_mode(not stack.training):
        return stack(s, z, *reversed(masks), use_kernels=kernels)


def _protenix(blocks: int, **options: Any) -> Any:
    module = imported("protenix.model.modules.pairformer")
    with mock.patch.dict(os.environ, LAYERNORM_TYPE="torch"):
        return module.PairformerStack(n_blocks=blocks, blocks_per_ckpt=1, **options)


def _call_protenix(stack: Any, kernels: bool, z: Tensor, s: Tensor, *_: Tensor) -> Any:
    flags = ("triangle_multiplicative", "triangle_attention")
    kinds = dict.fromkeys(flags, "cuequivariance" if kernels else "torch")
    return stack(s, z, None, inplace_safe=not stack.training, **kinds)


def _openfold3(blocks: int) -> Any:
    initial = imported("openfold3.projects.of3_all_atom.config.linear_init_config").pairformer_init
    stack = imported("openfold3.core.model.latent.pairformer").PairFormerStack
    sizes = _SINGLE_WIDTH, 128, 24, 16, 128, 32, 4, blocks
    return stack(*sizes, "swiglu", 4, 0.25, False, 1, 1e9, initial, use_reentrant=False)


def _call_openfold3(stack: Any, kernels: bool, z: Tensor, s: Tensor, *masks: Tensor) -> Any:
    """Block by block, with the chunks that its tuner settles on where memory is plentiful."""
    if stack.training:
        return stack(s, z, *reversed(masks), use_cueq_triangle_kernels=kernels)
    chunks = {"chunk_size": 1024, "_attn_chunk_size": 1024 if kernels else 256}
    flags = {"inplace_safe": True, "use_cueq_triangle_kernels": kernels}
    with torch.inference_mode():
        for block in stack.blocks:
            s, z = block(s, z, *reversed(masks), **chunks, **flags)
    return s, z


def _esmfold2(blocks: int) -> Any:
    """With bf16 matrices and fp32 norms, as transformers loads it."""
    module = imported("transformers.models.esmfold2.modeling_esmfold2")
    stack = module.EsmFold2PairUpdateStack(module.EsmFold2Config(), blocks)
    for layer in stack.modules():
        if isinstance(layer, nn.Linear):
            layer.bfloat16()
    return stack


MODELS = {
    "boltz": Model("boltz", _boltz, _call_boltz, "autocast"),
    "protenix": Model("protenix", _protenix, _call_protenix, "mixed", batch=()),
    "protenix2": Model(
        "protenix",
        partial(_protenix, c_z=256, hidden_scale_up=True),
        _call_protenix,
        "mixed",
        width=256,
        batch=(),
    ),
    "openfold3": Model(
        "openfold3", _openfold3, _call_openfold3, "tf32", training_setting="autocast"
    ),
    "esmfold2": Model(
        "transformers",
        _esmfold2,
        lambda stack, _, z, s, pair_mask, mask: (stack(z, pair_mask),),
        "bf16",
        width=256,
    ),
}
