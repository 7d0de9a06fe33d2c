"""Hands finished spans to every destination, and keeps count of them.

The pipeline thread calls `submit`; any thread may call the rest. `_lock` makes `recorded` and the
destinations' counts change together, and is never held while waiting.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from otel_torch._export.destinations import Destinations
from otel_torch._export.lane import Lane
from otel_torch._export.ledger import Dropped
from otel_torch._finished import Batch
from otel_torch._pacing import Pacer
from otel_torch._settings import Settings

# Batches queued between looks at the clock.
_SLICE = 128


class Delivery:
    def __init__(self, settings: Settings) -> None:
        self._lock = threading.RLock()
        self._recorded = 0
        self._closed = self._abandoned = False
        self._destinations = Destinations(settings)
        # Their threads start now, because from Python 3.12 none can start at exit.
        self._lanes = [Lane(sink, ledger) for sink, ledger in self._destinations.chosen]

    def submit(self, batches: Sequence[Batch]) -> None:
        if self._abandoned:
            return
        self._follow_provider()
        pacer = Pacer()
        for index in range(0, len(batches), _SLICE):
            pacer.breathe()
            if wanted := [
                batch for batch in batches[index : index + _SLICE] if batch.sampled and batch.spans
            ]:
                self._queue(wanted)

    def shed(self, count: int, reason: str) -> None:
        """Count spans that were lost before they got here."""
        if self._abandoned:
            return
        with self._lock:
            self._recorded += count
            for lane in self._lanes:
                lane.ledger.add(count, reason)

    def samples(self, trace_id: int, parent_sampled: bool | None) -> bool:
        """Whether any destination keeps this trace. `parent_sampled` is None for a trace of our own."""
        if self._abandoned:
            return False
        self._follow_provider()
        # Every sampler is asked, because each remembers its answer for when the spans come.
        samplers = [lane.sink.sampler for lane in self._lanes]
        answers = [sampler is None or sampler.keeps(trace_id, parent_sampled) for sampler in samplers]
        return any(answers)

    def flush(self, deadline: float) -> bool:
        if self._abandoned:
            return False
        for lane in self._lanes:
            lane.begin_flush()
        for lane in self._lanes:
            lane.finish_flush(deadline)
        return all(lane.ledger.all_delivered() for lane in self._lanes)

    def shutdown(self, deadline: float) -> bool:
        if self._abandoned:
            return False
        with self._lock:
            first, self._closed = not self._closed, True
        if first:
            for lane in self._lanes:
                lane.begin_close(deadline)
            for lane in self._lanes:
                lane.finish_close(deadline)
        return all(lane.ledger.all_delivered() for lane in self._lanes)

    def stats(self) -> dict[str, Any]:
        if self._abandoned:
            return {"recorded": 0, "destinations": {}}
        with self._lock:
            destinations = {lane.sink.name: lane.ledger.counts() for lane in self._lanes}
            return {"recorded": self._recorded, "destinations": destinations}

    def abandon(self) -> None:
        """Called in a forked child, where the lanes' threads are gone and their locks may be held."""
        self._abandoned = True
        for lane in self._lanes:
            lane.abandon()

    def _queue(self, batches: list[Batch]) -> None:
        spans = sum(len(batch.spans) for batch in batches)
        with self._lock:
            if self._closed:
                self.shed(spans, Dropped.SHUTDOWN)
                return
            self._recorded += spans
            for lane in self._lanes:
                lane.submit(batches, spans)

    def _follow_provider(self) -> None:
        if provider := self._destinations.late_provider():
            self._lanes[0].redirect(provider)
