"""The OpenTelemetry `Span` that the application sees: a face for one record."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import INVALID_SPAN_CONTEXT, Span, SpanContext, Status, StatusCode

from otel_torch._attributes import (
    MAX_COUNT,
    MAX_NAME,
    clean_attributes,
    clean_text,
    describe_exception,
)
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Event, Link
from otel_torch._tracing.scope import Scope

# In the year 2116. Sums of later times would not fit 64 bits.
_LATEST_NS = 2**62


class LiveSpan(Scope, Span):
    """A finished record belongs to the pipeline, so nothing here changes one."""

    @never_compile
    def get_span_context(self) -> SpanContext:
        try:
            return self.tracer.context_of(self.record) if self.record.span_id else INVALID_SPAN_CONTEXT
        except Exception:
            report_fault("giving out a span's ids")
            return INVALID_SPAN_CONTEXT

    def __copy__(self) -> LiveSpan:
        return self

    def is_recording(self) -> bool:
        return not self.record.finished

    @never_compile
    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    @never_compile
    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        try:
            if not self.record.finished:
                self.record.attributes = clean_attributes(attributes, self.record.attributes)
        except Exception:
            report_fault("setting attributes")

    @never_compile
    def add_event(
        self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None
    ) -> None:
        record = self.record
        try:
            if not record.finished and len(record.events) < MAX_COUNT:
                event = Event(clean_text(name, MAX_NAME), _monotonic(timestamp), clean_attributes(attributes))
                record.events = [*record.events, event]
        except Exception:
            report_fault("adding an event")

    @never_compile
    def add_link(self, context: SpanContext, attributes: Mapping[str, Any] | None = None) -> None:
        record = self.record
        try:
            if not record.finished and context.is_valid and len(record.links) < MAX_COUNT:
                link = Link(context.trace_id, context.span_id, clean_attributes(attributes))
                record.links = [*record.links, link]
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
        if self.is_recording() and status is not StatusCode.UNSET and self.record.status is not StatusCode.OK:
            self.record.status = StatusCode(status)
            self.record.status_message = clean_text(description or "") if status is StatusCode.ERROR else ""

    def update_name(self, name: str) -> None:
        if not self.record.finished:
            self.record.site = dataclasses.replace(self.record.site, name=clean_text(name, MAX_NAME))

    @never_compile
    def end(self, end_time: int | None = None) -> None:
        record = self.record
        if end_time is None or record.finished:
            self.tracer.finish(record)
        else:
            record.start_mark = None
            self.tracer.finish(record, (max(record.start, _monotonic(end_time)), None))


def _monotonic(unix_ns: int | None) -> int:
    if unix_ns is None:
        return time.monotonic_ns()
    return time.monotonic_ns() + min(max(int(unix_ns), 0), _LATEST_NS) - time.time_ns()
