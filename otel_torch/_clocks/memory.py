"""The peak of a device's allocated memory inside a span.

torch keeps one peak a device, so a span has to reset it. The peaks that this wipes out are kept here and
merged into what torch's own functions return, until the user resets them too. Any thread may call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.weak import WeakKeyDict

Stats = dict[Any, Any]

# Names in `torch._C`, behind `torch.cuda` and `torch.accelerator`. Older versions lack the second of each.
_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
_RESETTERS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")

_lock = threading.RLock()
_originals: dict[str, Callable[[int], Any]] = {}
_wiped: dict[int, Stats] = {}
_watches: WeakKeyDict[PeakWatch, None] = WeakKeyDict()


class PeakWatch:
    def __init__(self, device: int, allocated: int) -> None:
        self.device = device
        self.peak = allocated

    def finish(self) -> int:
        """The most bytes that were allocated at once since the watch began."""
        try:
            with _lock:
                _read(self.device)
                _watches.pop(self, None)
        except Exception:
            report_fault("reading peak memory")
        return self.peak


def watch_peak(device: int) -> PeakWatch | None:
    """None for a mark without a device, and under an allocator that keeps no statistics."""
    if device < 0:
        return None
    try:
        with _lock:
            _patch_torch()
            try:
                stats = _read(device)
            except RuntimeError:
                reraise_interrupt()
                return None
            allocated = stats["allocated_bytes"]["all"]
            if allocated["peak"] > allocated["current"]:
                _originals[_RESETTERS[0]](device)
                _wiped[device] = _merge_peaks(stats, _wiped.get(device, {}))
            watch = PeakWatch(device, allocated["current"])
            _watches[watch] = None
            return watch
    except Exception:
        report_fault("reading peak memory")
        return None


def _read(device: int) -> Stats:
    """torch's statistics since the last reset by anyone, which the open watches take note of."""
    stats: Stats = _originals[_READERS[0]](device)
    peak = stats["allocated_bytes"]["all"]["peak"]
    for watch in _watches:
        if watch.device == device:
            watch.peak = max(watch.peak, peak)
    return stats


def _merge_peaks(stats: Stats, earlier: Stats) -> Stats:
    for key, value in earlier.items():
        if key == "peak":
            stats[key] = max(stats[key], value)
        elif type(value) is dict and key in stats:
            _merge_peaks(stats[key], value)
    return stats


def _patch_torch() -> None:
    if _originals:
        return
    import torch

    for names, wrap in ((_READERS, _reader), (_RESETTERS, _resetter)):
        for name in names:
            if original := getattr(torch._C, name, None):
                _originals[name] = original
                setattr(torch._C, name, never_compile(wrap(original)))


def _reader(original: Callable[[int], Stats]) -> Callable[[int], Stats]:
    def read(device: int) -> Stats:
        with _lock:
            return _merge_peaks(original(device), _wiped.get(device, {}))

    return read


def _resetter(original: Callable[[int], None]) -> Callable[[int], None]:
    def reset(device: int) -> None:
        with _lock:
            if any(watch.device == device for watch in _watches):
                _read(device)
            original(device)
            _wiped.pop(device, None)

    return reset
