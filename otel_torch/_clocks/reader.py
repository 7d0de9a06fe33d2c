"""The thread that gives one device's marks their times. It makes all of our background CUDA calls.

Any of those calls can block for as long as the device hangs, so no thread waits for this one without a
deadline. Other threads append to `recorded` and call the public methods. The thread owns everything else.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from operator import attrgetter
from time import monotonic_ns
from typing import NamedTuple

from otel_torch._clocks import cudart
from otel_torch._clocks.events import POOL_SIZE, EventPool, EventTimeReader
from otel_torch._clocks.marks import CudaDevice, CudaStream, CudaTimestamp
from otel_torch._clocks.offsets import NS_PER_DRIFTED_NS, ROUNDING_NS, ClockOffsetModel
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Fallback
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Stream
from otel_torch._common.waiting import Event

# A stream that passes no mark for this long counts as hung, and its spans go out with the host's times.
STALL_NS = 60_000_000_000
# The thread also wakes by itself, so that the pipeline finds most marks read, and a Timer needs no pipeline.
_READ_EVERY_S = 0.2
# After the process was suspended, a call also seems to have been blocked. So we watch it for this long.
_CONFIRM_BLOCKED_S = 1.0

# At 100 ppm the clocks part by 10 µs in this time.
_ANCHOR_EVERY_NS = 100_000_000
# An idle stream answers in about 10 µs. An anchor that took longer is tried again.
_ANCHOR_TIGHT_NS = 20_000
_ANCHOR_TRIES = 4
_ANCHOR_PATIENCE_NS = 100_000


class _Anchor(NamedTuple):
    """A mark on an idle stream of our own, and the host's time when we first saw it complete."""

    mark: CudaTimestamp
    seen_at: int


