"""Times spans by CUDA events, without ever waiting for the device. It imports torch only after the process.

Training threads make marks. The pipeline thread calls `poll`, `resolve` and `give_up`.
A Timer calls `elapsed_ns` and `wait_ns` on its own thread.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from threading import get_ident
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from otel_torch import _names
from otel_torch._clocks import marks
from otel_torch._clocks.marks import Mark
from otel_torch._clocks.timeline import NS_PER_DRIFTED_NS
from otel_torch._faults import report_fault, warn_once
from otel_torch._finished import SpanData
from otel_torch._names import Fallback

if TYPE_CHECKING:
    import torch

    from otel_torch._clocks.gpu import Gpu

# Those that tell whether they are in use without being started by the question.
_OTHER_ACCELERATORS = ("xpu", "mtia", "npu", "hpu")
# Stands in for `torch.cuda` once we may not touch it.
_OUT_OF_REACH = SimpleNamespace(_initialized=False)
_MAY_BE_IN_USE = SimpleNamespace(_initialized=True)
# Two of the pipeline's idle ticks. After that a Timer collects for itself.
_PIPELINE_SILENT_NS = 1_000_000_000
_TIMER_COLLECTS_EVERY_NS = 10_000_000
_FIRST_WAIT_S, _LONGEST_WAIT_S = 50e-6, 2e-3
_ROUNDING_NS = 1_000


class Timed(SpanData):
    """A span whose `start` and `end` are the host's until it has been resolved."""

    start_mark: Mark | None
    end_mark: Mark | None


