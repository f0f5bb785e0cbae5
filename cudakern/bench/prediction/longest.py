"""The longest protein that Boltz-2 can predict in a given memory, before and after `accelerate`."""

import bisect
import gc
from functools import partial
from unittest import mock

import torch
from torch import nn

from cudakern.acceleration.convert import accelerate
from cudakern.bench import accuracy, speed
from cudakern.bench.case import Case
from cudakern.bench.prediction import boltz, cases
from cudakern.bench.prediction.shape import OPTIONS, Shape, weight_bytes
from cudakern.bench.words import Words
from cudakern.selection.budget import ALLOWANCE_SECONDS, BUDGET

GRAMMAR = f"longest:boltz,MOST{OPTIONS}[,rRESOLUTION][,gGIGABYTES]"


def case(text: str) -> Case:
    words = Words(text, GRAMMAR)
    shape = Shape.parse(words, passes=1, steps=4)
    (resolution,), (gigabytes,) = words.option("resolution", [100]), words.option("gigabytes", [80])
    words.finish()
    if shape.name != "boltz":
        raise words.error(f"{shape.name!r} is not boltz")
    return cases.of_shape(words.label, shape, partial(_row, shape, resolution, gigabytes * 10**9))


def _row(shape: Shape, resolution: int, limit: int, case: Case, device: str = "cuda") -> speed.Row:
    ours, peer = shape.models(device)
    lengths = range(resolution, shape.n + 1, resolution)

    def longest(model: nn.Module, kernels: bool) -> int:
        def runs_out(n: int) -> bool:
            return _runs_out(shape._replace(n=n), model, kernels, limit, device)

        return resolution * bisect.bisect_left(lengths, True, key=runs_out)

    with mock.patch.object(BUDGET, "allowance", ALLOWANCE_SECONDS):
        found, peers = longest(accelerate(ours), True), longest(peer, device == "cuda")
    row = {"case": case.label, "longest": found, "peer_longest": peers}
    small = shape._replace(n=resolution).features(device)
    ratio = found / peers if peers else None
    return row | {"ratio": ratio} | accuracy.check_case(case, (small, ours, peer))


def _runs_out(shape: Shape, model: nn.Module, kernels: bool, limit: int, device: str) -> bool:
    """The limit is on what PyTorch reserves for the model, its weights included."""
    gc.collect()
    torch.cuda.empty_cache()
    others, total = (
        torch.cuda.memory_allocated() - weight_bytes(model),
        torch.cuda.mem_get_info()[1],
    )
    torch.cuda.set_per_process_memory_fraction(min((limit + others) / total, 1.0))
    try:
        with boltz.two_blocks_a_stack(model):
            shape.predict(model, shape.features(device), kernels)
    except torch.OutOfMemoryError:
        return True
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return False
