"""One destination's queue and thread, so that a slow destination holds up no other.

The pipeline thread calls `submit`. The lane's own thread drives the sink, and sleeps while there is nothing
to do. Any thread may flush or close. `_changed` guards the backlog and the requests, and is never held
while the sink works.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from otel_torch._export.backlog import Backlog
from otel_torch._export.ledger import WAITING, Dropped, Ledger
from otel_torch._export.sink import Sink, seconds_until, start_thread
from otel_torch._faults import report_fault, warn_once
from otel_torch._finished import Batch
from otel_torch._pacing import Pacer

# Six traces of the greatest size; about 20 MB, and only while a destination is stuck.
CAPACITY = 60_000
# Taken from the backlog at a time. Few enough to gather, and to free, well within a millisecond.
_HANDFUL = 1024
# With this many spans queued, resting for the training thread's sake would end in shedding.
_BEHIND = CAPACITY // 4
_AFTER_FAULT_S = 1.0


class Lane:
    def __init__(self, sink: Sink, ledger: Ledger) -> None:
        self.sink = sink  # the newest; the thread may still be finishing with the one before
        self.ledger = ledger
        self._serving = sink
        self._backlog = Backlog(CAPACITY)
        self._pacer = Pacer()
        self._changed = threading.Condition()
        self._flushes_asked = self._flushes_done = 0
        self._close_by: float | None = None
        self._closed = False
        self._thread = start_thread(sink.name, self._run)

    def submit(self, batches: Sequence[Batch], spans: int) -> None:
        with self._changed:
            self.ledger.add(spans, WAITING)
            shed = sum(map(self._backlog.add, batches))
            self.ledger.move(shed, WAITING, Dropped.QUEUE_FULL)
            self._set_pace()
            self._changed.notify_all()
        if shed:
            warn_once("the %s destination cannot keep up, so whole steps are being dropped", self.sink.name)

    def redirect(self, sink: Sink) -> None:
        """Give what is queued, and all that follows, to another sink. The counts carry on."""
        with self._changed:
            self.sink = sink
            self._changed.notify_all()

    def begin_flush(self) -> None:
        with self._changed:
            self._flushes_asked += 1
            self._set_pace()
            self._changed.notify_all()

    def finish_flush(self, deadline: float) -> None:
        asked = self._flushes_asked
        if self._wait(lambda: self._flushes_done >= asked or self._closed, deadline):
            self._serving.wait(deadline)

    def begin_close(self, deadline: float) -> None:
        with self._changed:
            self._close_by = deadline
            self._set_pace()
            self._changed.notify_all()

    def finish_close(self, deadline: float) -> None:
        if not self._wait(lambda: self._closed, deadline):
            with self._changed:
                self.ledger.move(self._backlog.spans, WAITING, Dropped.SHUTDOWN)
                self._backlog = Backlog(CAPACITY)
            counts = self.ledger.counts()
            if left := counts[WAITING] + counts["reasons"].get(Dropped.SHUTDOWN, 0):
                warn_once("%d spans had not reached the %s destination by shutdown", left, self.sink.name)
        elif self._thread:
            self._thread.join(seconds_until(deadline))

    def abandon(self) -> None:
        self._serving.abandon()

    def _wait(self, done: Callable[[], bool], deadline: float) -> bool:
        while not self._thread and not done() and time.monotonic() < deadline:
            self._work()
        with self._changed:
            return self._changed.wait_for(done, seconds_until(deadline))

    def _set_pace(self) -> None:
        awaited = self._flushes_asked > self._flushes_done or self._close_by is not None
        self._pacer.hurry = awaited or self._backlog.spans > _BEHIND

    def _has_work(self) -> bool:
        if self._close_by is not None or self.sink is not self._serving:
            return True
        return (
            self._backlog.spans > 0 or self._flushes_asked > self._flushes_done
        ) and not self._serving.full

    def _run(self) -> None:
        pause = None
        while not self._closed:
            with self._changed:
                if not (has_work := self._has_work()):
                    has_work = self._changed.wait_for(self._has_work, pause)
                    self._pacer.restart()
            try:
                pause = _AFTER_FAULT_S
                if has_work:
                    self._work()
                pause = None if self._closed else self._serving.tend()
            except Exception:
                report_fault(f"delivering spans to the {self._serving.name} destination")

    def _work(self) -> None:
        with self._changed:
            batches = self._backlog.take(_HANDFUL)
            drained, asked, close_by = not self._backlog.spans, self._flushes_asked, self._close_by
            previous, self._serving = self._serving, self.sink
            self._set_pace()
        self._write(batches)
        if previous is not self._serving:
            previous.close(time.monotonic() + 1)
        if not drained or (close_by is None and asked == self._flushes_done):
            return
        try:
            if close_by is None:
                self._serving.flush()
            else:
                self._serving.close(close_by)
        finally:
            with self._changed:
                self._flushes_done, self._closed = asked, close_by is not None
                self._changed.notify_all()

    def _write(self, batches: list[Batch]) -> None:
        unsettled = sum(len(batch.spans) for batch in batches)
        try:
            if sampler := self._serving.sampler:
                batches = sampler.kept(batches, self._pacer)
                passed_over = unsettled - sum(len(batch.spans) for batch in batches)
                self.ledger.move(passed_over, WAITING, Dropped.SAMPLER)
                unsettled -= passed_over
            for count, place in self._serving.write(batches, self._pacer) if batches else ():
                self.ledger.move(count, WAITING, place)
                unsettled -= count
        finally:
            self.ledger.move(unsettled, WAITING, Dropped.FAULT)
