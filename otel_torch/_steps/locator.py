"""Gives out ids to those who cannot wait for a ruling: log records, other libraries' spans and RPCs.

The asker reads the log up to date and takes the best guess, and those ids never change. A wrong guess
misplaces the asker's own span. It moves no boundary and changes no count, because the detector never hears of
it.
"""

from __future__ import annotations

from typing import cast

from opentelemetry.trace import INVALID_SPAN_CONTEXT, NonRecordingSpan, Span, SpanContext

from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan, Trace
from otel_torch._recording.loop import Loop
from otel_torch._recording.otel_span import OtelSpan
from otel_torch._recording.stand_in import StandIn
from otel_torch._recording.starting import parent_from
from otel_torch._steps.reader import LogReader


class SpanLocator:
    def __init__(self, reader: LogReader) -> None:
        self._reader = reader

    def context_of(self, span: LiveSpan) -> SpanContext:
        span.exposed = True
        if span.trace is None or not span.span_id:
            self._reader.when_up_to_date(self._reader.pin, span)
        return self._context(span.trace, span.span_id)

    def context_if_placed(self, span: LiveSpan) -> SpanContext | None:
        self._reader.when_up_to_date(lambda: None)
        return None if span.trace is None else self.context_of(span)

    def rank_span(self, loop: Loop, copied_after: LiveSpan | None, displaced: object) -> Span | None:
        root = self._reader.when_up_to_date(self._rank_span, loop, copied_after, parent_from(displaced))
        if root is None and loop.is_handler and (traces := self._reader.loops.get(loop)):
            traces.skips_first_step |= not traces.detector.has_stepped
        return cast("Span | None", root)

    def glance(self, span: Span) -> tuple[SpanContext, int | None]:
        reader, meant = self._reader, cast("object", span)
        if isinstance(meant, StandIn):
            asked = meant.loop, meant.copied_after(), parent_from(meant.displaced)
            meant = reader.when_up_to_date(self._rank_span, *asked) or meant.displaced
        if isinstance(meant, LiveSpan) and meant.start_ns and meant.trace is None:
            meant = reader.when_up_to_date(self._likely_ids, meant)
        if isinstance(meant, LiveSpan):
            context = self._context(meant.trace, meant.span_id)
        else:
            context = meant.get_span_context() if isinstance(meant, Span) else INVALID_SPAN_CONTEXT
        trace = reader.ids.find(context.trace_id)
        return context, None if trace is None else trace.number

    def _context(self, trace: Trace | None, span_id: int) -> SpanContext:
        if trace is None:
            return INVALID_SPAN_CONTEXT
        if not (trace.trace_id or trace.remote_parent):
            self._reader.tracer.identity.notice()
        return self._reader.ids.context(trace, span_id)

    def _rank_span(self, loop: Loop, copied_after: LiveSpan | None, displaced: object) -> OtelSpan | None:
        traces = self._reader.loops.get(loop)
        root = None if traces is None else traces.guess()
        if root is None or (copied_after is not None and copied_after.trace not in (None, root.trace)):
            return None
        if isinstance(displaced, LiveSpan):
            # One that still waits for a ruling was opened among the same undecided events.
            return None if displaced.trace in (None, root.trace) else root
        is_inside = (
            isinstance(displaced, SpanContext) and self._reader.placer.trace_of(displaced) is root.trace
        )
        return None if is_inside else root

    def _likely_ids(self, span: LiveSpan) -> object:
        """A log line is not worth a misplaced span, so in doubt it only names the likeliest trace."""
        if span.trace is None and (found := self._reader.undecided_ancestor(span)):
            traces, event = found
            if not traces.detector.is_sure_of_guess or traces.loop.is_handler:
                if (root := traces.guess()) and root.trace:
                    span.promised_id = span.span_id or span.promised_id or next(self._reader.ids.span_ids)
                    return NonRecordingSpan(self._context(root.trace, span.promised_id))
                if event.kind != events.SPAN:
                    return event.current
            self._reader.pin(span)
        return span
