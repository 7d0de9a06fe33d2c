"""Reads a number from a tensor without waiting for its device.

The training thread queues a copy into pinned memory. The pipeline thread looks there once the device has
finished the step, and makes no CUDA call to do so.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import numbers
from collections.abc import Callable

import torch

# Gives None if the device has not got there.
Reading = Callable[[], float | None]

# 256 KB. A slot is reused only long after its step has been exported.
_SLOTS = 65_536
# Not NaN, which is the loss that people most want to find.
_NOT_YET = torch.finfo(torch.float32).min


def read_later(value: object) -> Reading | None:
    """None for what cannot be read for free: a DTensor may communicate, and other devices would wait."""
    if type(value) is torch.Tensor and value.numel() == 1 and value.is_floating_point():
        if value.is_cuda:
            return None if torch.cuda.is_current_stream_capturing() else _pinned().copy(value)
        value = value.item() if value.is_cpu else None
    return functools.partial(float, value) if isinstance(value, numbers.Real) else None


class _Pinned:
    def __init__(self) -> None:
        # Lightning runs some hooks in inference mode, whose tensors cannot be written to outside it.
        with torch.inference_mode(False):
            self._tensor = torch.empty(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=True)
        self._floats = (ctypes.c_float * _SLOTS).from_address(self._tensor.data_ptr())
        self._slots = itertools.count()

    def copy(self, value: torch.Tensor) -> Reading:
        slot = next(self._slots) % _SLOTS
        self._floats[slot] = _NOT_YET
        self._tensor[slot].copy_(value.detach().reshape(()), non_blocking=True)
        return functools.partial(self._read, slot)

    def _read(self, slot: int) -> float | None:
        number: float = self._floats[slot]
        return None if number == _NOT_YET else number


_pinned = functools.cache(_Pinned)
