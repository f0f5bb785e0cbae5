"""Launches the variants of triangle attention, its layer, the transition and `pair_bias`.

    python -m tests.gpu.launch_pairwise [PART PARTS]

It is a program to run under compute-sanitizer. With PART, it runs every PARTS-th variant from that
one on.
"""

import sys

import torch

import cudakern as ck
from tests.fixtures.calls import assert_accurate, tensors_of
from tests.fixtures.variants import runs_here
from tests.gpu.initcheck import plainly_stored_products
from tests.pairwise.calls import random_call, without_extras
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION, describe, eager, exact, run
from tests.pairwise.values import LOGITS, MASKS
from tests.pairwise.variants import VARIANTS, accepts, modes_of, sizes_for


def _unchanged(call):
    return call


def _with_mask(kind):
    return lambda call: call | {"mask": MASKS[kind](call["mask"])}


def _with_lengths(call):
    return call | {"mask": None, "kv_lengths": torch.tensor([0, 70, 999]).int().view(3, 1, 1, 1)}


# N, whether the widths are ragged, the rest of the call, and a change to it. The last of each op
# but the layer has more tiles than an H100 has SMs.
CALLS = {
    CORE: [
        (128, False, {"rows": 2}, without_extras),
        (37, True, {"keys": 139}, _with_lengths),
        (21, True, {"keys": 200, "rows": 5}, _with_mask("tiles that differ by row")),
        (21, False, {"keys": 200}, LOGITS["rising logits"]),
        (9, False, {"keys": 70, "rows": 150}, _with_mask("some rows hidden")),
    ],
    LAYER: [
        (16, False, {}, without_extras),
        (11, True, {"node": "ending", "transpose_bias": True, "residual": True}, _unchanged),
        (37, False, {"inplace": True, "residual": True}, _unchanged),
    ],
    TRANSITION: [
        (8, False, {}, without_extras),
        (11, True, {"gated": False, "activation": "relu", "residual": True}, _unchanged),
        (131, False, {"inplace": True, "residual": True}, _unchanged),
    ],
    PAIR_BIAS: [
        (8, False, {}, without_extras),
        (17, True, {}, _unchanged),
        (131, False, {}, _unchanged),
    ],
}


def launch(variant, op, setting, n, is_ragged, keywords, change):
    def call_of(is_ragged):
        sizes = sizes_for(variant, op, is_ragged)
        return change(random_call(op, "cpu", setting, n, (), **sizes, **keywords))

    call = call_of(is_ragged)
    call = call if accepts(variant, call) else call_of(False)
    on_gpu = call | {name: each.cuda() for name, each in tensors_of(call).items()}
    with ck.tuning("off"), plainly_stored_products(), ck.force(variant.name):
        result = run(on_gpu).cpu()
    assert_accurate(result, eager(call), exact(call), f"{variant.name} {describe(call)}")


def main(part=0, parts=1):
    torch.manual_seed(0)
    for variant in filter(runs_here, VARIANTS[part::parts]):
        modes = modes_of(variant, "cpu")
        assert modes, f"{variant.name} accepts no call"
        for op in dict(modes):
            settings = [setting for each, setting in modes if each == op]
            for index, rest in enumerate(CALLS[op]):
                launch(variant, op, settings[index % len(settings)], *rest)
        print(f"{variant.name}: all calls right", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
