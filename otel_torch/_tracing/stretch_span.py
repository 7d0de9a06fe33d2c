"""A stretch as the application finds it when it asks for the current span."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import INVALID_SPAN, Span, SpanContext, Status, StatusCode

from otel_torch._compiling import never_compile
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.stretch import Stretch


class StretchSpan(Stretch, Span):
    @never_compile
    def _meant(self) -> Span:
        """The span that the application means when it finds this one current."""
        with self.loop.tracer.lock:
            trace = None
            if self.live:
                trace = self.trace if self.settled else self.loop.guess()
        if trace is None or trace.top is None:
            return self.displaced or INVALID_SPAN
        return LiveSpan(self.loop.tracer, trace.top)

    def get_span_context(self) -> SpanContext:
        return self._meant().get_span_context()

    def __copy__(self) -> StretchSpan:
        return self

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
