"""A bounded queue of batches that sheds whole traces. Its owner does the locking."""

from __future__ import annotations

from collections import OrderedDict

from otel_torch._finished import Batch
from otel_torch._names import Kind

# A trace's last batch follows its first within seconds, and few traces are open at once.
_REMEMBERED_TRACES = 4096


class Backlog:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.spans = 0
        self._ordinary: OrderedDict[int, list[Batch]] = OrderedDict()
        self._precious: OrderedDict[int, list[Batch]] = OrderedDict()
        self._shed: OrderedDict[int, None] = OrderedDict()

    def add(self, batch: Batch) -> int:
        """Queue a batch, and return how many spans were shed."""
        trace_id = batch.trace_id
        # Parents come after their children, so they must follow them out. A stall stands on its own.
        if trace_id in self._shed and batch.spans[-1].site.kind != Kind.STALL:
            return len(batch.spans)
        if batch.precious or trace_id in self._precious:
            self._precious.setdefault(trace_id, self._ordinary.pop(trace_id, [])).append(batch)
        else:
            self._ordinary.setdefault(trace_id, []).append(batch)
        self.spans += len(batch.spans)
        shed = 0
        while self.spans > self.capacity:
            shed += self._shed_oldest()
        return shed

    def take(self, spans: int) -> list[Batch]:
        """Remove whole traces, the precious first, until they hold this many spans or none is left."""
        taken: list[Batch] = []
        rest = max(self.spans - spans, 0)
        while self.spans > rest:
            for batch in (self._precious or self._ordinary).popitem(last=False)[1]:
                self.spans -= len(batch.spans)
                taken.append(batch)
        return taken

    def _shed_oldest(self) -> int:
        trace_id, batches = (self._ordinary or self._precious).popitem(last=False)
        self._shed[trace_id] = None
        if len(self._shed) > _REMEMBERED_TRACES:
            self._shed.popitem(last=False)
        count = sum(len(batch.spans) for batch in batches)
        self.spans -= count
        return count
