"""Loads a cubin and launches its kernels.

It calls the driver through ctypes, since importing NVIDIA's bindings to it takes longer than all
else that a cached kernel needs. A cubin is loaded as a library, whose kernels run in any context.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, TypeAlias

import torch

from cudakern import compat

Extents: TypeAlias = tuple[int, int, int]

_LIBRARY_NAME = "libcuda.so.1"
_RELAXED_CAPTURE = 2  # a mode
_INVALID_CAPTURE = 2  # a status
_DEVICE_MAX_SHARED_BYTES = 97
_MAX_THREADS, _STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 0, 1, 8  # of a function


@functools.cache
def capability(ordinal: int) -> int:
    major, minor = torch.cuda.get_device_capability(ordinal)
    return 10 * major + minor


class Function:
    """A kernel on one device."""

    def __init__(self, label: str, cubin: bytes, symbol: str, ordinal: int) -> None:
        self._label, self._ordinal = label, ordinal
        self._device, self._context = _primary_context(ordinal)
        with _loading(self._context):
            self._handle = _fetch(c_void_p, "cuLibraryGetKernel", _load(cubin), symbol.encode())
            # This loads its code on the device, which a launch would otherwise wait for.
            function = _fetch(c_void_p, "cuKernelGetFunction", self._handle)
            self._max_threads, static_bytes = (
                _fetch(c_int, "cuFuncGetAttribute", each, function).value
                for each in (_MAX_THREADS, _STATIC_SHARED_BYTES)
            )
            limit = _fetch(c_int, "cuDeviceGetAttribute", _DEVICE_MAX_SHARED_BYTES, self._device)
            # The limit is raised once, here, so that launching threads do not race to set it.
            self._max_shared_bytes = limit.value - static_bytes
            setting = _MAX_DYNAMIC_SHARED_BYTES, self._max_shared_bytes
            _call("cuKernelSetAttribute", *setting, self._handle, self._device)
        self.address: int = self._handle.value
        """The `CUkernel`, for the core to launch."""

    def launch(
        self, grid: Extents, block: Extents, shared_bytes: int, arguments: Sequence[bytes]
    ) -> None:
        """On the device's current stream, and in the thread's context if that is on the device."""
        if math.prod(block) > self._max_threads:
            raise ValueError(
                f"{self._label}: block is {block}; this kernel takes at most "
                f"{self._max_threads} threads a block"
            )
        if shared_bytes > self._max_shared_bytes:
            raise ValueError(
                f"{self._label}: shared_bytes is {shared_bytes}; on this GPU the kernel has room "
                f"for at most {self._max_shared_bytes}"
            )
        library, previous = _library(), c_void_p()
        stream = compat.raw_stream(self._ordinal)
        pointers = (c_char_p * len(arguments))(*arguments)
        library.cuCtxGetCurrent(byref(previous))
        if is_foreign := previous.value != self._context.value and not self._is_current():
            _call("cuCtxSetCurrent", self._context)
        try:
            status = library.cuLaunchKernel(
                self._handle, *grid, *block, shared_bytes, stream, pointers, None
            )
        finally:
            if is_foreign:
                library.cuCtxSetCurrent(previous)
        if status:
            raise _error(f"{self._label}: the launch", status)

    def _is_current(self) -> bool:
        """Whether the thread has a context on the device, such as a green one."""
        device = c_int()
        return not _library().cuCtxGetDevice(byref(device)) and device.value == self._device.value


def restart_invalid_capture(handle: int) -> None:
    """If CUDA has rejected what this stream captures, put an empty capture in its place."""
    stream, status = c_void_p(handle), c_int()
    _call("cuStreamIsCapturing", stream, byref(status))
    if status.value == _INVALID_CAPTURE:
        _library().cuStreamEndCapture(stream, byref(c_void_p()))  # which repeats that error
        _call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(_LIBRARY_NAME)
    library.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    return library


@functools.cache
def _primary_context(ordinal: int) -> tuple[c_int, c_void_p]:
    _call("cuInit", 0)
    device = _fetch(c_int, "cuDeviceGet", ordinal)
    return device, _fetch(c_void_p, "cuDevicePrimaryCtxRetain", device)


@functools.cache
def _load(cubin: bytes) -> c_void_p:
    """The cubin is never unloaded, since a CUDA graph may hold its kernels."""
    no_options = None, None, 0
    loaded: c_void_p = _fetch(c_void_p, "cuLibraryLoadData", cubin, *no_options, *no_options)
    return loaded


@contextlib.contextmanager
def _loading(context: c_void_p) -> Iterator[None]:
    """Make a context current, and allow loading even while a graph is being captured."""
    previous, mode = _fetch(c_void_p, "cuCtxGetCurrent"), c_int(_RELAXED_CAPTURE)
    with contextlib.ExitStack() as undo:
        _call("cuCtxSetCurrent", context)
        undo.callback(_call, "cuCtxSetCurrent", previous)
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        undo.callback(_call, "cuThreadExchangeStreamCaptureMode", byref(mode))
        yield


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise _error(name, status)


def _fetch(kind: Callable[[], Any], name: str, *arguments: object) -> Any:
    """Call a function whose first parameter takes its result."""
    result = kind()
    _call(name, byref(result), *arguments)
    return result


def _error(action: str, status: int) -> RuntimeError:
    text = c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return RuntimeError(f"{action} failed: {(text.value or b'').decode()} (CUDA error {status})")
