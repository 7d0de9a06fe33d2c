"""Opens and closes one loop's steps and evaluation passes, so that each begins where the last one ended."""

from __future__ import annotations

from typing import TYPE_CHECKING

from otel_torch._clocks.marks import Mark
from otel_torch._finished import Site
from otel_torch._names import Kind
from otel_torch._tracing.records import Instant, Parent, Trace
from otel_torch._tracing.scope import new_record

if TYPE_CHECKING:
    from otel_torch._tracing.tracer import Tracer

# The pipeline adds the rank, which may not be known yet.
_RANK = Site("rank", Kind.RANK)
_STEP = Kind.STEP
# For a process group that came after the first step, and that no hook saw coming.
_STEPS_BETWEEN_LOOKS = 16
_TRACES_AT_ONCE = 16
_spare_traces: list[Trace] = []


class Passes:
    """At most one of `step` and `evaluation` is open."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.step: Trace | None = None
        self.evaluation: Trace | None = None
        # A step whose ids were needed before an update showed that there is one.
        self.upcoming: Trace | None = None
        # When the last phase ended.
        self.last_end = 0
        self.last_end_mark: Mark | None = None
        self._resume_at: Instant | None = None
        self._opened = 0

    @property
    def open(self) -> Trace | None:
        return self.step or self.evaluation

    def next_step(self, at: Instant) -> Trace:
        if self.upcoming is None:
            self.upcoming = self._new(_STEP, at)
            self._tracer.steps.assign_next(self.upcoming)
        return self.upcoming

    def open_step(self, at: Instant, number: int | None, caller: Parent) -> Trace:
        tracer = self._tracer
        steps = tracer.steps
        if not steps.detecting:
            self._resume_at = None  # a step marked by hand is what the user marked
        step, self.upcoming = self.upcoming, None
        if step is not None:
            assert step.top is not None
            step.top.start, step.top.start_mark = self._resume_at or at
            if number is not None:
                steps.renumber(step, number, by_hand=True)
        elif number is None:
            steps.assign_next(step := self._new(_STEP, at))
        else:
            steps.assign(step := self._new(_STEP, at), number)
        if caller is not None:
            step.linked = [caller]
        steps.last_key = step.key
        if not self._opened % _STEPS_BETWEEN_LOOKS:
            tracer.identity.confirm()
        self._opened += 1
        if tracer.setup is not None:
            tracer.setup.close()
        self.step = step
        return step

    def open_evaluation(self, at: Instant, caller: Parent) -> Trace:
        if self.evaluation is None:
            self.evaluation = self._new(Kind.EVAL, at)
            self.evaluation.linked = [] if caller is None else [caller]
            self._tracer.steps.assign_pass(self.evaluation)
            self._tracer.identity.notice()
        self.evaluation.current = True
        return self.evaluation

    def close(self, at: Instant | None) -> None:
        """End what is open at `at`, or with None where its last span ends."""
        trace = self.step or self.evaluation
        if trace is not None:
            self.step = self.evaluation = None
            self._finish(trace, at)

    def close_upcoming(self) -> None:
        """No update came, so it was no step."""
        trace, self.upcoming = self.upcoming, None
        if trace is not None:
            trace.kind, trace.number = Kind.OTHER, None
            self._finish(trace, None)

    def forget_time(self) -> None:
        """The time until the next step is nobody's, as between a notebook's cells."""
        self._resume_at = None

    def _new(self, kind: str, at: Instant) -> Trace:
        trace = _new_trace()
        trace.kind = kind
        trace.current = True
        top = trace.top = new_record(_RANK)
        top.span_id, top.trace = next(self._tracer.span_ids), trace
        top.start, top.start_mark = self._resume_at or at
        self._tracer.open.add(top)
        return trace

    def _finish(self, trace: Trace, at: Instant | None) -> None:
        top = trace.top
        assert top is not None
        if at is None:
            trace.ends_with_children = True
            at = self.last_end, self.last_end_mark
            if self.last_end < top.start:
                at = top.start, top.start_mark
        trace.current = False
        self._resume_at = at
        self._tracer.finish(top, at)


def _new_trace() -> Trace:
    """Many are made at once, as records are."""
    try:
        return _spare_traces.pop()
    except IndexError:
        _spare_traces.extend([Trace() for _ in range(_TRACES_AT_ONCE)])
        return Trace()
