"""A whole prediction after `accelerate`, against the same model with cuEquivariance."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from cudakern.acceleration.convert import accelerate, restore
from cudakern.bench import accuracy, packages, selection, speed, timing
from cudakern.bench.case import Case, Inputs, Samples
from cudakern.bench.prediction import check
from cudakern.bench.prediction.program import Features
from cudakern.bench.prediction.programs import PROGRAMS
from cudakern.bench.prediction.shape import OPTIONS, Shape, weight_bytes
from cudakern.bench.words import Words
from cudakern.selection.budget import ALLOWANCE_SECONDS, BUDGET

GRAMMAR = f"prediction:{'|'.join(PROGRAMS)},N{OPTIONS}[,lLAPS|,first]"

_WARM_UP_STEPS = 6


class _Trial(NamedTuple):
    us: float
    sampling_us: float
    mib: float
    """The peak, with the weights and the features."""
    is_finite: bool


def case(text: str) -> Case:
    words = Words(text, GRAMMAR)
    shape, is_first = Shape.parse(words), words.flag("first")
    (trials,) = (1,) if is_first else words.option("laps", [1])
    words.finish()
    return of_shape(words.label, shape, partial(_wall_row, shape, trials, is_first))


def of_shape(label: str, shape: Shape, measure: Callable[[Case], speed.Row]) -> Case:
    """The inputs are a protein's features, our model and the peer."""

    def make_inputs(device: str) -> Inputs:
        ours, peer = shape.models(device)
        return shape.features(device), accelerate(ours), peer

    def ours(features: Features, model: nn.Module, _: nn.Module) -> Tensor:
        return shape.predict(model, features, True).coordinates

    def peer(features: Features, _: nn.Module, model: nn.Module) -> Tensor:
        return shape.predict(model, features, features["ref_pos"].is_cuda).coordinates

    def sample(features: Features, *_: nn.Module) -> Samples:
        """An output that breaks the accuracy rule, or else z."""
        found = _outputs(shape, features["ref_pos"].device.type).values()
        return min(found, key=lambda each: accuracy.judge(*each[:3]).accurate)

    return Case(
        label,
        ours,
        peer,
        make_inputs,
        stages=(),
        has_floor=False,
        packages=(shape.name, *packages.CUEQUIVARIANCE),
        sample=sample,
        measure=measure,
        is_one_call=False,
    )


def _outputs(shape: Shape, device: str) -> dict[str, Samples]:
    return _outputs_of(shape._replace(n=min(shape.n, check.CHECKED_LENGTH)), device)


@functools.lru_cache(maxsize=1)
def _outputs_of(shape: Shape, device: str) -> dict[str, Samples]:
    ours, own = shape.models(device)
    features = shape.features(device)
    return check.outputs(shape.program, features, accelerate(ours), own, shape.samples)


def _wall_row(
    shape: Shape, trials: int, is_first: bool, case: Case, device: str = "cuda"
) -> speed.Row:
    """As a user's run: from an empty cache, within the tuning budget, each protein a new one."""
    (ours, peer), first = shape.models(device), shape.features(device)
    warm_up = shape._replace(passes=1, steps=min(shape.steps, _WARM_UP_STEPS))
    found: tuple[list[_Trial], list[_Trial]] = [], []
    with selection.empty_cache(), mock.patch.object(BUDGET, "allowance", ALLOWANCE_SECONDS):
        warm_up.predict(peer, first, device == "cuda")
        conversion = timing.loop(accelerate, [restore(ours)], 1)[1]
        if not is_first:
            warm_up.predict(ours, first, True)
        for turn, index in enumerate(timing.rotating_order(2, trials)):
            model, kernels = ((ours, True), (peer, device == "cuda"))[index]
            found[index].append(_trial(shape, model, kernels, device, seed=1 + turn // 2))
        verdict = accuracy.check_case(case, (first, ours, peer))
        parts = _outputs(shape, device)
    row = _columns(*found, conversion * is_first)
    for name, samples in parts.items():
        errors = accuracy.judge(*samples[:3])
        row |= {f"{name}_error": errors.error, f"{name}_eager_error": errors.peer_error}
    is_accurate = verdict["accurate"] and all(trial.is_finite for trial in found[0])
    return {"case": case.label} | row | verdict | {"accurate": is_accurate}


def _trial(shape: Shape, model: nn.Module, kernels: bool, device: str, seed: int) -> _Trial:
    """Sampling is from the trunk's last return to the confidence head's call."""
    marks: dict[str, float] = {}

    def mark(name: str, *_: object) -> None:
        torch.cuda.synchronize()
        marks[name] = 1e6 * time.perf_counter()

    others = torch.cuda.memory_allocated() - weight_bytes(model)
    features, results = shape.features(device, seed), []
    trunk, confidence = map(model.get_submodule, (shape.program.trunk, shape.program.confidence))
    torch.cuda.reset_peak_memory_stats()
    with (
        trunk.register_forward_hook(partial(mark, "start")),
        confidence.register_forward_pre_hook(partial(mark, "end")),
    ):
        run = partial(shape.predict, model, features, kernels, seed)
        microseconds = timing.loop(lambda: results.append(run().coordinates), (), 1)[1]
    mebibytes = (torch.cuda.max_memory_allocated() - others) / 2**20
    is_finite = bool(results[0].isfinite().all())
    return _Trial(microseconds, marks["end"] - marks["start"], mebibytes, is_finite)


def _columns(ours: list[_Trial], peers: list[_Trial], conversion_us: float) -> speed.Row:
    row: dict[str, Any] = {
        prefix + column: statistics.median(getattr(trial, column) for trial in trials)
        for prefix, trials in (("", ours), ("peer_", peers))
        for column in ("us", "sampling_us", "mib")
    }
    row["us"] += conversion_us
    if len(peers) > 1:
        row["noise"] = math.log(max(trial.us for trial in peers) / min(trial.us for trial in peers))
    return row | {
        "ratio": row["peer_us"] / row["us"],
        "share_of_peer": row["mib"] / row["peer_mib"],
        "share_of_whole": row["sampling_us"] / row["us"],
    }
