"""Replays a denoiser from a CUDA graph, for as long as one structure is sampled.

    call 1   eager; it tunes our ops
    call 2   eager, and then captured
    call 3   eager and replayed, with other inputs than the capture's; the two must agree
    later    replayed

A tensor that is the same object in the first two calls is conditioning, which the graph reads where
it lies. Any other is copied in. If conditioning, a weight or a setting is replaced, it starts over.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cudakern import compat
from cudakern.acceleration import capture
from cudakern.acceleration.folding.snapshot import Snapshot
from cudakern.selection import settings

Arguments = dict[Any, Any]
"""By position, and then by name."""
Forward = Callable[[Arguments], Any]

_MOST_STARTS = 8
"""For one module and structure. Each costs a capture."""
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 2e-2
"""Protenix adds with atomics, so its calls differ: more if TF32 or autocast rounds the sums."""
_SETTINGS = (bool, int, float, str)


class NotReplayable(Exception):
    """It comes after the eager call, and so carries that call's result."""

    def __init__(self, reason: str, result: Any) -> None:
        super().__init__(reason)
        self.result = result


class Sampling:
    """The graphs of one structure. They never run at once, so they share their memory."""

    def __init__(self) -> None:
        self.has_captured = False
        self.replays: dict[torch.nn.Module, dict[object, Replay]] = {}
        self._starts: Counter[torch.nn.Module] = Counter()

    def call(
        self, module: torch.nn.Module, package: str, forward: Forward, given: Arguments
    ) -> Any:
        """`forward(given)`. After `NotReplayable`, the module's calls are all eager."""
        if self._starts[module] > _MOST_STARTS or (key := _key(given)) is None:
            return forward(given)
        replays = self.replays.setdefault(module, {})
        try:
            if key in replays and (found := replays[key].call(forward, given, self)) is not None:
                return found
            replays[key] = Replay(module, given)
            self._starts[module] += 1
            if self._starts[module] > _MOST_STARTS:
                raise NotReplayable("its arguments or its state keep changing", forward(given))
            if reason := replays[key].snapshot.obstacle(package):
                raise NotReplayable(reason, forward(given))
            return forward(given)
        except NotReplayable:
            self._starts[module] = _MOST_STARTS + 1
            replays.clear()
            raise

    def capture(self, call: Callable[[], Any], device: torch.device) -> tuple[Any, Any]:
        self.has_captured = True
        graphs = (each.graph for own in self.replays.values() for each in own.values())
        return capture.capture(call, device, next(filter(None, graphs), None))


