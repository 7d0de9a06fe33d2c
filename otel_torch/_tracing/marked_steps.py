"""Begins and ends a step that the user marks."""

from __future__ import annotations

from opentelemetry.trace import INVALID_SPAN, Span

from otel_torch._faults import report_fault
from otel_torch._tracing.context import get_context
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import loop_in
from otel_torch._tracing.scope import Scope
from otel_torch._tracing.tracer import active, record_failure, this_thread


class MarkedStep:
    def __init__(self, number: int | None) -> None:
        self._number = number
        self._loop: Loop | None = None
        self._span: LiveSpan | None = None

    def open(self) -> Span:
        """The rank's span. There is none if tracing is off, or inside another step."""
        try:
            tracer = active()
            if tracer is None:
                return INVALID_SPAN
            loop = loop_in(tracer)
            if loop.by_hand:
                return INVALID_SPAN
            this_thread.uses_device = True
            with tracer.lock:
                tracer.steps.detecting = False
                top = loop.open_step(loop.before_step_by_hand(tracer.now()), self._number).top
                assert top is not None
                span = LiveSpan(tracer, top)
                self._loop, self._span, loop.by_hand = loop, span, True
            Scope.enter(span, get_context())
            return span
        except Exception:
            report_fault("starting a step")
            return INVALID_SPAN

    def close(self, error: BaseException | None) -> None:
        loop, span = self._loop, self._span
        if loop is None or span is None:
            return
        self._span, loop.by_hand = None, False
        try:
            Scope.leave(span)
            if error is not None and not span.record.finished:
                record_failure(span.record, error)
            with loop.tracer.lock:
                loop.passes.close(loop.tracer.now())
                loop.passes.forget_time()
        except Exception:
            report_fault("ending a step")
