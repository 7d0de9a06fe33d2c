"""The trace that holds a process's set-up, and the log lines that say how long each part took."""

from __future__ import annotations

import functools
from collections import Counter
from time import monotonic_ns

from opentelemetry.trace import SpanContext, StatusCode

from otel_torch._cluster.placement import find_placement
from otel_torch._common import names
from otel_torch._common.faults import logger
from otel_torch._common.names import Kind
from otel_torch._common.spans import Link, SpanTemplate
from otel_torch._recording.context import current_span
from otel_torch._recording.device import HOST
from otel_torch._recording.live_span import LiveSpan, Parent
from otel_torch._recording.spans import Block, PlacedBlock
from otel_torch._recording.starting import parent_from
from otel_torch._recording.tracer import Tracer

# Nobody waits for the root itself, so the time between its parts is no stall.
SETUP_ROOT = SpanTemplate("setup", Kind.SETUP)
# A model may be materialised one module at a time. Further calls of one kind are only added up.
_MAX_CALLS = 512


class SetupTrace:
    """It stays open until the first update, a distributed model's first forward, or a flush."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._root = LiveSpan(SETUP_ROOT, monotonic_ns())
        tracer.log.append(self._root)
        self._end_ns = self._root.start_ns
        self._rank = 0
        self._calls: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        # Series of calls that have yet to be logged: how many, and their nanoseconds.
        self._series: dict[str, tuple[int, int]] = {}

    def part(self, template: SpanTemplate, series: bool = False) -> Block:
        """A span that logs its time. Those of a `series` log one total, once something else happens."""
        span = self.add(template)
        if not series:
            self.log_series()
        self._calls[template.name] += 1
        span.discarded = self._calls[template.name] > _MAX_CALLS
        span.on_leave += (functools.partial(self._count, series),)
        return span

    def add(self, template: SpanTemplate) -> Block:
        """A span in this trace, linked to the span that is current if that lies elsewhere."""
        span = PlacedBlock(self.tracer, template)
        span.device, span.on_leave = HOST, (self._extend,)
        caller = parent_from(current_span())
        if self._holds(caller):
            span.parent = caller
            return span
        span.parent = self._root
        context = self.tracer.locator.context_if_placed(caller) if isinstance(caller, LiveSpan) else caller
        if isinstance(context, SpanContext):
            span.links = [Link(context.trace_id, context.span_id, {})]
        return span

    def log_series(self) -> None:
        series, self._series = self._series, {}
        for name, (calls, time) in series.items():
            in_calls = f" in {calls} calls" if calls > 1 else ""
            logger.info("rank %d: %s took %.3f s%s", self._rank, name, time / 1e9, in_calls)

    def close(self) -> None:
        """The root ends where its last part did."""
        self._root.attributes = {**self._left_out}
        self._root.finish_at(self._end_ns)
        self.log_series()

    def discard(self) -> None:
        self._root.discarded = True
        self.close()

    def _holds(self, span: Parent) -> bool:
        while isinstance(span, LiveSpan) and span is not self._root:
            span = span.parent
        if isinstance(span, SpanContext):
            return self._root.trace is not None and span.trace_id == self._root.trace.trace_id
        return span is not None

    def _extend(self, span: LiveSpan) -> None:
        self._end_ns = max(self._end_ns, span.end_ns)

    def _count(self, series: bool, span: LiveSpan) -> None:
        # A new process group gives the process its rank.
        self.tracer.identity.notice()
        self._rank = find_placement().rank
        name, time = span.template.name, span.end_ns - span.start_ns
        if span.discarded:
            self._left_out.update({names.LEFT_OUT_SPANS: 1, names.LEFT_OUT_NS: time})
        if span.status is StatusCode.ERROR:
            logger.info("rank %d: %s failed after %.3f s", self._rank, name, time / 1e9)
            return
        calls, total = self._series.get(name, (0, 0))
        self._series[name] = calls + 1, total + time
        if not series:
            self.log_series()


# A dictionary, so that threads can open and close a tracer's set-up without a lock.
_open: dict[Tracer, SetupTrace] = {}


def open_setup(tracer: Tracer) -> SetupTrace | None:
    return _open.get(tracer)


def setup_in(tracer: Tracer) -> SetupTrace:
    """The open set-up trace, or a new one."""
    if (setup := _open.get(tracer)) is None:
        made = SetupTrace(tracer)
        if (setup := _open.setdefault(tracer, made)) is not made:
            made.discard()
    return setup


def end_setup(tracer: Tracer) -> None:
    if _open and (setup := _open.pop(tracer, None)):
        setup.close()
