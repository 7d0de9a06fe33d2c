"""Hands finished spans to every destination, and keeps count of them.

The pipeline thread calls `submit`; any thread may call the rest. `_lock` makes `recorded` and the
destinations' counts change together, and is never held while waiting.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch
from otel_torch._config.settings import Settings
from otel_torch._export.counters import Dropped
from otel_torch._export.destinations import Destinations
from otel_torch._export.sink import Sink
from otel_torch._export.trace_queue import count_spans
from otel_torch._export.worker import ExportWorker

# Few enough to queue within half a millisecond, and enough that most calls wake each worker only once.
_BATCHES_AT_ONCE = 2048


class ExportFanout:
    def __init__(self, settings: Settings) -> None:
        self._lock = threading.RLock()
        self._recorded = 0
        self._closed = self._abandoned = False
        self._destinations = Destinations(settings)
        # The workers' threads start now, because from Python 3.12 none can start at exit.
        self._workers = [ExportWorker(sink, counters) for sink, counters in self._destinations.chosen]

    @property
    def sinks(self) -> list[Sink]:
        return [worker.sink for worker in self._workers]

    def submit(self, batches: Sequence[Batch]) -> None:
        if self._abandoned:
            return
        self._switch_to_late_provider()
        pacer = Pacer()
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            pacer.maybe_yield()
            part = batches[start : start + _BATCHES_AT_ONCE]
            if wanted := [batch for batch in part if batch.sampled and batch.spans]:
                self._queue(wanted)

    def shed(self, count: int, reason: str) -> None:
        """Count spans that were lost before they got here."""
        if self._abandoned:
            return
        with self._lock:
            self._recorded += count
            for worker in self._workers:
                worker.counters.add(count, reason)

    def samples(self, trace_id: int, parent_sampled: bool | None) -> bool:
        """Whether any destination keeps this trace. `parent_sampled` is None for a trace of our own."""
        if self._abandoned:
            return False
        self._switch_to_late_provider()
        # Every sampler is asked, because each remembers its answer for when the spans come.
        samplers = [worker.sink.sampler for worker in self._workers]
        answers = [sampler is None or sampler.keeps(trace_id, parent_sampled) for sampler in samplers]
        return any(answers)

    def flush(self, deadline: float) -> bool:
        if self._abandoned:
            return False
        for worker in self._workers:
            worker.begin_flush()
        for worker in self._workers:
            worker.finish_flush(deadline)
        return self.all_delivered()

    def shutdown(self, deadline: float) -> bool:
        if self._abandoned:
            return False
        with self._lock:
            self._closed = True
        for worker in self._workers:
            worker.begin_close(deadline)
        for worker in self._workers:
            worker.finish_close(deadline)
        return self.all_delivered()

    def all_delivered(self) -> bool:
        return not self._abandoned and all(worker.counters.all_delivered() for worker in self._workers)

    def stats(self) -> dict[str, Any]:
        if self._abandoned:
            return {"recorded": 0, "destinations": {}}
        with self._lock:
            destinations = {worker.sink.name: worker.counters.counts() for worker in self._workers}
            return {"recorded": self._recorded, "destinations": destinations}

    def abandon(self) -> None:
        """Called in a forked child, where the workers' threads are gone and their locks may be held."""
        self._abandoned = True
        for worker in self._workers:
            worker.abandon()

    def _queue(self, batches: list[Batch]) -> None:
        spans = count_spans(batches)
        with self._lock:
            if self._closed:
                self.shed(spans, Dropped.SHUTDOWN)
                return
            self._recorded += spans
            for worker in self._workers:
                worker.submit(batches, spans)

    def _switch_to_late_provider(self) -> None:
        if provider := self._destinations.late_provider():
            self._workers[0].redirect(provider)