class Replay:
    """The calls of one module that agree in their layouts and settings."""

    def __init__(self, module: torch.nn.Module, given: Arguments) -> None:
        self._first = {name: weakref.ref(x) for name, x in given.items() if _is_on_gpu(x)}
        self._copies: dict[Any, Any] = dict.fromkeys(self._first)
        self._is_checked = False
        self.snapshot = Snapshot(module, self._conditioning(given))
        self.graph: torch.cuda.CUDAGraph | None = None

    def call(self, forward: Forward, given: Arguments, sampling: Sampling) -> Any:
        """None if something has changed, and then nothing of the model's has run."""
        if self._is_checked and self.snapshot.has_its_memory():
            # The rest of the snapshot takes far longer to compare, so the GPU works meanwhile.
            self._copy_in(given)
            found = self._replayed()
            return found if self.snapshot.holds(self._conditioning(given)) else None
        if not self.snapshot.holds(self._conditioning(given)):
            return None
        if self.graph:
            return self._check(forward, given)
        return self._capture(forward, given, sampling)

    def _capture(self, forward: Forward, given: Arguments, sampling: Sampling) -> Any:
        device, modules = given[next(iter(self._first))].device, self.snapshot.modules
        before, result = _generator_states(device), forward(given)
        if not all(map(torch.equal, before, _generator_states(device))):
            raise NotReplayable("it draws random numbers", result)
        if not all(map(_is_on_gpu, _members(result))):
            raise NotReplayable("its result is not a tensor on the GPU", result)
        if not self.snapshot.holds(self._conditioning(given)):
            return result  # it has changed itself, so the next call starts over
        try:
            changing = [name for name, first in self._first.items() if first() is not given[name]]
            self._copies = {name: given[name].clone() for name in changing}
            self.snapshot = Snapshot(modules[0], self._conditioning(given))
            call = functools.partial(forward, given | self._copies)
            with _with_pytorchs_norms(modules):
                self.graph, self._result = sampling.capture(call, device)
        except Exception as error:  # the model's code may raise anything
            first_line = str(error).partition("\n")[0]
            raise NotReplayable(f"its capture failed: {first_line}", result) from None
        return result

    def _check(self, forward: Forward, given: Arguments) -> Any:
        self._copy_in(given)
        result = forward(given)
        if not all(torch.equal(each, given[name]) for name, each in self._copies.items()):
            raise NotReplayable("it writes its inputs", result)
        if not all(map(_agree, _members(self._replayed()), _members(result))):
            raise NotReplayable("its graph gives another result", result)
        self._is_checked = True
        return result

    def _copy_in(self, given: Arguments) -> None:
        for name, each in self._copies.items():
            each.copy_(given[name])

    def _replayed(self) -> Any:
        assert self.graph
        self.graph.replay()
        if isinstance(self._result, dict):  # Boltz-1's
            return {name: each.clone() for name, each in self._result.items()}
        return self._result.clone()

    def _conditioning(self, given: Arguments) -> list[Any]:
        return [x for name, x in given.items() if name not in self._copies and not _is_setting(x)]


_sampling: Sampling | None = None


def current() -> Sampling | None:
    """None unless this thread samples, and nothing needs to see its ops."""
    if torch.compiler.is_compiling() or _sampling is None:
        return None
    return _sampling if _is_main() and not torch.is_grad_enabled() and _is_plain() else None


@contextlib.contextmanager
def sampling() -> Iterator[None]:
    """Only for the main thread: during a capture, no other may draw random numbers on that GPU."""
    global _sampling  # noqa: PLW0603
    if _sampling or not _is_main():
        yield
        return
    own = _sampling = Sampling()
    try:
        yield
    finally:
        _sampling = None
        own.replays.clear()
        if own.has_captured:
            torch.cuda.empty_cache()  # nothing else can use a graph's memory until then


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_plain() -> bool:
    return compat.may_run_plans() and not (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def _is_on_gpu(value: Any) -> bool:
    return type(value) is Tensor and value.is_cuda


def _is_setting(value: Any) -> bool:
    return type(value) in _SETTINGS


def _key(given: Arguments) -> object:
    """None if no argument is on a GPU."""
    layouts = [
        (name, each.shape, each.stride(), each.dtype, each.device)
        for name, each in given.items()
        if _is_on_gpu(each)
    ]
    options = [(name, each if _is_setting(each) else None) for name, each in given.items()]
    modes = torch.is_inference_mode_enabled(), compat.is_deterministic(), settings.current()
    return (*layouts, *options, *modes, *_roundings()) if layouts else None


def _roundings() -> tuple[object, bool, bool]:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return autocast, compat.allows_tf32(), compat.allows_tf32_conv()


def _generator_states(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def _members(result: Any) -> list[Any]:
    return [*result.values()] if isinstance(result, dict) else [result]


def _agree(found: Tensor, expected: Tensor) -> bool:
    is_rounded = any(_roundings()[:2]) or expected.element_size() == 2
    limit = (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE) * expected.double().norm()
    return bool((found.double() - expected).norm() <= limit)


@contextlib.contextmanager
def _with_pytorchs_norms(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Protenix's own kernel runs on the default stream, where a capture would miss it."""
    kinds = {each: type(each) for each in modules if type(each).__name__ == "FusedLayerNorm"}
    for each in kinds:
        each.__class__ = torch.nn.LayerNorm
    try:
        yield
    finally:
        for each, kind in kinds.items():
            each.__class__ = kind
