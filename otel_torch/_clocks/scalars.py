"""Reads a number from a tensor without waiting for its device. It imports torch only if the process has.

The training thread queues a copy of the tensor's bytes into pinned memory. The pipeline looks there later,
and makes no CUDA call to do so. No torch operator runs, so the profiler, autograd and the allocator see
nothing, and no reference to the tensor is kept.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import numbers
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.step_values import Reading

_Decode: TypeAlias = Callable[[bytes], tuple[float]]

_FORMATS = {
    "float64": "d",
    "float32": "f",
    "float16": "e",
    "int64": "q",
    "int32": "i",
    "int16": "h",
    "int8": "b",
    "uint8": "B",
    "bool": "B",
}
# 512 KB. A slot is reused only long after its step has been exported.
_SLOTS, _SLOT_BYTES = 65_536, 8
# Fills a slot until the copy arrives. Not the bytes of a usual NaN, the loss that people most want to find.
_NOT_YET = b"\xfe" * _SLOT_BYTES


def read_later(value: Any) -> Reading | None:
    """None for what is not one number, or cannot be read without waiting or communicating."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return _plain_number(value)
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        is_replicated = type(value).__name__ == "DTensor" and all(p.is_replicate() for p in value.placements)
        return read_later(value._local_tensor) if is_replicated else None
    try:
        decoder, address = _decoder(value.dtype), value.data_ptr()
    except RuntimeError:  # it has no storage: it is sparse, or belongs to `torch.func`
        reraise_interrupt()
        return None
    if decoder is None or not address or value.numel() != 1 or value.is_neg():
        return None
    size, decode = decoder
    if value.is_cpu:
        return decode(ctypes.string_at(address, size))[0]
    return _copy_from_device(value.get_device(), address, size, decode) if value.is_cuda else None


def _plain_number(value: Any) -> float | None:
    if type(value).__module__ == "numpy" and getattr(value, "size", 0) == 1:
        value = value.item()
    if isinstance(value, (int, numbers.Integral)) and abs(int(value)) < 2**1023:
        return int(value)
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, int) else None


@functools.cache
def _decoder(dtype: object) -> tuple[int, _Decode] | None:
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        return 2, lambda upper_half: struct.unpack("<f", b"\0\0" + upper_half)
    layout = struct.Struct(_FORMATS[name]) if name in _FORMATS else None
    return (layout.size, layout.unpack) if layout else None


def _copy_from_device(device: int, address: int, size: int, decode: _Decode) -> Reading | None:
    torch = sys.modules["torch"]
    if torch._C._cuda_getDevice() == device:
        pinned, stream = _pinned_slots(), torch._C._cuda_getCurrentRawStream(device)
        return pinned.copy(stream, address, size, decode) if pinned else None
    with torch.cuda.device(device):
        return _copy_from_device(device, address, size, decode)


@functools.cache
def _pinned_slots() -> _PinnedSlots | None:
    from otel_torch._clocks import cudart

    return _PinnedSlots(cudart) if cudart.is_usable() else None


class _PinnedSlots:
    def __init__(self, cudart: Any) -> None:
        self._cudart = cudart
        self._start = 0
        self._count = itertools.count()

    def copy(self, stream_address: int, source: int, size: int, decode: _Decode) -> Reading | None:
        cudart, stream = self._cudart, ctypes.c_void_p(stream_address)
        try:
            # In a graph, every replay would write to this slot. The default stream cannot be captured.
            if stream_address and cudart.is_capturing(stream):
                return None
            if not self._start:
                with cudart.relaxed_capture_mode():
                    self._start = cudart.allocate_pinned(_SLOTS * _SLOT_BYTES)
            slot = self._start + next(self._count) % _SLOTS * _SLOT_BYTES
            ctypes.memmove(slot, _NOT_YET, size)
            cudart.copy_to_host(slot, source, size, stream)
        except cudart.CudaError:
            return None  # the application's next call meets the same error
        return functools.partial(_read_slot, slot, size, decode)


def _read_slot(slot: int, size: int, decode: _Decode) -> float | None:
    content = ctypes.string_at(slot, size)
    return None if _NOT_YET.startswith(content) else decode(content)[0]
