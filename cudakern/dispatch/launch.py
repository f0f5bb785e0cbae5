"""From CUDA tensors to their launches.

The first call of a kind is checked and selected for, which gives a `CallPlan`. A later one finds
that plan, checks its tensors against it, allocates and launches in one native call: see
csrc/python/call_plan.hpp.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern import compat, native
from cudakern.compat import ORDINARY_TYPES
from cudakern.dispatch.autocast import may_mix
from cudakern.dispatch.checks import span
from cudakern.dispatch.problem import ALIGNMENT, Plannable, View, query_for
from cudakern.selection import devices, settings
from cudakern.selection.budget import Waiting
from cudakern.selection.plan_cache import PLANS
from cudakern.selection.query import Key
from cudakern.selection.selector import device_for, select

PER_THREAD_STREAM = 2  # CUDA's handle for the default stream of whichever thread uses it


GlobalState = Sequence[tuple[Callable[[], object], object]]
"""Functions that read the settings on which a plan depends, and what each gave."""


class Prepared(NamedTuple):
    """All that a launch needs but its tensors' addresses."""

    outputs: tuple[View | None, ...]
    """The output, and then the auxiliary ones."""
    ordinal: int
    plan: native.core.Plan | None = None
    """None if there is nothing to write."""
    final: bool = False
    """Whether a later call like this one may use it too."""
    keys: frozenset[Key] = frozenset()
    """Of its problem and that problem's parts."""
    waiting: tuple[Waiting, ...] = ()
    """Those of them that the tuning budget has put off."""
    global_state: GlobalState = ()


class Inputs(NamedTuple):
    """What a later call's tensors must be like, to use a plan."""

    guards: Callable[..., bool]
    placements: list[native.core.Placement]
    out: int
    """The slot of the tensor that takes the output, or 0."""
    slot_count: int
    requires_grad: bool

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None], is_last_out: bool = False) -> Inputs:
        slots = enumerate(tensors, native.core.FIRST_SLOT)
        present = {slot: each for slot, each in slots if each is not None}
        out = max(present) if is_last_out else 0
        written = present[out].data_ptr() if out else None
        placements, first_slots = [], dict[int, int]()
        for slot, tensor in present.items():
            (start, stop), first = span(tensor), first_slots.setdefault(id(tensor), slot)
            placements.append(
                native.core.Placement(
                    slot, first, start % ALIGNMENT, stop - start, start == written
                )
            )
        guards = compat.tensor_guards([present[slot] for slot in first_slots.values()])
        requires_grad = any(each.requires_grad for each in present.values())
        return cls(guards.check, placements, out, len(tensors), requires_grad)


Listener = Callable[[Prepared, list[int], tuple[Any, ...]], None]
"""Takes a launch that is about to be made, its addresses, and its outputs."""

_listeners: list[tuple[int, Listener]] = []  # with their threads; nearly always empty


@contextlib.contextmanager
def noting(listener: Listener) -> Iterator[None]:
    """Tell `listener` of this thread's launches."""
    entry = threading.get_ident(), listener
    _listeners.append(entry)
    try:
        yield
    finally:
        _listeners.remove(entry)


def run_cached(
    operator: Plannable[Any],
    arguments: tuple[Any, ...],
    is_grad_enabled: bool = False,
    out: Tensor | None = None,
    allocate: Callable[..., Tensor] | None = None,
) -> Any:
    """The op's results by the plan of an earlier call like this one, or NotImplemented.

    If autograd must record the call, this gives the plan and does not run it.
    """
    if not PLANS:  # the extension may be missing
        return NotImplemented
    count, scalars, extra = operator.tensor_count, None, None if out is None else [out]
    if operator.passes_scalars:
        arguments, scalars = operator.split_scalars(arguments)
    return native.core.run_cached(
        PLANS, ORDINARY_TYPES, operator, arguments, count, extra, scalars, allocate, is_grad_enabled
    )


def launch(
    operator: Plannable[Any],
    arguments: tuple[Any, ...],
    out: Tensor | None = None,
    allocate_result: Callable[..., Tensor] | None = None,
) -> Any:
    """Run an op on its tensors' current stream. Gives its output, with any auxiliary ones.

    `allocate_result` takes the place of `compat.empty_strided` for the output.
    """
    result = run_cached(operator, arguments, False, out, allocate_result)
    if result is not NotImplemented:
        return result
    if any(map(_is_subclass, arguments)):  # the dispatcher passes on those that it need not unwrap
        unwrapped = [x.as_subclass(Tensor) if _is_subclass(x) else x for x in arguments]
        return launch(operator, tuple(unwrapped), out, allocate_result)

    native.build()
    (planned, scalars), count = operator.split_scalars(arguments), operator.tensor_count
    prepared, extra = _select(operator, planned, out), [] if out is None else [out]
    tensors = *planned[:count], *extra
    first, free = native.core.FIRST_SLOT, native.core.FIRST_SLOT + len(tensors)
    made = [free + index if each else 0 for index, each in enumerate(prepared.outputs)]
    results = [first + count, *made[1:]] if extra else made
    absent = [0] * operator.absent_tensors
    if operator.passes_scalars:
        absent[-1] = native.core.SCALARS_SLOT
    slots = [*range(first, first + count), *absent, *results[1:], results[0]]
    sources = [(slot, 0) for slot in operator.arrange(slots, operator.named(planned))]
    inputs = Inputs.of(tensors, bool(extra))
    step = native.core.Step(native_launch(prepared, sources, results, inputs.out), [])
    plan = call_plan(inputs, prepared.ordinal, [prepared], [step], results, len(results) > 1)
    if prepared.final:
        PLANS.add(native.core.signature(ORDINARY_TYPES, operator, planned, count, extra), plan)
    return plan.run(tensors, scalars, allocate_result)


