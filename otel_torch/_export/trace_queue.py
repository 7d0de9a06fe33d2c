"""A bounded queue of batches that drops whole traces when it is full. Its owner does the locking."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

from otel_torch._common.names import Kind
from otel_torch._common.spans import Batch

# A trace's last batch follows its first within seconds, and few traces are open at once.
_REMEMBERED_TRACES = 4096


def count_spans(batches: Iterable[Batch]) -> int:
    return sum([len(batch.spans) for batch in batches])


class TraceQueue:
    """Precious traces are taken first and dropped last. `spans` is the number of spans in the queue."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.spans = 0
        self._ordinary: deque[Batch] = deque()
        self._precious: deque[Batch] = deque()
        self._precious_ids: OrderedDict[int, None] = OrderedDict()
        self._dropped_ids: OrderedDict[int, None] = OrderedDict()

    def add(self, batches: Sequence[Batch], spans: int) -> int:
        """Queue batches that hold `spans` spans. Returns how many spans were dropped to make room."""
        for batch in batches:
            if batch.precious:
                self._precious.append(batch)
                _remember(self._precious_ids, batch.trace_id)
            else:
                self._ordinary.append(batch)
        self.spans = wanted = self.spans + spans
        while self.spans > self.capacity:
            self._drop_oldest()
        return wanted - self.spans

    def take(self, spans: int) -> tuple[list[Batch], int]:
        """Remove batches that hold about this many spans.

        Returns those to export, and the number of spans removed. That number includes the later batches of
        dropped traces, which are not exported because their children are missing.
        """
        taken, removed = [], 0
        for queue in (self._precious, self._ordinary):
            while queue and removed < spans:
                taken.append(batch := queue.popleft())
                removed += len(batch.spans)
        self.spans -= removed
        if self._dropped_ids:
            taken = [batch for batch in taken if batch.trace_id not in self._dropped_ids or _is_stall(batch)]
        return taken, removed

    def _drop_oldest(self) -> None:
        queue = self._ordinary or self._precious
        batch = queue.popleft()
        # A step is known to be slow or failed only at its end, when its first batches may be queued already.
        if queue is self._ordinary and batch.trace_id in self._precious_ids:
            self._precious.append(batch)
        else:
            self.spans -= len(batch.spans)
            _remember(self._dropped_ids, batch.trace_id)


def _is_stall(batch: Batch) -> bool:
    """A stall span is useful without the rest of its trace."""
    return batch.spans[-1].template.kind == Kind.STALL


def _remember(trace_ids: OrderedDict[int, None], trace_id: int) -> None:
    trace_ids[trace_id] = None
    if len(trace_ids) > _REMEMBERED_TRACES:
        trace_ids.popitem(last=False)
