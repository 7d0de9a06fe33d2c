"""Times spans by CUDA events, without ever waiting for the device. It imports torch only if the process has.

Training threads make marks, and each device's reader thread gives them their times. The other methods only
look at those results: they make no CUDA call, and take no lock.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from threading import get_ident
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from otel_torch._clocks import accelerators, marks
from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._clocks.offsets import duration_ns
from otel_torch._common import names
from otel_torch._common.faults import report_fault, warn_once
from otel_torch._common.names import Fallback
from otel_torch._common.spans import Stream, Value

if TYPE_CHECKING:
    import torch

    from otel_torch._clocks.recorder import EventRecorder

# These stand in for `torch.cuda`, of which callers read only this flag.
_NEVER_IN_USE = SimpleNamespace(_initialized=False)
_MAY_BE_IN_USE = SimpleNamespace(_initialized=True)
_FIRST_WAIT_S, _LONGEST_WAIT_S = 50e-6, 2e-3
# The reader needs about a millisecond to start, unless the driver is blocked.
_READER_START_S = 1.0


class Timed(Protocol):
    """A span whose `start` and `end` are the host's until it has been resolved."""

    start: int
    end: int
    start_mark: CudaTimestamp | None
    end_mark: CudaTimestamp | None
    stream: Stream | None
    host_start: int
    host_end: int
    attributes: dict[str, Value] | None


