"""One destination's queue and thread, so that a slow destination delays no other.

The pipeline thread calls `submit`. The worker's own thread calls the sink, and sleeps while there is nothing
to do. Any thread may flush or close. `_lock` guards the queue and the requests to flush or close, and is
never held while the sink works.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from otel_torch._common.faults import report_fault, warn_once
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch
from otel_torch._common.waiting import Condition
from otel_torch._export.counters import WAITING, Dropped, ExportCounters
from otel_torch._export.sink import Sink
from otel_torch._export.threads import seconds_until, start_thread
from otel_torch._export.trace_queue import TraceQueue, count_spans

# In spans: six traces of the greatest size. It is about 20 MB, and only while a destination is stuck.
CAPACITY = 60_000
# Few enough to take from the queue, and to free, within a millisecond.
_SPANS_PER_WRITE = 2048
# With this many spans queued, yielding to the training thread as often as usual would end in drops.
_FAR_BEHIND = CAPACITY // 4
_RETRY_AFTER_FAULT_S = 1.0


class ExportWorker:
    def __init__(self, sink: Sink, counters: ExportCounters) -> None:
        self.sink = sink
        self.counters = counters
        # The sink that the thread is using. After `redirect` it is the old one, until the thread notices.
        self._active = sink
        self._queue = TraceQueue(CAPACITY)
        self._pacer = Pacer()
        self._lock = threading.RLock()
        self._changed = Condition()
        self._flushes_asked = self._flushes_done = 0
        self._close_by: float | None = None
        self._closed = False
        self._thread = start_thread(sink.name, self._run)

    def submit(self, batches: Sequence[Batch], spans: int) -> None:
        with self._lock:
            self.counters.add(spans, WAITING)
            dropped = self._queue.add(batches, spans)
            self.counters.move(dropped, WAITING, Dropped.QUEUE_FULL)
            self._notify()
        if dropped:
            warn_once("the %s destination cannot keep up, so whole steps are being dropped", self.sink.name)

    def redirect(self, sink: Sink) -> None:
        """Give what is queued, and all that follows, to another sink. The counts continue."""
        with self._lock:
            self.sink = sink
            self._notify()

    def begin_flush(self) -> None:
        with self._lock:
            self._flushes_asked += 1
            self._notify()

    def finish_flush(self, deadline: float) -> None:
        asked = self._flushes_asked
        if self._wait(lambda: self._flushes_done >= asked or self._closed, deadline):
            self._active.wait(deadline)

    def begin_close(self, deadline: float) -> None:
        with self._lock:
            self._close_by = deadline
            self._notify()

    def finish_close(self, deadline: float) -> None:
        if not self._wait(lambda: self._closed, deadline):
            with self._lock:
                self.counters.move(self._queue.spans, WAITING, Dropped.SHUTDOWN)
                self._queue = TraceQueue(CAPACITY)
            counts = self.counters.counts()
            if left := counts[WAITING] + counts["reasons"].get(Dropped.SHUTDOWN, 0):
                warn_once("%d spans had not reached the %s destination by shutdown", left, self.sink.name)
        elif self._thread:
            self._thread.join(seconds_until(deadline))

    def abandon(self) -> None:
        self._active.abandon()

    def _wait(self, done: Callable[[], bool], deadline: float) -> bool:
        # If Python was exiting and refused us a thread, the caller does the work.
        while not self._thread and not done() and time.monotonic() < deadline:
            self._work()
        return self._changed.wait_for(done, seconds_until(deadline))

    def _notify(self) -> None:
        self._set_pace()
        self._changed.notify_all()

    def _set_pace(self) -> None:
        awaited = self._flushes_asked > self._flushes_done or self._close_by is not None
        self._pacer.hurry = awaited or self._queue.spans > _FAR_BEHIND

    def _has_work(self) -> bool:
        if self._close_by is not None or self.sink is not self._active:
            return True
        return (self._queue.spans > 0 or self._flushes_asked > self._flushes_done) and not self._active.full

    def _run(self) -> None:
        timeout = None
        while not self._closed:
            if not (has_work := self._has_work()):
                has_work = self._changed.wait_for(self._has_work, timeout)
                self._pacer.restart()
            try:
                timeout = _RETRY_AFTER_FAULT_S
                if has_work:
                    self._work()
                timeout = None if self._closed else self._active.poll()
            except Exception:
                report_fault(f"delivering spans to the {self._active.name} destination")

    def _work(self) -> None:
        """Write the next batches. If that empties the queue, do the flush or close that was asked for."""
        with self._lock:
            batches, spans = self._queue.take(_SPANS_PER_WRITE)
            drained, asked, close_by = not self._queue.spans, self._flushes_asked, self._close_by
            previous, self._active = self._active, self.sink
            self._set_pace()
        self._write(batches, spans)
        if previous is not self._active:
            previous.close(time.monotonic() + 1)
        if not drained or (close_by is None and asked == self._flushes_done):
            return
        try:
            if close_by is None:
                self._active.flush()
            else:
                self._active.close(close_by)
        finally:
            with self._lock:
                self._flushes_done, self._closed = asked, close_by is not None
                self._changed.notify_all()

    def _write(self, batches: list[Batch], spans: int) -> None:
        """Account for `spans` spans, of which those that are not in `batches` were dropped by the queue."""

        def account(count: int, state: str) -> None:
            nonlocal spans
            self.counters.move(count, WAITING, state)
            spans -= count

        try:
            account(spans - count_spans(batches), Dropped.QUEUE_FULL)
            if sampler := self._active.sampler:
                batches = list(filter(sampler.keeps_batch, self._pacer.paced(batches)))
                account(spans - count_spans(batches), Dropped.SAMPLER)
            for result in self._active.write(batches, self._pacer) if batches else ():
                account(result.spans, result.state)
        finally:
            account(spans, Dropped.FAULT)
