"""Launches the backward passes of triangle attention, its layer, the transition and `pair_bias`.

    python -m tests.gpu.launch_pairwise_grad [PART PARTS]

It is a program to run under compute-sanitizer, as launch_pairwise is.
"""

import sys

import torch

import cudakern as ck
from tests.fixtures.calls import tensors_of
from tests.fixtures.variants import runs_here
from tests.gpu.initcheck import plainly_stored_products
from tests.pairwise.calls import random_call, with_dropout, without_extras
from tests.pairwise.gradients import check_gradients, gradients
from tests.pairwise.oracle import CORE, LAYER, TRANSITION
from tests.pairwise.values import MASKS
from tests.pairwise.variants import (
    GRADIENT_VARIANTS,
    LAYER_GRADIENT_VARIANTS,
    gradient_settings,
    ops_of_gradient,
    sizes_for,
)


def _on_gpu(function, call, names, upstream):
    moved = call | {name: each.cuda() for name, each in tensors_of(call).items()}
    with ck.tuning("off"), plainly_stored_products():
        return {name: x.cpu() for name, x in gradients(function, moved, names, upstream).items()}


def _calls_of_core(variant):
    """The last has more items than an H100 has SMs."""

    def call(n, is_ragged, **sizes):
        sizes |= sizes_for(variant, CORE, is_ragged)
        return random_call(CORE, "cpu", gradient_settings(variant)[0], n, (), **sizes)

    many = call(9, False, keys=70, rows=140, heads=2 if "_sm90_" in variant.name else 1)
    yield without_extras(call(128, False, rows=2, heads=1))
    yield call(37, True, keys=339)
    yield many | {"mask": MASKS["some rows hidden"](many["mask"])}


def _calls_of_layers(variant):
    """The last has more tiles than an H100 has SMs, so that a ring of weights goes round."""
    settings = gradient_settings(variant)
    for op in ops_of_gradient(variant):
        yield without_extras(random_call(op, "cpu", settings[0], 16, (), **sizes_for(variant, op)))
        ragged = random_call(op, "cpu", settings[-1], 11, **sizes_for(variant, op, True))
        yield with_dropout(ragged)["by rows"] if op == LAYER else ragged
    if TRANSITION in ops_of_gradient(variant):
        yield random_call(TRANSITION, "cpu", settings[0], 95, (), width=16, hidden=136)


def main(part=0, parts=1):
    torch.manual_seed(0)
    for variant in filter(runs_here, [*GRADIENT_VARIANTS, *LAYER_GRADIENT_VARIANTS][part::parts]):
        with ck.force(variant.name):
            for call in (
                _calls_of_layers(variant)
                if variant.op == "pairwise_grad"
                else _calls_of_core(variant)
            ):
                check_gradients(call, variant.name, through=_on_gpu)
        print(f"{variant.name}: all calls right", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
