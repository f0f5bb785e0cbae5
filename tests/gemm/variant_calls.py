"""Calls that together cover every code path of a matmul variant, in sizes that follow its tile.

A job is a function that yields calls of any form, each with the run-time arguments to force. A
variant runs those whose form it accepts.
"""

import itertools
from functools import partial

import torch

from cudakern.bench.cublas import tf32
from cudakern.dispatch.explain import query_of_call
from tests.fixtures.activations import ACTIVATIONS
from tests.fixtures.products import LAYOUTS
from tests.gemm.calls import Gated, Grouped, Linear, Pair, Plain, Scaled
from tests.gemm.variants import FP8

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
RESIDUALS = ("aligned", "unaligned", "transposed", "row", "column")
CLUSTERS = ("cluster_m=1", "cluster_m=2", "cluster_n=2", "cluster_m=2 cluster_n=2")
ORDERS = ("raster=0 swizzle=1", "raster=1 swizzle=2", "raster=0 swizzle=4")

DEFAULT = ("",)
"""No forced arguments, so the variant takes those that the cost model ranks first."""
UNSPLIT = ("split=1",)
EPILOGUES = ("split=1", "swap=1", "split=2", "swap=1 split=2")
"""A split moves the epilogue into the reduction, and a swap turns it on its side."""


