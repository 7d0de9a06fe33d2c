"""Begins and ends a step that the user marks."""

from __future__ import annotations

from otel_torch._faults import report_fault
from otel_torch._tracing.context import get_context
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import loop_in
from otel_torch._tracing.scope import Scope
from otel_torch._tracing.tracer import active, record_failure, this_thread


class OpenStep(Scope):
    loop: Loop

    def close(self, error: BaseException | None) -> None:
        loop, tracer = self.loop, self.tracer
        try:
            if error is not None and not self.record.finished:
                record_failure(self.record, error)
            loop.by_hand = False
            Scope.leave(self)
            with tracer.lock:
                loop.passes.close(tracer.now())
                loop.passes.forget_time()
        except Exception:
            report_fault("ending a step")


class StepSpan(OpenStep, LiveSpan):
    """The rank's span of an open step."""


def begin_step(number: int | None) -> StepSpan | None:
    """None if tracing is off, or inside another step."""
    try:
        tracer = active()
        if tracer is None:
            return None
        loop = loop_in(tracer)
        if loop.by_hand:
            return None
        this_thread.uses_device = True
        with tracer.lock:
            tracer.steps.detecting = False
            top = loop.open_step(loop.before_step_by_hand(tracer.now()), number).top
            loop.by_hand = True
        assert top is not None
        span = StepSpan(tracer, top)
        span.loop = loop
        Scope.enter(span, get_context())
        return span
    except Exception:
        report_fault("starting a step")
        return None
