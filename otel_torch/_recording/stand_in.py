"""The current span between a step's phases, while nobody knows yet which step that is.

A step starts in one hook and ends in another. Detaching a context across hooks would corrupt the
application's own, so a stand-in is attached and never detached. Inside a step it stands for the rank span,
and otherwise for the span that it displaced. It asks only when somebody uses it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import INVALID_SPAN, Span, SpanContext, Status, StatusCode

from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.tracer import process


class StandIn(Span):
    def __init__(self, loop: Loop, phase: LiveSpan, displaced: object) -> None:
        self.loop = loop
        self.displaced: object = displaced.displaced if type(displaced) is StandIn else displaced
        self._phase = phase

    def copied_after(self) -> LiveSpan | None:
        """On another thread, the phase that it began with: a copied context stays with that phase's step."""
        return None if this_thread.loop is self.loop else self._phase

    @never_compile
    def _meant(self) -> Span:
        try:
            tracer = process.tracer
            if tracer is not None and tracer.detecting:
                tracer.identity.notice()
                if rank_span := tracer.locator.rank_span(self.loop, self.copied_after(), self.displaced):
                    return rank_span
        except Exception:
            report_fault("finding the current step")
        return self.displaced if isinstance(self.displaced, Span) else INVALID_SPAN

    def __copy__(self) -> StandIn:
        return self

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
        if (meant := self._meant()) is self.displaced:
            meant.end(end_time)