def full_ragged_and_many_tiles(m, n, k, stages):
    sizes = [
        (2 * m, 2 * n, (stages + 2) * k),
        (m + 1, 2 * n - 1, 2 * k + 1),
        (m - 1, n + 8, 3 * k - 1),
        (1, 1, 1),
    ]
    for size, layout in itertools.product(sizes, LAYOUTS):
        yield Plain(size, layout), DEFAULT
        yield Scaled(size, layout, b_dtype=FP8[layout[0] == "t"], bias=torch.bfloat16), DEFAULT
    for size in sizes:
        yield Linear(size), DEFAULT
        yield Linear(size, activation="gelu", residual="aligned", kept=True), UNSPLIT
        yield Gated(size, kept=True), UNSPLIT
        yield Pair(size, bias=False), DEFAULT

    # Each of 132 blocks takes 4 or 5 tiles.
    many, odd = (23 * m - 3, 23 * n - 8, 3 * k), (23 * m - 3, 23 * n - 7, 2 * k)
    yield Plain(many), (*DEFAULT, "split=1", "swap=1", "cluster_m=2")
    yield Plain(odd, "tn", out=None), UNSPLIT
    yield Linear(many, "nn", activation="silu", residual="aligned", kept=True), CLUSTERS[:3]
    yield Gated((many[0], many[1] // 16 * 8, k), kept=True), CLUSTERS[:3]
    yield Scaled(many, bias=torch.float32), ("split=1", "swap=1", "cluster_n=2")


def batches_unaligned_inputs_and_outputs(m, n, k, _):
    size, odd = (m + 5, n + 8, k + 3), (m + 3, n + 5, 2 * k + 7)
    yield Plain(size, "nn", batch=(2, 3)), DEFAULT
    yield Plain(size, "nn", batch=(2, 3), b_batch=(1, 3)), DEFAULT
    yield Plain(size, "nn", batch=(2, 3), wide=True), DEFAULT
    yield Plain(odd, "nn", batch=(2, 3), wide=True), DEFAULT
    yield Plain(odd, out=None), EPILOGUES
    yield Plain(odd, wide=True, out=None), EPILOGUES
    yield Plain((200, 136, 96), batch=(2,), out="t"), ("swap=0", "swap=1")
    yield Linear(odd, batch=(2, 3), activation="silu", residual="aligned", kept=True), EPILOGUES
    yield Linear(size, batch=(2, 3), activation="gelu", residual="row", kept=True), UNSPLIT
    yield Gated(size, batch=(2, 3), kept=True), UNSPLIT
    yield Linear(size, weights=(1, 2)), EPILOGUES
    yield Pair(odd, aligned=False, weights=(1, 2, 3, 4)), UNSPLIT
    for layout in LAYOUTS:
        yield Plain(odd, layout, out="t", wide=layout[0] == "t"), EPILOGUES
        yield Plain(odd, layout, aligned=False, batch=(2,)), DEFAULT
        yield Scaled(odd, layout, aligned=False, bias=torch.float16), EPILOGUES[:2]
        form = Gated if layout[0] == layout[1] else Pair
        yield form(odd, layout, aligned=False, kept=layout[0] == "t"), UNSPLIT
    yield Linear(odd, aligned=False, activation="relu", residual="unaligned"), EPILOGUES


def every_kind_of_argument(m, n, k, _):
    size, orders = (9 * m - 7, 7 * n - 8, 7 * k + 9), itertools.cycle(ORDERS)
    clusters = (*CLUSTERS, "cluster_m=4", "cluster_n=4")
    arguments = [
        f"{cluster} swap={swap} split={split} {next(orders)}"
        for split, swap, cluster in itertools.product((1, 5), (0, 1), clusters)
    ]
    yield Linear(size, "nt"), arguments
    yield Linear(size, "nn", activation="gelu", residual="aligned", kept=True), arguments
    yield Plain(size, "tn"), arguments
    yield Plain(size, "tt"), arguments
    yield Gated(size, "nt", kept=True), arguments[:6]
    yield Gated(size, "tn"), arguments[:6]
    yield Pair(size, "nn"), arguments[:6]
    yield Scaled(size, bias=torch.bfloat16), arguments


def layers_that_divide_k(m, n, k, stages):
    """Each count of a cluster's layers gives the warps other owners."""
    layers = [f"cluster_k={count}" for count in (2, 3, 4)]
    layers += ["cluster_k=2 cluster_m=2", "cluster_k=2 cluster_n=2 narrow=1"]
    long, short = (3 * m - 7, 2 * n - 16, (4 * stages + 3) * k + 9), (m + 3, n + 3, 4 * k)
    yield Plain(long, "tn", batch=(2,)), [*layers, "cluster_k=3 split=2", "cluster_k=2 swap=1"]
    yield Plain((12 * m, 12 * n, 5 * k), wide=True), layers  # more than one wave
    yield Linear(long, activation="gelu", residual="aligned", kept=True), layers
    yield Linear(short, activation="relu", residual="row", nan_row=True), layers
    yield Gated(long, kept=True), layers[:4]


def shared_tiles_with_any_number_of_rows(*_):
    """The blocks of a cluster split a ragged tile's rows unevenly."""
    arguments = ("cluster_n=2", "cluster_n=4", "cluster_m=2 swap=1", "cluster_m=4 swap=1")
    for rows in (1, 2, 3, 7, 13, 33, 63, 70):
        yield Plain((rows, 600, 200)), arguments
        yield Scaled((rows, 600, 200)), arguments
    for columns in (1, 13, 40):
        yield Gated((600, columns, 200)), ("cluster_m=2", "cluster_m=4")


def neither_operand_along_k(m, n, k, stages):
    """A weight's gradient, whose stages a TF32 variant may transpose."""
    arguments = [f"{each} transpose=1" for each in (*CLUSTERS, "cluster_m=4", *EPILOGUES[1:])]
    yield Plain((2 * m, 2 * n, (2 * stages + 1) * k), "tn"), arguments
    yield Plain((3 * m - 8, n + 40, 3 * k + 5), "tn", batch=(2,)), arguments
    yield Linear((23 * m - 8, 23 * n - 8, 3 * k), "tn", activation="relu"), arguments[:4]


def both_operands_along_k(m, n, k, stages):
    """A layer's product, whose stages an exact variant may split into terms."""
    arguments = [f"{each} split_terms=1" for each in (*CLUSTERS, "cluster_m=4", *EPILOGUES[1:])]
    yield Plain((2 * m, 2 * n, (2 * stages + 1) * k)), arguments
    yield Plain((3 * m - 7, n + 3, 3 * k + 8), batch=(2,)), arguments
    yield Linear((23 * m - 8, 23 * n - 8, 3 * k), activation="relu", nan_row=True), arguments[:4]
    yield Gated((3 * m - 7, 2 * n + 8, (stages + 2) * k), kept=True), arguments[:5]


def narrowed_tiles(m, n, k, stages):
    """Three columns of tiles fill the GPU, so each size picks its own width."""
    for index, columns in enumerate(range(n - 8, max(n - 32, 0), -8)):
        size = (40 * m - 8, 3 * columns - 8 * (index % 2), (stages + 1) * k + 8)
        yield Plain(size, ("nt", "tt")[index % 2]), ("narrow=1", "narrow=1 cluster_m=2")
        fused = Linear((size[1] - 1, size[0], k), activation="relu", residual="aligned")
        yield fused, ("narrow=1 swap=1", "narrow=1 swap=1 cluster_n=2")
    yield Plain((m, 2 * n - 16, k), batch=(3,), out="t"), ("narrow=1", "narrow=1 cluster_n=4")


def all_that_it_offers_on_skinny_and_long_problems(*_):
    yield Plain((3, 1001, 1100)), None
    yield Plain((70, 45, 20000)), None
    yield Plain((33, 40, 2000), batch=(2, 2), wide=True), None
    yield Linear((5, 1000, 1100), activation="gelu_tanh", residual="aligned"), None
    yield Gated((5, 1000, 1100)), None
    yield Scaled((3, 1001, 4100), bias=torch.bfloat16), None


def epilogues(m, n, k, _):
    even, odd = (2 * m - 3, 2 * n - 8, 2 * k + 16), (m + 3, 2 * n + 3, 2 * k + 16)
    for number, name in enumerate(ACTIVATIONS):
        size, has_bias = (even, odd)[number % 2], number % 3 > 0
        yield Linear(size, bias=has_bias, activation=name, nan_row=True), EPILOGUES
        yield (Gated, Pair)[number >= 4](size, bias=has_bias, activation=name), UNSPLIT
    for number, (kind, size) in enumerate(itertools.product(RESIDUALS, (even, odd))):
        name = (None, "relu", "gelu")[number % 3]
        yield Linear(size, activation=name, residual=kind, kept=name == "gelu"), EPILOGUES
    yield Linear(even, bias=False, activation="silu", kept=True), EPILOGUES
    yield Pair(even, unbiased="gate", up="transposed", kept=True), UNSPLIT
    yield Pair(odd, unbiased="up", up="unaligned", activation="gelu", nan_row=True), UNSPLIT

    scales = itertools.cycle(["mn", "m", "n", "", "mn"])
    for number, (out, bias) in enumerate(itertools.product(FLOATS, (None, *FLOATS))):
        call = partial(Scaled, scales=next(scales), bias=bias, out_dtype=out, fast=number % 3 == 0)
        yield call(even, b_dtype=FP8[number % 2]), EPILOGUES
        yield call(odd, b_dtype=FP8[1 - number % 2]), EPILOGUES[:2]


def groups(m, n, k, stages):
    def ends(*lengths):
        return tuple(itertools.accumulate(lengths))

    arguments = [
        f"{each} swizzle={1 << number % 3} raster={number % 2}"
        for number, each in enumerate(CLUSTERS)
    ]
    long = (stages + 2) * k + 5
    uneven = ends(0, 1, m + 1, 0, 0, long, 7, m - 1, k, 0)
    yield Grouped((3 * m, 2 * n, 2 * m), offsets=ends(m, 2 * m)), (*DEFAULT, *arguments)
    for layout in LAYOUTS:
        yield Grouped((uneven[-1], n + 8, 2 * k + 8), layout, offsets=uneven), arguments
    trailing = uneven[-1] + 2 * m + 3
    yield Grouped((trailing, 2 * n - 8, long + 3), "nn", offsets=uneven, nan_row=m + 2), arguments
    yield Grouped((trailing, n + 5, k + 3), aligned=False, offsets=uneven), arguments[:2]
    yield Grouped((1, 1, 1), offsets=(1,)), DEFAULT
    yield Grouped((m + 1, 24, 40), offsets=(0, 0, 0)), arguments[:2]
    bad = (-5, 9, 3, -(1 << 31), m + 20, m, (1 << 31) - 1, 4, 10 * m)
    yield Grouped((2 * m + 7, n + 8, k + 8), offsets=bad), arguments
    # More groups than a warp has lanes, and in each pass several tiles for each SM.
    many = ends(*(group * 37 % (m + 50) * (group % 5 > 0) for group in range(70)))
    yield Grouped((many[-1] + 9, 5 * n - 8, 4 * n + 8), offsets=many), arguments[:3]


JOBS = (
    full_ragged_and_many_tiles,
    batches_unaligned_inputs_and_outputs,
    every_kind_of_argument,
    layers_that_divide_k,
    shared_tiles_with_any_number_of_rows,
    neither_operand_along_k,
    both_operands_along_k,
    narrowed_tiles,
    all_that_it_offers_on_skinny_and_long_problems,
    epilogues,
    groups,
)


def calls_for(tested, job):
    """The job's calls that the variant takes. Arguments of None stand for all that it offers."""
    for call, arguments in job(*tested.variant.tile, tested.variant.stages):
        if type(call) in tested.forms:
            yield tested.fit(call), arguments


def query_for(call):
    """The selector's question for the call on a described GPU."""
    device = "cpu" if call.weights else "meta"  # which has no autocast
    bound = call.bind(*call.passed(call.inputs(device)))
    with tf32(call.tf32), call.autocast(device):
        return query_of_call(bound.func, *bound.args, **bound.keywords)


def choices_for(tested, call, arguments):
    if arguments is not None:
        return tested.choices(call, arguments)
    name, ranking = tested.variant.name, query_for(call).ranking
    return [str(choice) for _, choice in ranking if choice.variant == name] or [name]
