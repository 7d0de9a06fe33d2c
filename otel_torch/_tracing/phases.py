"""The spans of a step's phases. Hooks ask for one, then use it as a context manager.

Each function returns a span that has already begun, or None if there is to be none.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from traceback import walk_stack
from types import TracebackType

from opentelemetry.trace import Span

from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._names import Kind, Phase
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.records import Parent, Record
from otel_torch._tracing.spans import Block, find_parent
from otel_torch._tracing.tracer import Tracer, process, record_failure, this_thread

DATA = Site(Phase.DATA, Kind.PHASE)
BACKWARD = Site(Phase.BACKWARD, Kind.PHASE)


class PhaseSpan(Block):
    loop: Loop
    # Runs as the span ends, with the exception if there was one.
    on_exit: Callable[[PhaseSpan, BaseException | None], None] | None
    # How things stood outside it.
    depth: int
    was_nested: bool

    @never_compile
    def __enter__(self) -> Span:
        return self

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        loop, record = self.loop, self.record
        loop.depth = self.depth
        this_thread.nested = self.was_nested
        try:
            self.leave()
            if error is not None:
                self._end_early(error)
            if self.on_exit is not None:
                self.on_exit(self, error)
            if loop.updated_inside and not loop.depth:
                _count_as_update(loop, record)
            end = monotonic_ns(), record.start_mark and self.tracer.clock.mark_end(record.start_mark)
            if not record.discarded:
                loop.passes.last_phase_end = end
            self.tracer.finish(record, end)
        except Exception:
            report_fault("ending a phase")

    def _end_early(self, error: BaseException) -> None:
        loop, record = self.loop, self.record
        if record.site is DATA and isinstance(error, StopIteration):
            record.discarded |= not record.exposed
            if not loop.depth and not loop.by_hand:
                with self.tracer.lock:
                    loop.exhausted()
        elif not record.finished and record_failure(record, error) and loop.pending is not None:
            loop.pending.failed = True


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
    if this_thread.nested or (not loop.stepped and _reads_ahead(loop)):
        return None
    return _begin(loop, DATA, True, loop.fetch, iterator)


def begin_call(loop: Loop, site: Site, trains: bool, evaluates: bool) -> PhaseSpan:
    """An outermost module call, or a graph's replay."""
    return _begin(loop, site, True, loop.call, trains, evaluates)


def begin_backward(loop: Loop) -> PhaseSpan:
    owner = None
    if not loop.stepped:
        this_thread.uses_device = True
        owner = _owner_of_forward(loop)
    span = _begin(loop, BACKWARD, True, loop.backward if owner is None else owner.lend)
    span.on_exit = _end_backward
    loop.tracer.backward, loop.tracer.backward_loop = span.record, loop
    return span


def begin_update(loop: Loop, site: Site, optimizer: int, has_closure: bool = False) -> PhaseSpan:
    """Without a closure, a module that runs inside is the optimizer's own, such as its compiled graph."""
    if not loop.updates_in_the_open:
        this_thread.uses_device = True
        # Inside a phase it is a module whose call is the whole step, and not an inner loop's optimizer.
        loop.updates_in_the_open, loop.updated_inside = not loop.depth, loop.depth > 0
    return _begin(loop, site, not has_closure, loop.update, optimizer)


def _begin(loop: Loop, site: Site, nests: bool, place: Callable[..., Parent], *event: object) -> PhaseSpan:
    """Every call on this path is paid for with cold caches, since a kernel has just run."""
    tracer, thread = loop.tracer, this_thread
    span = PhaseSpan(tracer, site)
    span.loop, span.on_exit, span.depth, span.was_nested = loop, None, loop.depth, False
    if not span.depth:
        loop.outermost = span
    if thread.paused:
        span.record.discarded = True
    start, mark = at = monotonic_ns(), tracer.mark() if thread.uses_device else None
    if loop.depth or loop.by_hand:
        parent = find_parent(tracer, get_context().get(SPAN_KEY))
        span.was_nested = thread.nested
    else:
        with tracer.lock:
            parent = place(at, *event)
    span.begin(get_context(), parent, start, mark)
    loop.depth += 1
    if nests:
        thread.nested = True
    return span


@never_compile
def recover() -> None:
    """For a hook's wrapper to call on Ctrl-C, which may have struck as its span began or ended."""
    loop = this_thread.loop
    callers = (frame for frame, _ in walk_stack(sys._getframe(2)) if frame.f_code.co_name == "wrapper")
    if loop is None or any(type(frame.f_locals.get("span")) is PhaseSpan for frame in callers):
        return  # the phase around it will put things right
    loop.depth, loop.update_span, this_thread.nested = 0, None, False
    if (span := loop.outermost) is not None:
        span.leave()
        loop.tracer.finish(span.record)
        if loop.tracer.backward is span.record:
            loop.tracer.backward = loop.tracer.backward_loop = None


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
    if loop.thread is threading.main_thread() or (loop.pending and loop.pending.called):
        return False
    return any(other.expects_step for other in loop.tracer.loops)


def _owner_of_forward(loop: Loop) -> Loop | None:
    """The loop whose forward this backward belongs to, if that ran on another thread."""
    if loop.pending is not None or loop.by_hand:
        return None
    return next((other for other in loop.tracer.loops if other.by_hand or other.awaits_backward), None)