def call_plan(
    inputs: Inputs,
    ordinal: int,
    launched: Sequence[Prepared],
    steps: Sequence[native.core.Step],
    results: Sequence[int],
    gives_tuple: bool = True,
) -> native.core.CallPlan:
    device_hooks = compat.exchange_device, compat.restore_device, compat.raw_stream
    return native.core.CallPlan(
        native.core.Hooks(compat, *device_hooks, _workspace_stream, _before_launch, _listeners),
        ordinal,
        list({read: x for each in launched for read, x in each.global_state}.items()),
        *inputs,
        steps,
        results,
        gives_tuple,
        frozenset().union(*(each.keys for each in launched)),
    )


def _is_subclass(argument: object) -> bool:
    return isinstance(argument, Tensor) and type(argument) not in ORDINARY_TYPES


def _select(operator: Plannable[Any], arguments: Sequence[Any], out: Tensor | None) -> Prepared:
    outputs, ordinal = operator.output_views(arguments, out), arguments[0].device.index
    if all(each is None or 0 in each.shape for each in outputs):
        return Prepared(outputs, ordinal)
    inputs = arguments[: operator.tensor_count]
    readers = [settings.current, compat.is_deterministic, devices.current_partitions]
    readers += [compat.is_cudnn_deterministic] * operator.family.follows_cudnn
    if any(each is not None and each.dtype == torch.float32 for each in inputs):
        readers.append(operator.tf32_flags)
    state = [(read, read()) for read in readers]
    if len({inputs[i].dtype for i in (0, *operator.weights) if inputs[i] is not None}) > 1:
        state.append((may_mix, True))  # any other call must reach the check of its dtypes
    is_reusable = all(read() == value for read, value in state)
    query = query_for(operator, arguments, device_for(operator.family, ordinal), outputs)
    if any(each is not None and each.numel() and not each.data_ptr() for each in inputs):
        raise ValueError(f"{operator.name}: an input's memory has been freed")
    addresses = [0 if each is None else each.data_ptr() for each in inputs]
    addresses += [0] * (operator.absent_tensors + len(outputs))  # autotuning has its own outputs
    addresses = operator.arrange(addresses, operator.named(arguments))
    selection = select(query, settings.current(), addresses)
    keys = frozenset([query.key, *selection.part_keys()])
    plan, is_final, waiting = selection.plan, selection.final and is_reusable, selection.waiting
    return Prepared(outputs, ordinal, plan, is_final, keys, waiting, state)


def native_launch(
    prepared: Prepared, sources: Sequence[tuple[int, int]], results: Sequence[int], out: int = 0
) -> native.core.Launch:
    """A source is the slot of one of the problem's tensors, and its offset there in bytes."""
    core, plan, outputs = native.core, prepared.plan, []
    for slot, view in zip(results, prepared.outputs, strict=True):
        if view is None or slot == out:
            continue
        # A plan may use its output as scratch, and a little beyond its end.
        needed = -(-plan.output_bytes // view.dtype.itemsize) if plan else 0
        if slot == results[0] and needed > math.prod(view.shape):
            outputs.append((slot, core.Allocation((needed,), (1,), view.dtype, view.shape)))
        else:
            outputs.append(
                (slot, core.Allocation(tuple(view.shape), view.strides, view.dtype, None))
            )
    size = plan.workspace_bytes if plan else 0
    workspace = core.Allocation((size,), (1,), torch.uint8, None) if size else None
    return core.Launch(prepared, plan, outputs, workspace, sources, results, bool(prepared.waiting))


def _before_launch(prepared: Prepared, addresses: list[int], outputs: tuple[Any, ...]) -> None:
    for each in prepared.waiting:
        each.count_launch()
    for thread, listener in _listeners.copy():
        if thread == threading.get_ident():
            listener(prepared, addresses, outputs)


def _workspace_stream() -> int:
    """The stream for a launch with a workspace, where the current one is the per-thread default.

    PyTorch's allocator gives a workspace to no other stream while its launches are pending. But it
    takes all threads' default streams for one. The legacy stream is ordered with each.
    """
    return PER_THREAD_STREAM if torch.cuda.is_current_stream_capturing() else 0
