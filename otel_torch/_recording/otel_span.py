"""A live span with OpenTelemetry's `Span` interface, for those that the application can find current."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import INVALID_SPAN_CONTEXT, Span, SpanContext, Status, StatusCode

from otel_torch._common.attributes import (
    MAX_COUNT,
    MAX_NAME,
    clean_attributes,
    clean_text,
    describe_exception,
)
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Kind
from otel_torch._common.spans import Event, Link, SpanTemplate
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.tracer import Tracer

# The pipeline adds the rank to the name, since it may not be known yet.
RANK = SpanTemplate("rank", Kind.RANK)
# In the year 2116. Sums of later times would not fit 64 bits.
_LATEST_NS = 2**62


class OtelSpan(LiveSpan, Span):
    """A span that has ended belongs to the pipeline, so nothing here changes one."""

    def __init__(self, tracer: Tracer, template: SpanTemplate, start_ns: int = 0) -> None:
        # Repeats `LiveSpan.__init__`, because calling it would add a tenth to the cost of every span.
        self.template = template
        self.parent = None
        self.start_ns = start_ns
        self.end_ns = 0
        self.trace = None
        self.tracer = tracer

    def __copy__(self) -> OtelSpan:
        return self

    @never_compile
    def get_span_context(self) -> SpanContext:
        try:
            return self.tracer.locator.context_of(self) if self.start_ns else INVALID_SPAN_CONTEXT
        except Exception:
            report_fault("giving out a span's ids")
            return INVALID_SPAN_CONTEXT

    def is_recording(self) -> bool:
        return not self.end_ns

    @never_compile
    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    @never_compile
    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        try:
            if not self.end_ns:
                self.attributes = clean_attributes(attributes, self.attributes)
        except Exception:
            report_fault("setting attributes")

    @never_compile
    def add_event(
        self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None
    ) -> None:
        try:
            if not self.end_ns and len(self.events) < MAX_COUNT:
                event = Event(clean_text(name, MAX_NAME), _monotonic(timestamp), clean_attributes(attributes))
                self.events = [*self.events, event]
        except Exception:
            report_fault("adding an event")

    @never_compile
    def add_link(self, context: SpanContext, attributes: Mapping[str, Any] | None = None) -> None:
        try:
            if not self.end_ns and context.is_valid and len(self.links) < MAX_COUNT:
                self.links = [
                    *self.links,
                    Link(context.trace_id, context.span_id, clean_attributes(attributes)),
                ]
        except Exception:
            report_fault("adding a link")

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, Any] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        self.add_event("exception", {**describe_exception(exception), **(attributes or {})}, timestamp)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if isinstance(status, Status):
            description = status.description
            status = status.status_code
        # As in the SDK, OK is final.
        if not self.end_ns and status is not StatusCode.UNSET and self.status is not StatusCode.OK:
            self.status = StatusCode(status)
            self.status_message = clean_text(description or "") if status is StatusCode.ERROR else ""

    def update_name(self, name: str) -> None:
        if not self.end_ns:
            self.template = dataclasses.replace(self.template, name=clean_text(name, MAX_NAME))

    @never_compile
    def end(self, end_time: int | None = None) -> None:
        if not self.start_ns:
            return
        if end_time is None:
            self.finish()
        else:
            self.finish_at(max(self.start_ns, _monotonic(end_time)))


def _monotonic(unix_ns: int | None) -> int:
    if unix_ns is None:
        return time.monotonic_ns()
    return time.monotonic_ns() + min(max(int(unix_ns), 0), _LATEST_NS) - time.time_ns()
