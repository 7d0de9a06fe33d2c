"""A stretch of a loop: the parent of spans whose trace is not known yet, and the current span meanwhile.

A batch fetch may begin a step or an evaluation, and a module call after an update may begin the next step
or a GAN's second half. Spans hang under a stretch, and the loop settles the stretch once it knows.

A step starts in one hook and ends in another. Detaching across hooks would corrupt the application's
context, so a stretch is attached and never detached: once its trace is over, it stands for the span that
it displaced.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opentelemetry.trace import INVALID_SPAN_CONTEXT, Span, SpanContext

from otel_torch._tracing.records import Instant, Parent, Record, Trace

if TYPE_CHECKING:
    from otel_torch._tracing.loop import Loop
    from otel_torch._tracing.pending import Pending


class Stretch:
    def __init__(self, loop: Loop, displaced: Span | None, at: Instant | None) -> None:
        self.loop = loop
        self.displaced: Span | None = beneath(displaced)
        self.at = at
        # Set once, under the tracer's lock.
        self.settled = False
        self.parent: Parent = None
        self.trace: Trace | None = None
        # Until the loop has decided. The stretch may be settled before that, by `pin`.
        self.pending: Pending | None = None
        self.only_evaluated = True

    @property
    def live(self) -> bool:
        return not self.settled or (self.trace is not None and self.trace.current)

    def caller(self) -> Parent:
        return None if self.displaced is None else parent_from(self.displaced)

    def settle(self, trace: Trace | None) -> None:
        """Put it in `trace`, or with None back under the span that it displaced. The first call holds."""
        if not self.settled:
            parent = None if self.displaced is None else parent_from(self.displaced)
            if trace is not None and (parent is None or not lies_in(parent, trace)):
                parent = trace.top
            self.parent, self.trace, self.at = parent, trace, None
            self.settled = True

    def pin(self) -> None:
        """Settle on the loop's best guess, because an id is needed now."""
        with self.loop.tracer.lock:
            if not self.settled:
                self.settle(self.loop.guess())


def beneath(span: Any) -> Any:
    """The span itself, or what it displaced if it is a stretch."""
    if isinstance(span, Stretch):
        return span.displaced
    record = _record_of(span)
    return None if record is not None and not record.span_id else span


def parent_from(span: Any) -> Parent:
    """The parent of a span that starts while `span` is current."""
    if isinstance(span, Stretch):
        if span.live:
            return span
        span = span.displaced
    if span is None:
        return None
    if (record := _record_of(span)) is not None:
        # `use_span` can make one current before it has begun. As a parent, it could become its own forebear.
        return record if record.span_id else None
    context: SpanContext = span.get_span_context() if isinstance(span, Span) else INVALID_SPAN_CONTEXT
    return context if context.is_valid else None


def _record_of(span: object) -> Record | None:
    """If the span is one of ours."""
    record = None if span is None else getattr(span, "record", None)
    return record if type(record) is Record else None


def lies_in(parent: Parent, trace: Trace) -> bool:
    """Whether a child of `parent` would be in `trace`. It settles nothing."""
    while parent is not None and not isinstance(parent, SpanContext):
        if parent.trace is not None:
            return parent.trace is trace
        parent = parent.parent
    return parent is not None and parent.trace_id == trace.trace_id


def stretch_above(parent: Parent) -> Stretch | None:
    while type(parent) is Record:
        parent = parent.parent
    return parent if isinstance(parent, Stretch) else None
