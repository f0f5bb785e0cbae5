"""Captures a call into a CUDA graph, in such a way that a failure leaves the process usable."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from cudakern.dispatch.branches import branching_to
from cudakern.jit import driver

_BRANCHES = 4


def capture(
    call: Callable[[], Any], device: torch.device, other: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph, and the result that each replay fills. No kernel runs.

    It shares its memory with the `other` graph, so a replay of either spoils the other's result.
    """
    graph, (stream, *branches) = torch.cuda.CUDAGraph(), _side_streams(device)
    torch.cuda.empty_cache()  # a capture can neither use cached memory nor release it
    with torch.cuda.stream(stream), contextlib.ExitStack() as ending:
        # A cached cast would not follow its weight, and one made now would have no values yet.
        ending.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
        ending.callback(_end, graph, stream)
        with branching_to(branches):
            return graph, call()


def _end(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """If CUDA rejected the capture, PyTorch's allocator and generator would stay in that mode."""
    driver.restart_invalid_capture(stream.cuda_stream)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


@functools.cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """cuBLAS keeps workspaces for each stream. Made in a capture, they would pin its memory."""
    streams = [torch.cuda.Stream(device) for _ in range(1 + _BRANCHES)]
    with torch.cuda.stream(streams[0]):  # the branches run only our ops and norms
        x = torch.zeros(16, 16, device=device)
        F.linear(x @ x, x, x[0])
    return streams
