"""The trace that holds a process's set-up, and the log lines that say how long each part took.

The application's threads add to it. Any thread may close it, under the tracer's lock.
"""

from __future__ import annotations

from collections import Counter
from time import monotonic_ns

from opentelemetry.trace import SpanContext, StatusCode

from otel_torch import _names
from otel_torch._cluster.placement import find_placement
from otel_torch._faults import logger
from otel_torch._finished import Link, Site
from otel_torch._names import Kind
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.records import Parent, Record, Trace
from otel_torch._tracing.spans import HostSpan
from otel_torch._tracing.stretch import lies_in, parent_from, stretch_above
from otel_torch._tracing.tracer import Tracer

_ROOT = Site("setup", Kind.SETUP)
# A model may be materialised one module at a time. Further calls of one kind are only added up.
_MAX_CALLS = 512


class SetupTrace:
    """It stays open until the first step, a distributed model's first forward, or a flush."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.trace = Trace()
        self.root = self.trace.top = tracer.begin(_ROOT, None, (monotonic_ns(), None))
        self.root.trace = self.trace
        # Nobody waits for the root itself, so the time between its parts must not count as a stall.
        tracer.open.remove(self.root)
        self._end = self.root.start
        self._rank = 0
        self._calls: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        # Series of calls that have yet to be logged: how many, and their nanoseconds.
        self._series: dict[str, tuple[int, int]] = {}

    def part(self, site: Site, series: bool = False) -> HostSpan:
        """A span that logs its time. Those of a `series` log one total, once something else happens."""
        span = self.add(site)
        if not series:
            self.log_series()
        self._calls[site.name] += 1
        span.record.discarded = self._calls[site.name] > _MAX_CALLS
        span.on_exit = lambda record: self._count(record, series)
        return span

    def add(self, site: Site) -> HostSpan:
        caller = parent_from(get_context().get(SPAN_KEY))
        inside = lies_in(caller, self.trace)
        span = HostSpan(self.tracer, site, caller if inside else self.root)
        if not inside and (context := self._context_of(caller)):
            span.record.links = [Link(context.trace_id, context.span_id, {})]
        span.on_exit = self._extend
        return span

    def log_series(self) -> None:
        series, self._series = self._series, {}
        for name, (calls, time) in series.items():
            in_calls = f" in {calls} calls" if calls > 1 else ""
            logger.info("rank %d: %s took %.3f s%s", self._rank, name, time / 1e9, in_calls)

    def close(self) -> None:
        """The root ends where its last part did."""
        tracer = self.tracer
        with tracer.lock:
            if self.root.finished:
                return
            tracer.setup = None
            self.root.attributes = {**self._left_out}
            tracer.open.add(self.root)
            tracer.finish(self.root, (self._end, None))
        self.log_series()

    def _extend(self, record: Record) -> None:
        self._end = max(self._end, record.end)

    def _count(self, record: Record, series: bool) -> None:
        self._extend(record)
        # A new process group gives the process its rank.
        self.tracer.identity.notice()
        self._rank = find_placement().rank
        name, time = record.site.name, record.end - record.start
        if record.discarded:
            self._left_out.update({_names.LEFT_OUT_SPANS: 1, _names.LEFT_OUT_NS: time})
        if record.status is StatusCode.ERROR:
            logger.info("rank %d: %s failed after %.3f s", self._rank, name, time / 1e9)
            return
        calls, total = self._series.get(name, (0, 0))
        self._series[name] = calls + 1, total + time
        if not series:
            self.log_series()

    def _context_of(self, caller: Parent) -> SpanContext | None:
        """None inside a loop, where asking for an id would decide which step the caller is in."""
        if type(caller) is Record and stretch_above(caller) is None:
            return self.tracer.context_of(caller)
        return caller if isinstance(caller, SpanContext) else None


def setup_in(tracer: Tracer) -> SetupTrace:
    with tracer.lock:
        tracer.setup = tracer.setup or SetupTrace(tracer)
        return tracer.setup
