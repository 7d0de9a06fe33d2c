"""A stretch of a loop: the parent of spans whose trace is not known yet, and the current span meanwhile.

A batch fetch may begin a step or an evaluation, and a module call after an update may begin the next step
or a GAN's second half. Spans hang under a stretch, and the loop settles the stretch once it knows.

A step starts in one hook and ends in another. Detaching across hooks would corrupt the application's
context, so a stretch is attached and never detached: once its trace is over, it stands for the span that
it displaced.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import INVALID_SPAN, INVALID_SPAN_CONTEXT, Span, SpanContext, Status, StatusCode

from otel_torch._compiling import never_compile
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.records import Instant, Parent, Record, Trace

if TYPE_CHECKING:
    from otel_torch._tracing.loop import Loop
    from otel_torch._tracing.pending import Pending


class Stretch(Span):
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

    @never_compile
    def _meant(self) -> Span:
        """The span that the application means when it finds this one current."""
        with self.loop.tracer.lock:
            trace = None
            if self.live:
                trace = self.trace if self.settled else self.loop.guess()
        if trace is None or trace.top is None:
            return self.displaced or INVALID_SPAN
        span = LiveSpan()
        span.tracer = self.loop.tracer
        span.record = trace.top
        return span

    def get_span_context(self) -> SpanContext:
        return self._meant().get_span_context()

    def is_recording(self) -> bool:
        return self._meant().is_recording()

    def set_attribute(self, key: str, value: Any) -> None:
        self._meant().set_attribute(key, value)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._meant().set_attributes(attributes)

    def add_event(self, *args: Any, **kwargs: Any) -> None:
        self._meant().add_event(*args, **kwargs)

    def add_link(self, *args: Any, **kwargs: Any) -> None:
        self._meant().add_link(*args, **kwargs)

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        self._meant().record_exception(*args, **kwargs)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        self._meant().set_status(status, description)

    def update_name(self, name: str) -> None:
        self._meant().update_name(name)

    def end(self, end_time: int | None = None) -> None:
        """A step ends when its loop says so."""
        if not self.live and self.displaced:
            self.displaced.end(end_time)


def beneath(span: Any) -> Any:
    """The span itself, or what it displaced if it is a stretch."""
    return span.displaced if type(span) is Stretch else span


def parent_from(span: Any) -> Parent:
    """The parent of a span that starts while `span` is current."""
    if type(span) is Stretch:
        if span.live:
            return span
        span = span.displaced
    if span is None:
        return None
    if isinstance(span, LiveSpan):
        return span.record
    context: SpanContext = span.get_span_context() if isinstance(span, Span) else INVALID_SPAN_CONTEXT
    return context if context.is_valid else None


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
    return parent if type(parent) is Stretch else None
