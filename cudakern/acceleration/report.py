"""`report`: what `accelerate` does to a model, and what that gains on given inputs."""

import contextlib
import statistics
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from cudakern import compat
from cudakern.acceleration import folding, policy
from cudakern.acceleration.blocks.known import Block
from cudakern.acceleration.convert import check_model, convert, folding_sublayers, is_block, restore
from cudakern.acceleration.layers import Converted
from cudakern.nn.overlay import Overlay

_Classes = Mapping[Module, type[Module]]

_WIDTH, _MOST_KINDS, _MOST_REASONS = 100, 8, 6
_ROUNDS, _ROUND_SECONDS = 7, 0.1
_BUSY = 0.85  # of the wall time, under which the GPU is said to wait for the host


def report(model: Module, /, *args: Any, **kwargs: Any) -> None:
    """Print what `accelerate` has done to `model`, or would do. The model is left as it was.

    Given inputs, this also runs its forward pass with and without cudakern, and times both.
    """
    check_model("report", model)
    with _keeping_classes(model) as given:
        before = _classes(restore(model))
        reasons = convert(model, None)
        is_accelerated = any(issubclass(each, Overlay) for each in given.values())
        after = given if is_accelerated else _classes(model)
        _assign(after)
        lines = [("", f"{type(model).__name__}, {'as' if is_accelerated else 'if'} accelerated")]
        timings: list[tuple[str, str]] = []
        used = _convertible(model)
        if args or kwargs:
            with _keeping_state(model):
                used = _used_by(lambda: model(*args, **kwargs))
                timings = _timings(lambda: model(*args, **kwargs), before, after)
        lines += [_share(model, used, bool(timings)), *_structure(model, reasons), *timings]
    for label, text in lines:
        head = f"{label:12}" if label else ""
        print(textwrap.fill(text, _WIDTH, initial_indent=head, subsequent_indent=" " * 12))


def _classes(model: Module) -> _Classes:
    return {each: type(each) for each in model.modules()}


def _assign(classes: _Classes) -> None:
    for module, kind in classes.items():
        if type(module) is not kind:
            module.__class__ = kind


@contextlib.contextmanager
def _keeping_classes(model: Module) -> Iterator[_Classes]:
    if any(map(is_lazy, model.parameters())):
        raise ValueError("report: model has lazy parameters; call it once first")
    classes = _classes(model)
    try:
        yield classes
    finally:
        _assign(classes)


@contextlib.contextmanager
def _keeping_state(model: Module) -> Iterator[None]:
    """Running statistics and random numbers."""
    buffers = [(each, each.clone()) for each in model.buffers() if not each.is_inference()]
    gpus = {each.get_device() for each in model.parameters() if each.is_cuda}
    with torch.random.fork_rng(gpus):
        try:
            yield
        finally:
            for each, values in buffers:
                each.data.copy_(values)


def _memory(tensor: Tensor) -> object:
    return (
        tensor.untyped_storage()
        if type(tensor) in compat.ORDINARY_TYPES and not tensor.is_sparse
        else None
    )


def _convertible(model: Module) -> set[object]:
    ours = [x for x in model.modules() if isinstance(x, (Converted, Block))]
    parameters = [each for module in ours for each in module.parameters(recurse=False)]
    usable = [x for x in parameters if policy.builds("matmul", x.get_device()) is not None]
    always = [x for each in folding_sublayers(model) for x in each.parameters(recurse=False)]
    return set(map(_memory, [*usable, *always]))


def _used_by(forward: Callable[[], object]) -> set[object]:
    """The memory that our ops read, directly or after autocast's cast."""
    used: set[object] = set()
    sources: dict[int, object] = {}

    def note(op: Any, args: Sequence[Any], result: Any) -> None:
        memories = [_memory(each) for each in args if isinstance(each, Tensor)]
        if op.namespace == "cudakern":
            used.update(sources.get(id(each), id(each)) for each in memories)
        elif isinstance(result, Tensor) and memories and _memory(result) is not memories[0]:
            is_cast = op.name() == "aten::_to_copy" or op.name().startswith("aten::to.")
            sources[id(_memory(result))] = id(memories[0]) if is_cast else None

    with compat.watching_ops(note):
        forward()
    return used


