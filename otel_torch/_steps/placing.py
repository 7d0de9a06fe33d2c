"""Gives each span its trace and its id, and queues it for the pipeline. The log reader's lock guards it."""

from __future__ import annotations

from collections import deque

from opentelemetry.trace import SpanContext

from otel_torch._recording.live_span import LiveSpan, Parent, Trace
from otel_torch._steps.ids import TraceIds

# With this many spans queued, at about 400 bytes each, new traces are dropped whole.
MAX_QUEUED = 100_000


class SpanPlacer:
    def __init__(self, ids: TraceIds) -> None:
        self._ids = ids
        # Parents before their children, but for a rank span, which comes when its trace has been closed.
        self.queue: deque[LiveSpan] = deque()
        # Spans that wait for their parent's ruling.
        self.waiting = 0
        # Counts since the run began.
        self._dropped = self._dropped_and_taken = 0

    def take_dropped(self) -> int:
        """How many spans were dropped since the last call. Only the pipeline calls it, with no lock."""
        count = self._dropped - self._dropped_and_taken
        self._dropped_and_taken += count
        return count

    def trace_of(self, parent: Parent) -> Trace | None:
        """The trace that a child of `parent` would be in, if that is known."""
        if isinstance(parent, SpanContext):
            return self._ids.find(parent.trace_id)
        return None if parent is None else parent.trace

    def place(self, span: LiveSpan) -> None:
        """Put a span in its parent's trace, once that is known, or in a trace of its own."""
        parent, trace = span.parent, span.trace
        span.span_id = span.promised_id or next(self._ids.span_ids)
        if trace is not None:
            self._begin_trace(trace, span)  # its hook has made the trace
        elif isinstance(parent, LiveSpan):
            if (trace := parent.trace) is None:
                parent.waiting = parent.waiting or []
                parent.waiting.append(span)
                self.waiting += 1
                return
        elif parent is None:
            trace = self._begin_trace(Trace(span.template.kind, span.start_ns), span)
        elif (trace := self._ids.find(parent.trace_id)) is None:
            trace = Trace(span.template.kind, span.start_ns)
            trace.remote_parent, trace.dropped = parent, len(self.queue) >= MAX_QUEUED
            self._ids.remember(trace)
        self.put(span, trace)

    def place_under(self, span: LiveSpan, local_root: LiveSpan) -> None:
        """Put a span in a step or an evaluation. It keeps its parent only if that is there too."""
        trace = local_root.trace
        assert trace is not None
        if span.parent is None or self.trace_of(span.parent) is not trace:
            span.parent = local_root
        span.span_id = span.promised_id or next(self._ids.span_ids)
        self.put(span, trace)

    def make_local_root(self, span: LiveSpan, trace: Trace) -> None:
        """Give a rank span its trace and its id. It is queued separately."""
        span.trace, span.parent = self._begin_trace(trace, span), None

    def _begin_trace(self, trace: Trace, local_root: LiveSpan) -> Trace:
        if not trace.local_root_id:
            trace.local_root_id = local_root.span_id or next(self._ids.span_ids)
            trace.dropped = len(self.queue) >= MAX_QUEUED
        local_root.span_id = trace.local_root_id
        return trace

    def put(self, span: LiveSpan, trace: Trace) -> None:
        """Queue a span as a part of `trace`, along with the descendants that have waited for it."""
        span.trace = trace
        trace.size += 1
        # One endless trace must not grow without a bound either.
        if trace.dropped or (len(self.queue) >= 2 * MAX_QUEUED and span.span_id != trace.local_root_id):
            self._dropped += not span.discarded
            span.parent = None
        else:
            self.queue.append(span)
        if span.waiting:
            self._put_descendants(span, trace)

    def _put_descendants(self, span: LiveSpan, trace: Trace) -> None:
        """Not by recursion, since spans can nest deeper than Python's calls."""
        family, span.waiting = span.waiting or [], None
        for member in family:
            family += member.waiting or ()
            member.waiting = None
            self.put(member, trace)
        self.waiting -= len(family)