class ReaderThread:
    def __init__(self, device: CudaDevice, pool: EventPool) -> None:
        self.recorded: deque[CudaTimestamp] = deque()
        self._device = device
        self._pool = pool
        self._woken = Event()
        # When the latest complete pass began.
        self._read_at = 0
        # When the pass under way last moved on. 0 between passes.
        self._active_at = 0
        # A value of `_active_at` that looks blocked, and when `poll` first saw it.
        self._suspect = (0, 0.0)

        self._pending: defaultdict[CudaStream, deque[CudaTimestamp]] = defaultdict(deque)
        self._times = EventTimeReader(pool)
        self._offsets = ClockOffsetModel()
        self._pacer = Pacer()
        self._anchored_at = -_ANCHOR_EVERY_NS
        threading.Thread(target=self._run, name=f"otel-torch-cuda:{device.index}", daemon=True).start()

    def wake(self) -> None:
        self._woken.set()

    def poll(self) -> None:
        """Wake the thread. If it has long been blocked in one call, the marks so far count as stalled."""
        self.wake()
        active_at, now = self._active_at, monotonic_ns()
        if active_at and now - active_at > STALL_NS:
            suspect, since = self._suspect
            if suspect != active_at:
                self._suspect = active_at, time.monotonic()
            elif time.monotonic() - since > _CONFIRM_BLOCKED_S:
                self._device.stalled_until = now

    def refresh(self, deadline: float) -> bool:
        """Wait until all that the device has passed by now is read. False if the deadline came first."""
        asked_at = monotonic_ns()
        while self._read_at < asked_at and not self._device.failure and time.monotonic() < deadline:
            self.wake()
            time.sleep(0.001)
        return self._read_at >= asked_at

    def _run(self) -> None:
        try:
            self._active_at = monotonic_ns()
            cudart.set_device(self._device.index)
            with cudart.relaxed_capture_mode():
                handle = cudart.create_stream()
                self._anchor_stream = CudaStream(self._device, handle, handle.value or 0, Stream("", 0))
                self._read_until_failure()
        except cudart.CudaError as error:
            self._device.fail(error)
        except Exception:
            self._device.failure = Fallback.ERROR
            report_fault("reading CUDA events")

    def _read_until_failure(self) -> None:
        while not self._device.failure:
            began = self._active_at = monotonic_ns()
            if self.recorded or self._pending or not self._read_at:
                self._read()
            self._read_at, self._active_at, self._device.stalled_until = began, 0, 0
            self._woken.wait(_READ_EVERY_S)
            self._woken.clear()

    def _read(self) -> None:
        """Give its time to each mark that the device has passed, and return its event to the pool."""
        self._pacer.hurry = len(self.recorded) > POOL_SIZE // 2
        self._pacer.restart()
        for _ in self._pacer.paced(range(len(self.recorded))):
            mark = self.recorded.popleft()
            self._pending[mark.stream].append(mark)
        passed = [mark for stream in list(self._pending) for mark in self._read_stream(stream)]
        anchors = self._take_anchors()
        passed += [anchor.mark for anchor in anchors]
        if passed:
            self._set_host_times(passed, anchors)

    def _read_stream(self, stream: CudaStream) -> list[CudaTimestamp]:
        pending, passed, now = self._pending[stream], [], monotonic_ns()
        # A hung stream gets only this query, which torch finds less likely to block than reading a time.
        if cudart.is_complete(pending[0].event):
            stream.progressed_at = now
            while pending and (device_ns := self._times.read(pending[0].event)) is not None:
                # Rounding must not put a mark before its predecessor, or a child could outlast its parent.
                if not 0 < stream.latest_device_ns - device_ns < ROUNDING_NS:
                    stream.latest_device_ns = device_ns
                pending[0].device_ns = stream.latest_device_ns
                passed.append(pending.popleft())
                self._active_at = monotonic_ns()
        is_stalled = pending and now - max(stream.progressed_at, pending[0].recorded_at) > STALL_NS
        stream.stalled_until = now if is_stalled else 0
        if not pending:
            del self._pending[stream]
        return passed

    def _take_anchors(self) -> list[_Anchor]:
        if self._anchor_stream in self._pending or monotonic_ns() - self._anchored_at < _ANCHOR_EVERY_NS:
            return []
        self._anchored_at = monotonic_ns()
        anchors: list[_Anchor] = []
        while len(anchors) < _ANCHOR_TRIES and (anchor := self._take_anchor()):
            anchors.append(anchor)
            if anchor.seen_at - anchor.mark.recorded_at < _ANCHOR_TIGHT_NS:
                break
        return anchors

    def _take_anchor(self) -> _Anchor | None:
        event = self._pool.take()
        if event is None:
            return None
        mark = CudaTimestamp()
        mark.stream, mark.event, mark.recorded_at = self._anchor_stream, event, monotonic_ns()
        cudart.record(event, mark.stream.handle)
        deadline = monotonic_ns() + _ANCHOR_PATIENCE_NS
        while not cudart.is_complete(event):
            if monotonic_ns() > deadline:
                # The stream shares a hardware queue with the user's work. A later pass reads the mark.
                self._pending[mark.stream].append(mark)
                return None
        seen_at, device_ns = monotonic_ns(), self._times.read(event)
        assert device_ns is not None
        mark.device_ns = device_ns
        return _Anchor(mark, seen_at)

    def _set_host_times(self, passed: list[CudaTimestamp], anchors: list[_Anchor]) -> None:
        """The device passed each mark after it was recorded and before it was seen: that bounds the offset.

        Each bound is loosened by the drift that may lie between its mark and the latest one.
        """
        self._pacer.restart()
        latest = max(map(attrgetter("device_ns"), passed))
        high = monotonic_ns() - latest
        for mark, seen_at in anchors:
            high = min(high, seen_at - mark.device_ns + (latest - mark.device_ns) // NS_PER_DRIFTED_NS)
        low = max(
            mark.recorded_at - mark.device_ns - (latest - mark.device_ns) // NS_PER_DRIFTED_NS
            for mark in self._pacer.paced(passed)
        )
        self._offsets.extend(latest, min(low, high), high)
        self._offsets.set_host_times(self._pacer.paced(passed))