def _share(model: Module, used: set[object], was_run: bool) -> tuple[str, str]:
    weights = [each for each in model.parameters() if each.dim() > 1]
    key: Callable[[Tensor], object] = (lambda x: id(_memory(x))) if was_run else _memory
    ours = sum(each.numel() for each in weights if _memory(each) is not None and key(each) in used)
    total = sum(each.numel() for each in weights)
    verb = "ran on our ops with these inputs" if was_run else "run on our ops wherever that pays"
    text = f"{ours / max(total, 1):.0%} of {total:,} {verb}"
    reasons = {policy.shortfall("matmul", each.get_device()) for each in weights} - {None}
    return "Weights", text + "".join(f", as {each}" for each in sorted(map(str, reasons)))


def _structure(model: Module, reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    modules = dict(model.named_modules())
    ours = [x for x in modules.values() if isinstance(x, (Converted, Block, folding.Accelerated))]
    in_folding = folding_sublayers(model)
    layers = [each for each in ours if not is_block(each) and each not in in_folding]
    blocks = [each for each in ours if is_block(each) and each not in in_folding]
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, module in modules.items():
        reason = reasons.get(name)
        if reason is None and isinstance(module, Converted) and compat.is_customised(module):
            reason = "it has hooks, so it is not fused"
        if reason:
            groups[type(module).__name__, reason].append(name or "the model")
    left = [
        f"{len(names)} {kind}, such as {names[0]}: {reason}"
        if names[1:]
        else f"{names[0]} ({kind}): {reason}"
        for (kind, reason), names in sorted(groups.items(), key=lambda each: -len(each[1]))
    ]
    if more := left[_MOST_REASONS:]:
        left[_MOST_REASONS:] = [f'{len(more)} more kinds, which the logger "cudakern" lists']
    owners = [
        module
        for module in modules.values()
        if not isinstance(module, (Overlay, torch.nn.ModuleList, torch.nn.ModuleDict))
        and module not in in_folding
        and any(isinstance(each, Converted) for each in module.children())
    ]
    lines = [("Converted", _counted(layers)), ("Fused", _counted(blocks))]
    lines += [("Left alone" if index == 0 else " ", each) for index, each in enumerate(left)]
    if owners:
        advice = 'Not known blocks; torch.compile(model, backend="cudakern") fuses any'
        lines.append(("Not fused", f"{_counted(owners)}. {advice}"))
    return lines


def _counted(modules: Iterable[Module]) -> str:
    counts = Counter(type(each).__name__ for each in modules).most_common()
    listed = ", ".join(f"{count} {kind}" for kind, count in counts[:_MOST_KINDS])
    return listed + ", ..." * (len(counts) > _MOST_KINDS) or "nothing"


def _timings(forward: Callable[[], object], *forms: _Classes) -> list[tuple[str, str]]:
    """The two forms take turns, since a host's speed drifts."""
    for each in forms:
        _assign(each)
        estimate = min(_seconds(forward, 1) for _ in range(3))
    calls, times = max(1, int(_ROUND_SECONDS / estimate)), [list[float]() for _ in forms]
    for _ in range(_ROUNDS):
        for each, found in zip(forms, times, strict=True):
            _assign(each)
            found.append(_seconds(forward, calls))
    before, after = map(statistics.median, times)
    text = f"{1e3 * before:.3g} ms before and {1e3 * after:.3g} ms after, "
    text += f"a ratio of {before / after:.2f}"
    if not torch.cuda.is_initialized():
        return [("Wall time", text)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(forward, 1)
    busy = min(
        1e-6 * sum(each.self_device_time_total for each in profile.key_averages()) / after, 1
    )
    limit = (
        "the GPU" if busy > _BUSY else "the host; a larger batch or a CUDA graph would gain more"
    )
    return [
        ("Wall time", text),
        ("Limit", f"The GPU is busy for {busy:.0%} of that, so it is {limit}"),
    ]


def _seconds(forward: Callable[[], object], calls: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else type(None)
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        forward()
    wait()
    return (time.perf_counter() - start) / calls
