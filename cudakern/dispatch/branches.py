"""Puts independent calls on parallel branches of a CUDA graph, where small kernels overlap."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

_idle: ContextVar[Sequence[torch.cuda.Stream]] = ContextVar("idle_streams", default=())


@contextlib.contextmanager
def branching_to(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """For a capture. In an eager call, the events would cost more host time than they gain."""
    token = _idle.set(streams)
    try:
        yield
    finally:
        _idle.reset(token)


def concurrently(*calls: Callable[[], Tensor]) -> list[Tensor]:
    """Their results. The first runs on the current stream, and only it may call a model's code.

    No tensor needs `record_stream`: each branch begins after all that the current stream has, and
    is joined before its inputs can be freed.
    """
    idle = () if torch.compiler.is_compiling() else _idle.get()
    if len(idle) < len(calls) - 1:
        return [call() for call in calls]
    current, others = torch.cuda.current_stream(), []
    with contextlib.ExitStack() as joins, branching_to(idle[len(calls) - 1 :]):
        for stream, call in zip(idle, calls[1:], strict=False):
            stream.wait_stream(current)
            joins.callback(current.wait_stream, stream)
            with torch.cuda.stream(stream):
                others.append(call())
        return [calls[0](), *others]