class DeviceClock:
    """One for the process."""

    # torch's own, bound when the first device is found in use.
    _current_device: Callable[[], int]
    _current_handle: Callable[[int], int]

    def __init__(self) -> None:
        # While this is not `_initialized`, `mark()` would give None, and callers can save the call.
        self.accelerator: Any = _MAY_BE_IN_USE
        self._cuda: Any = None
        self._gpus: dict[int, Gpu] = {}
        self._without_cuda: Mark | None = None
        self._polled_at = 0

    def mark(self, device: int | None = None) -> Mark | None:
        """Mark the current stream of a device, by default the thread's. None if there is none in use."""
        try:
            if not self._gpus:
                cuda = self._cuda or self._find_cuda()
                if device is None and not cuda._initialized:
                    return self._without_cuda
                return self._mark_new(device)
            index = self._current_device() if device is None else device
            try:
                gpu = self._gpus[index]
                lane = gpu.lanes[self._current_handle(index)]
            except KeyError:
                return self._mark_new(device)
            return gpu.record(lane)
        except Exception:
            report_fault("marking a CUDA stream")
            return marks.FAILED

    def mark_end(self, start: Mark) -> Mark | None:
        """Mark the end of what began at `start`: on its stream, and on the thread's new one if it changed."""
        if start.fallback or not self._gpus:
            return start
        try:
            lane = start.lane
            gpu = lane.gpu
            end = gpu.record(lane)
            if self._current_handle(gpu.index) == lane.handle or start.thread != get_ident():
                return end
            moved = self.mark(gpu.index)
            if end.fallback or moved is None or moved.fallback:
                return end
            moved.twin = end
            return moved
        except Exception:
            report_fault("marking a CUDA stream")
            return marks.FAILED

    def mark_on(self, stream: torch.Stream) -> Mark | None:
        """Mark a given stream."""
        try:
            gpu = self._open(stream.device_index)
            return gpu if isinstance(gpu, Mark) else gpu.record(gpu.lane_of(stream))
        except Exception:
            report_fault("marking a CUDA stream")
            return marks.FAILED

    def poll(self) -> None:
        """Read what the devices have passed since the last call."""
        self._polled_at = time.monotonic_ns()
        try:
            for gpu in list(self._gpus.values()):
                gpu.collect(paced=True)
            if self._cuda is not _OUT_OF_REACH:
                self._notice_other_accelerators()
        except Exception:
            report_fault("reading CUDA events")

    def resolve(self, span: Timed) -> bool:
        """Give a finished span the device's times, or the reason why not. False if it must wait."""
        start, end = span.start_mark, span.end_mark
        if start is None or end is None:
            self.give_up(span, (start and start.fallback) or Fallback.NOT_IN_USE)
            return True
        twin = end.twin or end
        if start.time is None:
            start.catch_up()
        if start.time is None or end.time is None or twin.time is None:
            reason = _why_untimed(start, end)
            if reason:
                self.give_up(span, reason)
            return reason is not None

        if twin is not end:
            if twin.time >= end.time:
                end = twin
            elif end.lane is not start.lane:
                # The other stream may have been busy with work from before the span.
                _annotate(span, _names.TIMING, _names.Timing.UPPER_BOUND)
        # The device cannot start before the host. Where it seems to, that is the error of the anchor.
        early = max(0, span.start - start.time)
        span.host_start, span.host_end = span.start - early, span.end - early
        span.start, span.end = start.time, start.time + _duration(start, end)
        span.stream = start.lane.label
        span.start_mark = span.end_mark = None
        return True

    def give_up(self, span: Timed, reason: str) -> None:
        """Leave the span with the host's times, and say why."""
        _annotate(span, _names.CLOCK_FALLBACK, reason)
        span.start_mark = span.end_mark = None

    def elapsed_ns(self, start: Mark, end: Mark) -> int | None:
        """The device's time between two marks, or None if that is not known, or not yet."""
        if end.time is None and not _why_untimed(start, end):
            now = time.monotonic_ns()
            unattended = now - self._polled_at > _PIPELINE_SILENT_NS
            if unattended and now - end.lane.gpu.collected_at > _TIMER_COLLECTS_EVERY_NS:
                self._collect_here(start, end)
        return _elapsed(start, end)

    def wait_ns(self, start: Mark, end: Mark) -> int | None:
        """Like `elapsed_ns`, but sleeps until the device has passed both marks, failed or hung."""
        pause = _FIRST_WAIT_S
        while _elapsed(start, end) is None and not _why_untimed(start, end):
            if not self._collect_here(start, end):
                break
            if _elapsed(start, end) is None:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_WAIT_S)
        return _elapsed(start, end)

    def close(self) -> None:
        """Make no CUDA call from now on."""
        self._cuda, self._gpus, self._without_cuda = _OUT_OF_REACH, {}, None

    def after_fork(self) -> None:
        """A child may use CUDA only if its parent had not."""
        if self._find_cuda()._initialized:
            self.close()

    def _find_cuda(self) -> Any:
        if self._cuda is None:
            cuda = sys.modules.get("torch.cuda")
            if not hasattr(cuda, "_initialized"):
                return _OUT_OF_REACH
            self._cuda = self.accelerator = cuda
            self._notice_other_accelerators()
        return self._cuda

    def _notice_other_accelerators(self) -> None:
        for name in _OTHER_ACCELERATORS:
            is_initialized = getattr(sys.modules.get(f"torch.{name}"), "is_initialized", None)
            if is_initialized and is_initialized():
                self._without_cuda, self.accelerator = marks.UNSUPPORTED, _MAY_BE_IN_USE

    def _mark_new(self, device: int | None) -> Mark | None:
        """The slow way, for a device or a stream that has had no mark yet."""
        cuda = self._find_cuda()
        if cuda is _OUT_OF_REACH and device is None:
            return None
        gpu = self._open(cuda.current_device() if device is None else device)
        if not isinstance(gpu, Mark):
            return gpu.record(gpu.lane_of(cuda.current_stream(gpu.index)))
        if gpu is marks.NOT_IN_USE:
            if device is None:
                return None
            if self._cuda is not _OUT_OF_REACH:
                warn_once(
                    "this process is not using cuda:%d; spans meant for it have the host's times", device
                )
        return gpu

    def _open(self, index: int) -> Gpu | Mark:
        """The device, or the mark that says why it cannot be had."""
        if gpu := self._gpus.get(index):
            return gpu
        if not self._find_cuda()._initialized:
            return marks.NOT_IN_USE

        import torch

        from otel_torch._clocks import cudart
        from otel_torch._clocks.gpu import Gpu

        if not cudart.is_usable():
            warn_once(
                "device time is not known to be safe on this build of torch; spans have the host's times"
            )
            return marks.UNSUPPORTED
        if not cudart.has_context(index):
            return marks.NOT_IN_USE
        self._current_device = torch._C._cuda_getDevice
        self._current_handle = torch._C._cuda_getCurrentRawStream
        return self._gpus.setdefault(index, Gpu(index))

    def _collect_here(self, start: Mark, end: Mark) -> bool:
        """False if the marks' devices can no longer be read."""
        try:
            for gpu in {start.lane.gpu, end.lane.gpu}:
                if self._gpus.get(gpu.index) is not gpu:
                    return False
                gpu.collect(paced=False)
        except Exception:
            report_fault("reading CUDA events")
            return False
        return True


def _why_untimed(start: Mark, end: Mark) -> str | None:
    return start.why_untimed() or end.why_untimed() or (end.twin.why_untimed() if end.twin else None)


def _elapsed(start: Mark, end: Mark) -> int | None:
    twin = end.twin or end
    if start.time is None or end.time is None or twin.time is None:
        return None
    return max(_duration(start, end), _duration(start, twin))


def _duration(start: Mark, end: Mark) -> int:
    """On the host's clock, so that spans which share a mark meet, unless that clock jumped in between."""
    assert start.time is not None and end.time is not None
    duration = end.time - start.time
    if start.lane.gpu is end.lane.gpu:
        measured = end.device_ns - start.device_ns
        if abs(duration - measured) > measured // NS_PER_DRIFTED_NS + _ROUNDING_NS:
            duration = measured
    return max(0, duration)


def _annotate(span: Timed, key: str, value: str) -> None:
    span.attributes = {**(span.attributes or {}), key: value}
