"""One CUDA device: its pool of events, and the marks that wait for it. Import it only once CUDA is in use.

Any thread may `record`, which takes no lock: it pops a free event and appends to `_recorded`.
Whichever thread holds `_collecting` owns the rest; that is the pipeline thread, or a Timer's without one.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from threading import get_ident
from time import monotonic_ns

import torch

from otel_torch._clocks import cudart, marks
from otel_torch._clocks.marks import Lane, Mark
from otel_torch._clocks.timeline import NS_PER_DRIFTED_NS, Ruler, Timeline
from otel_torch._faults import warn_once
from otel_torch._finished import Stream
from otel_torch._pacing import Pacer

# Lasts for the 0.5 s between two collections at 32,000 spans a second. Events are made as needed.
POOL_SIZE = 32_768
# A stream that passes no mark for this long is taken for hung, and its spans go out with host times.
STALL_NS = 60_000_000_000
# torch has 128 streams a device. Only a program that keeps making its own gets further.
_MAX_LANES = 1024
# So many marks are handled between two looks at the pacer.
_PIECE = 64

# At 100 ppm the clocks part by 10 µs in this time.
_ANCHOR_EVERY_NS = 100_000_000
# An idle stream answers in about 10 µs. An anchor that took longer is tried again.
_ANCHOR_TIGHT_NS = 20_000
_ANCHOR_TRIES = 4
_ANCHOR_PATIENCE_NS = 100_000


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.failed = False
        self.collected_at = 0
        self.lanes: dict[int, Lane] = {}  # by the stream's handle

        # No event is ever destroyed. That can block behind a stuck collective, make a context on
        # device 0, and abort a forked child or an exiting interpreter.
        self._events: list[torch.Event] = []
        cudart.keep_forever(self._events)
        self._free: deque[torch.Event] = deque()
        self._recorded: deque[Mark] = deque()

        self._collecting = threading.Lock()
        self._waiting: defaultdict[Lane, deque[Mark]] = defaultdict(deque)
        self._ruler = Ruler(self._free.append)
        self._timeline = Timeline()
        self._pacer = Pacer()
        self._anchor_lane: Lane | None = None
        self._anchored_at = -_ANCHOR_EVERY_NS
        # The first anchor is taken now, so that every mark lies after one.
        self.collect(paced=False)

    def lane_of(self, stream: torch.Stream) -> Lane:
        handle = cudart.handle_of(stream)
        if lane := self.lanes.get(handle):
            return lane
        if len(self.lanes) >= _MAX_LANES:
            self.lanes.clear()
        stream = cudart.generic(stream)
        label = Stream(f"cuda:{self.index}", stream.stream_id)
        lane = Lane(self, stream, handle, label, cudart.capture_check(stream, handle), self._recorded.append)
        return self.lanes.setdefault(handle, lane)

    def record(self, lane: Lane) -> Mark:
        if self.failed:
            return marks.FAILED
        try:
            if lane.is_capturing is not None and lane.is_capturing():
                return marks.CAPTURING
            try:
                event = self._free.pop()
            except IndexError:
                if len(self._events) >= POOL_SIZE:
                    return marks.POOL_EXHAUSTED
                # Not torch.cuda.Event, whose record costs twenty times as much and gives up the GIL.
                event = torch.Event(torch.device("cuda", self.index), enable_timing=True)
                self._events.append(event)
            mark = Mark()
            mark.lane = lane
            mark.event = event
            mark.thread = get_ident()
            mark.recorded_at = monotonic_ns()
            event.record(lane.stream)
        except RuntimeError as error:
            self._fail(error)
            return marks.FAILED
        lane.queue(mark)
        return mark

    def collect(self, *, paced: bool) -> None:
        """Give each mark that the device has passed its time, and take its event back. Waits for nothing."""
        idle = self.collected_at and not (self._recorded or self._waiting)
        if idle or not self._collecting.acquire(blocking=False):
            return
        try:
            self._pacer.hurry = not paced or len(self._recorded) > POOL_SIZE // 2
            self._pacer.restart()
            if not self.failed:
                with cudart.reading(self.index):
                    self._collect()
        except RuntimeError as error:
            self._fail(error)
        finally:
            if self.failed:
                self._recorded.clear()
                self._waiting.clear()
            self.collected_at = monotonic_ns()
            self._collecting.release()

    def _collect(self) -> None:
        for count in range(len(self._recorded)):
            mark = self._recorded.popleft()
            self._waiting[mark.lane].append(mark)
            if not count % _PIECE:
                self._pacer.breathe()
        passed: list[Mark] = []
        for lane, waiting in list(self._waiting.items()):
            self._take_passed(lane, waiting, passed)
        anchors = self._anchor()
        passed += [anchor for anchor, _ in anchors]
        if passed:
            self._place(passed, anchors)

    def _take_passed(self, lane: Lane, waiting: deque[Mark], passed: list[Mark]) -> None:
        now, count = monotonic_ns(), len(waiting)
        while waiting and waiting[0].event.query():
            mark = waiting.popleft()
            mark.device_ns = self._ruler.read(mark.event)
            passed.append(mark)
            if not len(passed) % _PIECE:
                self._pacer.breathe()
        if len(waiting) < count:
            lane.progressed_at = now
        lane.stalled = bool(waiting) and now - max(lane.progressed_at, waiting[0].recorded_at) > STALL_NS
        if not waiting:
            del self._waiting[lane]

    def _anchor(self) -> list[tuple[Mark, int]]:
        """Marks on an idle stream of our own, each with the host's time when it was first seen passed."""
        if self._anchor_lane is None:
            private = self.lane_of(cudart.private_stream(self.index))
            self._anchor_lane = replace(private, is_capturing=None, queue=lambda anchor: None)
        lane = self._anchor_lane
        if lane in self._waiting or monotonic_ns() - self._anchored_at < _ANCHOR_EVERY_NS:
            return []
        self._anchored_at = monotonic_ns()
        anchors = []
        for _ in range(_ANCHOR_TRIES):
            anchor = self.record(lane)
            if anchor.fallback:
                break
            seen_at = _watch(anchor)
            if seen_at is None:
                # It shares a hardware queue with the user's work, and will be read like any mark.
                self._waiting[lane].append(anchor)
                break
            anchor.device_ns = self._ruler.read(anchor.event)
            anchors.append((anchor, seen_at))
            if seen_at - anchor.recorded_at < _ANCHOR_TIGHT_NS:
                break
        return anchors

    def _place(self, passed: list[Mark], anchors: list[tuple[Mark, int]]) -> None:
        """The device passed each mark after it was recorded and before it was seen: that bounds the offset.

        A bound is worth less by the drift that may lie between its mark and the latest one.
        """
        latest = max(map(attrgetter("device_ns"), passed))
        high = monotonic_ns() - latest
        for anchor, seen_at in anchors:
            high = min(high, seen_at - anchor.device_ns + (latest - anchor.device_ns) // NS_PER_DRIFTED_NS)
        low = max(
            mark.recorded_at - mark.device_ns - (latest - mark.device_ns) // NS_PER_DRIFTED_NS
            for piece in self._in_pieces(passed)
            for mark in piece
        )
        self._timeline.extend(latest, min(low, high), high)
        for piece in self._in_pieces(passed):
            self._timeline.place(piece)

    def _in_pieces(self, many: list[Mark]) -> Iterator[list[Mark]]:
        for start in range(0, len(many), _PIECE):
            yield many[start : start + _PIECE]
            self._pacer.breathe()

    def _fail(self, error: RuntimeError) -> None:
        """A device's errors are sticky, and the user's to see: their next call raises the same one."""
        self.failed = True
        cause = str(error).partition("\n")[0]
        warn_once("spans have the host's times from now on, because cuda:%d reports: %s", self.index, cause)


def _watch(anchor: Mark) -> int | None:
    deadline = monotonic_ns() + _ANCHOR_PATIENCE_NS
    while not anchor.event.query():
        if monotonic_ns() > deadline:
            return None
    return monotonic_ns()