class DeviceClock:
    """There is one for the process."""

    # torch's own functions, bound when the first device is found in use.
    _current_device: Callable[[], int]
    _current_stream_address: Callable[[int], int]

    def __init__(self) -> None:
        # While this is not `_initialized`, `mark()` would give None, and callers can save the call.
        self.accelerator: Any = _MAY_BE_IN_USE
        self._cuda: Any = None
        self._recorders: dict[int, EventRecorder] = {}
        # Whether the process uses an accelerator that we cannot time.
        self._unsupported = False

    def mark(self, device: int | None = None) -> CudaTimestamp | None:
        """Mark the current stream of a device, by default the thread's. None if no device is in use."""
        try:
            if not self._recorders:
                return self._mark_first(device)
            index = self._current_device() if device is None else device
            try:
                recorder = self._recorders[index]
                stream = recorder.streams[self._current_stream_address(index)]
            except KeyError:
                return self._mark_new_stream(device)
            return recorder.record(stream)
        except Exception:
            report_fault("marking a CUDA stream")
            return marks.FAILED

    def mark_end(self, start: CudaTimestamp) -> CudaTimestamp | None:
        """Mark the end of what began at `start`: on its stream, and on the thread's new one if it changed."""
        if start.fallback or not self._recorders:
            return start
        try:
            stream = start.stream
            index = stream.device.index
            end = self._recorders[index].record(stream)
            if self._current_stream_address(index) == stream.address or start.thread != get_ident():
                return end
            moved = self.mark(index)
            if end.fallback or moved is None or moved.fallback:
                return end
            moved.original_end = end
            return moved
        except Exception:
            report_fault("marking a CUDA stream")
            return marks.FAILED

    def mark_on(self, stream: torch.Stream) -> CudaTimestamp | None:
        """Mark a given stream."""
        try:
            opened = self._open(stream.device_index)
            return opened if isinstance(opened, CudaTimestamp) else opened.record(opened.stream_of(stream))
        except Exception:
            report_fault("marking a CUDA stream")
            return marks.FAILED

    def poll(self) -> None:
        """Wake the readers. Call it regularly: it is also how a blocked reader is noticed."""
        try:
            for recorder in list(self._recorders.values()):
                recorder.reader.poll()
            if self._cuda is not _NEVER_IN_USE:
                self._look_for_other_accelerators()
        except Exception:
            report_fault("reading CUDA events")

    def refresh(self, timeout: float) -> bool:
        """Wait until all that the devices have passed by now is read. False if that took too long."""
        deadline = time.monotonic() + timeout
        return all(recorder.reader.refresh(deadline) for recorder in list(self._recorders.values()))

    def resolve(self, span: Timed) -> bool:
        """Give a finished span the device's times, or the reason why not. False if it must wait."""
        start, end = span.start_mark, span.end_mark
        if start is None or end is None:
            self.give_up(span, (start and start.fallback) or Fallback.NOT_IN_USE)
            return True
        original_end = end.original_end or end
        if start.time is None:
            start.update()
        if start.time is None or end.time is None or original_end.time is None:
            reason = _why_untimed(start, end)
            if reason:
                self.give_up(span, reason)
            return reason is not None

        if original_end is not end:
            if original_end.time >= end.time:
                end = original_end
            elif end.stream is not start.stream:
                # The other stream may have been busy with work from before the span.
                _annotate(span, names.TIMING, names.Timing.UPPER_BOUND)
        # The device cannot start before the host. Where it seems to, that is the error of the clock offset.
        early = max(0, span.start - start.time)
        span.host_start, span.host_end = span.start - early, span.end - early
        span.start, span.end = start.time, start.time + duration_ns(start, end)
        span.stream = start.stream.label
        span.start_mark = span.end_mark = None
        return True

    def give_up(self, span: Timed, reason: str) -> None:
        """Leave the span with the host's times, and say why."""
        _annotate(span, names.CLOCK_FALLBACK, reason)
        span.start_mark = span.end_mark = None

    def elapsed_ns(self, start: CudaTimestamp, end: CudaTimestamp) -> int | None:
        """The device's time between two marks, or None if that is not known, or not yet."""
        original_end = end.original_end or end
        if start.time is None or end.time is None or original_end.time is None:
            return None
        return max(duration_ns(start, end), duration_ns(start, original_end))

    def wait_ns(self, start: CudaTimestamp, end: CudaTimestamp) -> int | None:
        """Like `elapsed_ns`, but sleeps until the device has passed both marks, failed or hung."""
        pause = _FIRST_WAIT_S
        while self.elapsed_ns(start, end) is None and not _why_untimed(start, end):
            self.poll()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_WAIT_S)
        return self.elapsed_ns(start, end)

    def close(self) -> None:
        """Make no more marks, and let the readers end. It does not wait, since they may be blocked."""
        recorders, self._recorders = self._recorders, {}
        self._cuda, self._unsupported = _NEVER_IN_USE, False
        for recorder in recorders.values():
            recorder.device.failure = recorder.device.failure or Fallback.SHUTDOWN

    def after_fork(self) -> None:
        """A child may use CUDA only if its parent had not."""
        if self._find_cuda()._initialized:
            self.close()

    def _find_cuda(self) -> Any:
        if self._cuda is None:
            cuda = sys.modules.get("torch.cuda")
            if not hasattr(cuda, "_initialized"):
                return _NEVER_IN_USE
            self._cuda = cuda
            self.accelerator = _MAY_BE_IN_USE if accelerators.is_built_for_another() else cuda
            self._look_for_other_accelerators()
        return self._cuda

    def _look_for_other_accelerators(self) -> None:
        if not self._unsupported and accelerators.is_another_in_use():
            self._unsupported, self.accelerator = True, _MAY_BE_IN_USE

    def _mark_first(self, device: int | None) -> CudaTimestamp | None:
        """The way of `mark` while no CUDA device has been marked."""
        cuda = self._cuda or self._find_cuda()
        if self._unsupported and (device is None or cuda._initialized):
            return marks.UNSUPPORTED
        if device is not None or cuda._initialized:
            return self._mark_new_stream(device)
        if self.accelerator is _MAY_BE_IN_USE and cuda is not _NEVER_IN_USE:
            self._look_for_other_accelerators()
        return marks.UNSUPPORTED if self._unsupported else None

    def _mark_new_stream(self, device: int | None) -> CudaTimestamp | None:
        """The way of `mark` for a device or a stream that has had no mark yet."""
        cuda = self._find_cuda()
        if cuda is _NEVER_IN_USE and device is None:
            return None
        opened = self._open(cuda.current_device() if device is None else device)
        if not isinstance(opened, CudaTimestamp):
            return opened.record(opened.stream_of(cuda.current_stream(opened.device.index)))
        if opened is marks.NOT_IN_USE:
            if device is None:
                return None
            if self._cuda is not _NEVER_IN_USE:
                warn_once(
                    "this process is not using cuda:%d; spans meant for it have the host's times", device
                )
        return opened

    def _open(self, index: int) -> EventRecorder | CudaTimestamp:
        """The device's recorder, or the mark that says why it has none."""
        if recorder := self._recorders.get(index):
            return recorder
        if not self._find_cuda()._initialized:
            return marks.NOT_IN_USE

        import torch

        from otel_torch._clocks import cudart
        from otel_torch._clocks.recorder import EventRecorder

        if not cudart.is_usable():
            self._unsupported = True
            warn_once(
                "device time is not known to be safe on this build of torch; spans have the host's times"
            )
            return marks.UNSUPPORTED
        if not cudart.has_context(index):
            return marks.NOT_IN_USE
        self._current_device = torch._C._cuda_getDevice
        self._current_stream_address = torch._C._cuda_getCurrentRawStream
        # A child has no readers. A Timer can get here with tracing off, when nobody calls `after_fork`.
        os.register_at_fork(after_in_child=self.close)
        created = EventRecorder(index)
        # The reader's first pass measures the clock offset, and every mark should come after that.
        created.reader.refresh(time.monotonic() + _READER_START_S)
        recorder = self._recorders.setdefault(index, created)
        if recorder is not created:
            created.device.failure = Fallback.SHUTDOWN  # another thread opened the device first
        return recorder


def _why_untimed(start: CudaTimestamp, end: CudaTimestamp) -> str | None:
    return start.why_untimed() or end.why_untimed() or (end.original_end or end).why_untimed()


def _annotate(span: Timed, key: str, value: str) -> None:
    span.attributes = {**(span.attributes or {}), key: value}
