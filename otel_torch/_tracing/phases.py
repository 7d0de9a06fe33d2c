"""The spans of a step's phases. Hooks ask for one, then use it as a context manager.

Each function returns a span that has already begun, or None if there is to be none.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic_ns
from types import TracebackType

from opentelemetry.trace import Span, StatusCode

from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._names import Kind, Phase
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.records import Instant, Parent, Record
from otel_torch._tracing.spans import Block, find_parent
from otel_torch._tracing.tracer import Tracer, process, record_failure, this_thread

DATA = Site(Phase.DATA, Kind.PHASE)
BACKWARD = Site(Phase.BACKWARD, Kind.PHASE)


class PhaseSpan(Block):
    loop: Loop
    # Runs as the span ends, with the exception if there was one.
    on_exit: Callable[[PhaseSpan, BaseException | None], None] | None = None
    _was_nested = False

    @never_compile
    def __enter__(self) -> Span:
        return self

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        loop, record = self.loop, self.record
        loop.depth -= 1
        this_thread.nested = self._was_nested
        try:
            self.leave()
            if error is not None and not record.finished:
                record_failure(record, error)
            if self.on_exit is not None:
                self.on_exit(self, error)
            if loop.updated_inside and not loop.depth:
                _count_as_update(loop, record)
            if error is not None and loop.pending is not None:
                loop.pending.failed = record.status is StatusCode.ERROR
            mark = record.start_mark and self.tracer.clock.mark_end(record.start_mark)
            end = monotonic_ns(), mark
            if not record.discarded:
                loop.passes.last_phase_end = end
            self.tracer.finish(record, end)
        except Exception:
            report_fault("ending a phase")


def current_loop() -> Loop | None:
    """This thread's loop, or None if automatic spans are off."""
    loop = this_thread.loop
    if loop is not None and loop.tracer is process.tracer:
        return loop
    tracer = automatic_tracer()
    return loop_in(tracer) if tracer else None


def automatic_tracer() -> Tracer | None:
    """The tracer for hooks. A loader's worker runs modules as transforms, which are no phases."""
    if process.tracer is None and process.wake is None:
        return None
    from torch.utils.data import get_worker_info

    if get_worker_info() is not None:
        return None
    return process.tracer or (process.wake() if process.wake else None)


def loop_in(tracer: Tracer) -> Loop:
    loop = this_thread.loop
    if loop is None or loop.tracer is not tracer:
        loop = this_thread.loop = Loop(tracer)
        with tracer.lock:
            tracer.loops = [*tracer.loops, loop]
    return loop


def begin_fetch(loop: Loop, iterator: object | None) -> PhaseSpan | None:
    if this_thread.nested or _reads_ahead(loop):
        return None
    span = _begin(loop, DATA, lambda at: loop.fetch(at, iterator))
    span.on_exit = _end_fetch
    this_thread.nested = True
    return span


def begin_call(loop: Loop, site: Site, trains: bool, evaluates: bool) -> PhaseSpan:
    """An outermost module call, or a graph's replay."""
    span = _begin(loop, site, lambda at: loop.call(at, trains, evaluates))
    this_thread.nested = True
    return span


def begin_backward(loop: Loop) -> PhaseSpan:
    tracer = loop.tracer
    this_thread.uses_device = True
    owner = _owner_of_forward(loop)
    span = _begin(loop, BACKWARD, loop.backward if owner is None else owner.lend)
    span.on_exit = _end_backward
    this_thread.nested = True
    tracer.backward, tracer.backward_loop = span.record, loop
    return span


def begin_update(loop: Loop, site: Site, optimizer: int) -> PhaseSpan:
    this_thread.uses_device = True
    if not loop.depth:
        loop.updates_in_the_open = True
    elif not loop.updates_in_the_open:
        loop.updated_inside = True  # a module whose call is the whole step, and not an inner loop's optimizer
    return _begin(loop, site, lambda at: loop.update(at, optimizer))


def _begin(loop: Loop, site: Site, place: Callable[[Instant], Parent]) -> PhaseSpan:
    tracer = loop.tracer
    span = PhaseSpan(tracer, site)
    span.loop = loop
    if this_thread.paused:
        span.record.discarded = True
    at = monotonic_ns(), tracer.mark() if this_thread.uses_device else None
    if loop.depth or loop.by_hand:
        parent = find_parent(tracer, get_context().get(SPAN_KEY))
        span._was_nested = this_thread.nested
    else:
        with tracer.lock:
            parent = place(at)
    span.begin(get_context(), parent, *at)
    loop.depth += 1
    return span


def _end_fetch(span: PhaseSpan, error: BaseException | None) -> None:
    if isinstance(error, StopIteration):
        span.record.discarded |= not span.record.exposed
        if not span.loop.depth and not span.loop.by_hand:
            with span.tracer.lock:
                span.loop.exhausted()


def _end_backward(span: PhaseSpan, error: BaseException | None) -> None:
    span.tracer.backward = span.tracer.backward_loop = None


def _count_as_update(loop: Loop, phase: Record) -> None:
    """However many optimizers ran inside a phase, as in gradient hooks, together they are one update."""
    loop.updated_inside = False
    if not loop.by_hand:
        with loop.tracer.lock:
            loop.update((phase.start, phase.start_mark), id(loop))


def _reads_ahead(loop: Loop) -> bool:
    """Whether this thread only fetches for another. The step does not wait for those fetches."""
    if loop.stepped or loop.thread is threading.main_thread() or (loop.pending and loop.pending.called):
        return False
    return any(other.expects_step for other in loop.tracer.loops)


def _owner_of_forward(loop: Loop) -> Loop | None:
    """The loop whose forward this backward belongs to, if that ran on another thread."""
    if loop.stepped or loop.pending is not None or loop.by_hand:
        return None
    return next((other for other in loop.tracer.loops if other.by_hand or other.awaits_backward), None)
