"""The few calls of the CUDA runtime that torch has no binding for. Importing this imports torch."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import torch

_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2

# The runtime that torch loaded. Like torch's own event calls, these keep the GIL.
_runtime = ctypes.PyDLL(None)


def is_usable() -> bool:
    """False on ROCm, where reading an event can break another thread's capture whatever our mode."""
    return not torch.version.hip and hasattr(_runtime, "cudaThreadExchangeStreamCaptureMode")


def has_context(device: int) -> bool:
    """Whether the process uses the device. Asking does not make it so."""
    exists = 0 <= device < torch._C._cuda_getDeviceCount()
    return exists and torch._C._cuda_hasPrimaryContext(device)  # type: ignore[attr-defined]


@contextlib.contextmanager
def reading(device: int) -> Iterator[None]:
    """Lets this thread query a device's events without harm to a graph capture on any thread.

    The device is selected first, or the runtime would make a context on device 0. torch's guard
    does not go back to a device that has none.
    """
    with torch.cuda.device(device):
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        _call("cudaThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            _call("cudaThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def private_stream(device: int) -> torch.Stream:
    """A stream on the selected device that nobody else has. torch's come from a pool shared with NCCL."""
    handle = ctypes.c_void_p()
    _call("cudaStreamCreateWithFlags", ctypes.byref(handle), _STREAM_NON_BLOCKING)
    return generic(torch.cuda.ExternalStream(handle.value or 0, device))


def generic(stream: torch.Stream) -> torch.Stream:
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


def handle_of(stream: torch.Stream) -> int:
    identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return int(torch.cuda.Stream(**identity).cuda_stream)


def capture_check(stream: torch.Stream, handle: int) -> Callable[[], bool] | None:
    """Tells whether the stream is being captured. None for the default stream, which cannot be."""
    if not handle:
        return None
    if hasattr(stream, "is_capturing"):
        return stream.is_capturing

    def is_capturing() -> bool:
        status = ctypes.c_int()
        with torch.cuda.device(stream.device_index):
            _call("cudaStreamIsCapturing", ctypes.c_void_p(handle), ctypes.byref(status))
        return bool(status.value)

    return is_capturing


def keep_forever(holder: object) -> None:
    """Keep an object, and what it holds, from being destroyed even by the interpreter's exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_runtime, name)(*arguments):
        # Or torch would take it for a failure of the thread's next kernel launch.
        _runtime.cudaGetLastError()
        raise RuntimeError(f"CUDA error {code} in {name}")
