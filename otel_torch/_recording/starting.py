"""Puts a new span in the log, under the span that is current."""

from __future__ import annotations

from time import monotonic_ns

from opentelemetry.trace import Span

from otel_torch._common.spans import SpanTemplate
from otel_torch._recording.context import current_span
from otel_torch._recording.events import SPAN, LoopEvent
from otel_torch._recording.live_span import LiveSpan, Parent
from otel_torch._recording.stand_in import StandIn
from otel_torch._recording.tracer import Tracer, in_backward


def start_span(tracer: Tracer, template: SpanTemplate) -> LiveSpan:
    """Begin a span on the host's clock that does not become the current span. The caller finishes it."""
    span = LiveSpan(template, monotonic_ns())
    log_span(tracer, span, current_span())
    return span


def log_span(tracer: Tracer, span: LiveSpan, current: object) -> None:
    """`current` is what the context held when the span began."""
    if type(current) is StandIn and tracer.detecting:
        tracer.log.append(LoopEvent(SPAN, current.copied_after(), current.loop, span, current))
        return
    parent = span.parent = None if current is None else parent_from(current)
    if parent is None:
        if tracer.backward is not None and not tracer.backward[0].end_ns and in_backward():
            span.parent = tracer.backward[0]
        else:
            tracer.identity.notice()
    tracer.log.append(span)


def parent_from(current: object) -> Parent:
    """The parent of a span that starts while `current` is the current span, leaving steps aside."""
    if type(current) is StandIn:
        current = current.displaced
    if current is None:
        return None
    if isinstance(current, LiveSpan):
        # `use_span` can make one current before it has begun. As a parent, it could become its own ancestor.
        return current if current.start_ns else None
    context = current.get_span_context() if isinstance(current, Span) else None
    return context if context is not None and context.is_valid else None
