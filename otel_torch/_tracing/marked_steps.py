"""Begins and ends a step that the user marks."""

from __future__ import annotations

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span

from otel_torch._faults import report_fault
from otel_torch._tracing.context import SPAN_KEY, get_context, value_in
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import loop_in
from otel_torch._tracing.records import Trace
from otel_torch._tracing.scope import Scope
from otel_torch._tracing.tracer import active, process, record_failure, this_thread


class MarkedStep:
    def __init__(self, number: int | None) -> None:
        self._number = number
        self._loop: Loop | None = None
        self._span: LiveSpan | None = None

    def open(self) -> Span:
        """The rank's span. There is none if tracing is off, or inside another step."""
        try:
            loop = this_thread.loop
            if loop is None or loop.tracer is not process.tracer:
                if (tracer := active()) is None:
                    return INVALID_SPAN
                loop = loop_in(tracer)
            if loop.by_hand:
                return INVALID_SPAN
            # First, so that a signal handler's flush leaves the step alone.
            self._loop, loop.by_hand = loop, True
            context = get_context()
            top = _open_step(loop, self._number, context).top
            assert top is not None
            span = self._span = LiveSpan(loop.tracer, top)
            self._span.enter(context)
            return span
        except Exception:
            report_fault("starting a step")
            return INVALID_SPAN

    def close(self, error: BaseException | None) -> None:
        loop, span = self._loop, self._span
        if loop is None:
            return
        self._loop, self._span, loop.by_hand = None, None, False
        try:
            if span is not None:
                Scope.leave(span)
                if error is not None and not span.record.finished:
                    record_failure(span.record, error)
            # No lock: a shutdown may end it as well, and only the first end counts.
            loop.passes.close(loop.tracer.now())
            loop.passes.forget_time()
        except Exception:
            report_fault("ending a step")


def _open_step(loop: Loop, number: int | None, context: Context) -> Trace:
    tracer = loop.tracer
    # A step straight after another leaves nothing to decide, and a lone loop shares its numbers with nobody.
    if loop.only_marked and len(tracer.loops) == 1 and value_in(context, SPAN_KEY) is None:
        return loop.passes.open_step(tracer.now(), number, None)
    this_thread.uses_device = True
    with tracer.lock:
        tracer.steps.detecting = False
        pending = loop.before_step_by_hand(tracer.now())
        step = loop.open_step(pending, number)
        loop.only_marked = pending.displaced is None
        return step
