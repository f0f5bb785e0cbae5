"""`nn.PairformerBlock` against itself, for the suite that shards it."""

import functools
from functools import partial

import torch
from torch import Tensor
from torch.func import functional_call

from cudakern.bench import training
from cudakern.bench.case import Case, Inputs
from cudakern.bench.pairwise.models import randomised
from cudakern.bench.words import Words
from cudakern.nn.pairformer import PairformerBlock

GRAMMAR = "pairformer-block:N[,train]"


def case(text: str) -> Case:
    """The inputs are z, its mask and the parameters, in bf16."""
    words = Words(text, GRAMMAR)
    (n,), trains = words.sizes("length", {1}), words.flag("train")
    words.finish()

    def make_inputs(device: str) -> Inputs:
        block = PairformerBlock(device=device, dtype=torch.bfloat16)
        randomised(block)
        z = torch.randn(1, n, n, block.width, device=device, dtype=torch.bfloat16)
        return z, torch.rand_like(z[..., 0]) < 0.9, *(each.detach() for each in block.parameters())

    forward = Case(words.label, _run, _run, make_inputs, (), has_floor=False, is_one_call=False)
    return training.case(forward, _run, torch.randn_like, False, mask=1) if trains else forward


def _run(z: Tensor, mask: Tensor, *parameters: Tensor) -> Tensor:
    named = dict(zip(dict(_empty().named_parameters()), parameters, strict=True))
    result: Tensor = functional_call(_empty(), named, (None, z, None, mask))[1]
    return result


# Without dropout, whose random numbers would differ in float64.
_empty = functools.cache(partial(PairformerBlock, dropout=0, device="meta"))
