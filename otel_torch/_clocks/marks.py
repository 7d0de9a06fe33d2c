"""A mark is a point in a CUDA stream's work. Its time is known once the device has passed it."""

from __future__ import annotations

from ctypes import c_void_p
from dataclasses import dataclass
from typing import Final

from otel_torch._common.faults import warn_once
from otel_torch._common.names import Fallback
from otel_torch._common.spans import Stream


@dataclass(eq=False, slots=True)
class CudaDevice:
    """One device, and what keeps its marks from getting their times."""

    index: int
    # The fallback reason, once the device will never be read again.
    failure: str | None = None
    # While a call of the reader thread is blocked: marks recorded up to this time count as stalled.
    stalled_until: int = 0

    def fail(self, error: Exception) -> None:
        """A device's errors are sticky, so the user's next call raises the same one."""
        self.failure = Fallback.ERROR
        warn_once("spans have the host's times from now on, because cuda:%d reports: %s", self.index, error)


@dataclass(eq=False, slots=True)
class CudaStream:
    """One stream of one device. The reader thread writes the last three fields."""

    device: CudaDevice
    handle: c_void_p  # its cudaStream_t
    address: int  # the same as a number; 0 for the default stream
    label: Stream
    progressed_at: int = 0
    latest_device_ns: int = -(2**63)
    # While the stream does not move: marks recorded up to this time count as stalled.
    stalled_until: int = 0


class CudaTimestamp:
    """Any number of spans may share, keep or drop a mark. Its event returns to the pool once it is read.

    The reader thread sets `device_ns` and `time`. The recording thread sets the rest.
    """

    __slots__ = ("device_ns", "event", "fallback", "original_end", "recorded_at", "stream", "thread", "time")

    stream: CudaStream
    event: c_void_p
    recorded_at: int  # monotonic, read before the record, so the device cannot have passed it earlier
    thread: int
    device_ns: int  # on the device's own clock, from an arbitrary zero

    def __init__(self, fallback: str | None = None) -> None:
        # Why there is no event. Such a mark has none of the fields above.
        self.fallback = fallback
        # At the end of a span that changed streams: the span's end on the stream where it began.
        self.original_end: CudaTimestamp | None = None
        # `device_ns` on the host's monotonic clock. It is set last.
        self.time: int | None = None

    @property
    def device(self) -> int:
        """The device's index, or -1 for a mark without an event."""
        return -1 if self.fallback else self.stream.device.index

    def update(self) -> None:
        """Lets a mark that is computed from other marks work out its time."""

    def why_untimed(self) -> str | None:
        """The reason not to wait for this mark's time. None if it has one, or may still get one."""
        if self.time is not None or self.fallback:
            return self.fallback
        stream = self.stream
        is_stalled = self.recorded_at <= max(stream.stalled_until, stream.device.stalled_until)
        return stream.device.failure or (Fallback.STALLED if is_stalled else None)


class LatestOf(CudaTimestamp):
    """The start of work that waits for several streams: the latest of one mark on each of them."""

    __slots__ = ("_end", "_marks")

    def __init__(self, marks: list[CudaTimestamp], end: CudaTimestamp) -> None:
        super().__init__()
        self._marks, self._end = marks, end
        self.stream = end.stream

    def update(self) -> None:
        if all(mark.time is not None for mark in (*self._marks, self._end)):
            # Work that ended before one of the marks cannot have waited for it.
            awaited = (mark for mark in self._marks if mark.device_ns <= self._end.device_ns)
            latest = max(awaited, key=lambda mark: mark.device_ns, default=self._end)
            self.device_ns, self.time = latest.device_ns, latest.time

    def why_untimed(self) -> str | None:
        return next(filter(None, (mark.why_untimed() for mark in self._marks)), None)


CAPTURING: Final = CudaTimestamp(Fallback.CAPTURE)
FAILED: Final = CudaTimestamp(Fallback.ERROR)
NOT_IN_USE: Final = CudaTimestamp(Fallback.NOT_IN_USE)
POOL_EXHAUSTED: Final = CudaTimestamp(Fallback.POOL_EXHAUSTED)
UNSUPPORTED: Final = CudaTimestamp(Fallback.UNSUPPORTED)
