"""Calls the CUDA runtime that torch loaded, without holding the GIL. Importing this imports torch.

Any CUDA call can block while a device hangs, even a query or a record. torch's own bindings keep the GIL
in most of these calls, which would freeze every Python thread, and with them the report of the stall.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import TypeAlias

import torch

Event: TypeAlias = c_void_p
Stream: TypeAlias = c_void_p

_NOT_READY = 600
_EVENT_WITH_TIMING = 0
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_PINNED_FOR_ALL_DEVICES = 1
_DEVICE_TO_HOST = 2

_runtime = ctypes.CDLL(None)


class CudaError(RuntimeError):
    pass


def is_usable() -> bool:
    """False on ROCm, where reading an event can break another thread's graph capture in any mode."""
    return not torch.version.hip and hasattr(_runtime, "cudaThreadExchangeStreamCaptureMode")


def has_context(device: int) -> bool:
    """Whether the process uses the device. Asking does not create a context."""
    exists = 0 <= device < torch._C._cuda_getDeviceCount()
    return exists and torch._C._cuda_hasPrimaryContext(device)  # type: ignore[attr-defined]


def set_device(device: int) -> None:
    """Call it first on a thread of our own. Any other call would create a context on device 0."""
    _check(_runtime.cudaSetDevice(device))


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Lets this thread make queries without breaking a graph capture on another stream."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _check(_runtime.cudaThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        _check(_runtime.cudaThreadExchangeStreamCaptureMode(byref(mode)))


def create_stream() -> Stream:
    """A stream that nobody else uses. torch's streams come from a pool that NCCL shares."""
    stream = c_void_p()
    _check(_runtime.cudaStreamCreateWithFlags(byref(stream), _STREAM_NON_BLOCKING))
    return stream


def is_capturing(stream: Stream) -> bool:
    status = c_int()
    _check(_runtime.cudaStreamIsCapturing(stream, byref(status)))
    return bool(status.value)


def is_idle(stream: Stream) -> bool:
    """Asking this of a stream that is capturing a graph breaks the capture, in any mode."""
    return _is_ready(_runtime.cudaStreamQuery(stream))


def create_event() -> Event:
    """Reuse it and never destroy it: that can block behind a stuck collective, or fail in a forked child."""
    event = c_void_p()
    _check(_runtime.cudaEventCreateWithFlags(byref(event), _EVENT_WITH_TIMING))
    return event


def record(event: Event, stream: Stream) -> None:
    if code := _runtime.cudaEventRecord(event, stream):
        raise _error(code)


def is_complete(event: Event) -> bool:
    return _is_ready(_runtime.cudaEventQuery(event))


def elapsed_ns(start: Event, end: Event) -> int | None:
    """The time between two events, or None until both are complete."""
    milliseconds = c_float()
    ready = _is_ready(_runtime.cudaEventElapsedTime(byref(milliseconds), start, end))
    return round(milliseconds.value * 1e6) if ready else None


def allocate_pinned(size: int) -> int:
    """The address of host memory that a device can write to while the host goes on. It is never freed."""
    address = c_void_p()
    _check(_runtime.cudaHostAlloc(byref(address), c_size_t(size), _PINNED_FOR_ALL_DEVICES))
    return address.value or 0


def copy_to_host(pinned: int, source: int, size: int, stream: Stream) -> None:
    _check(
        _runtime.cudaMemcpyAsync(c_void_p(pinned), c_void_p(source), c_size_t(size), _DEVICE_TO_HOST, stream)
    )


def _is_ready(code: int) -> bool:
    if code == _NOT_READY:
        _runtime.cudaGetLastError()
    elif code:
        raise _error(code)
    return not code


def _check(code: int) -> None:
    if code:
        raise _error(code)


def _error(code: int) -> CudaError:
    # This clears the error, which torch would take for a failure of the thread's next kernel launch.
    _runtime.cudaGetLastError()
    describe = _runtime.cudaGetErrorString
    describe.restype = ctypes.c_char_p
    return CudaError(describe(code).decode())
