"""The spans of a step's phases. Hooks ask for one, and close it.

Each function returns a span that has already begun, or None if there is to be none.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from traceback import walk_stack

from opentelemetry.context import Context

from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._names import Kind, Phase
from otel_torch._tracing.context import SPAN_KEY, get_context, value_in
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.placing import find_parent
from otel_torch._tracing.records import Instant, Parent, Record
from otel_torch._tracing.scope import Scope, new_record
from otel_torch._tracing.tracer import Tracer, process, record_failure, this_thread

DATA = Site(Phase.DATA, Kind.PHASE)
BACKWARD = Site(Phase.BACKWARD, Kind.PHASE)


class OpenPhase(Scope):
    loop: Loop
    on_exit: Callable[[], None] | None
    # How things stood outside it.
    depth: int
    was_nested: bool

    def close(self, error: BaseException | None) -> None:
        loop, tracer, record = self.loop, self.tracer, self.record
        pending = loop.pending
        loop.depth, loop.nested = self.depth, self.was_nested
        try:
            Scope.leave(self)
            if error is not None:
                self._end_early(error)
            if tracer.backward is record:
                tracer.backward = tracer.backward_loop = None
            if loop.update_span is self:
                loop.update_span = None
            if self.on_exit is not None:
                self.on_exit()
            if loop.updated_inside and not loop.depth:
                _count_as_update(loop, record)
            if process.listener is not None and loop.pending is not pending:
                process.listener.left(self)  # once more, since the step does not go on after all
            end, mark = monotonic_ns(), None if record.start_mark is None else tracer.mark_end(record)
            if not record.discarded:
                loop.passes.last_end, loop.passes.last_end_mark = end, mark
            tracer.finish_at(record, end, mark)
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


class PhaseSpan(OpenPhase, LiveSpan):
    """An open phase as the application finds it when it asks for the current span."""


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
    if loop is None and this_thread.visit is not None:
        loop = this_thread.loop = this_thread.visit.loop()
    if loop is None or loop.tracer is not tracer:
        loop = this_thread.loop = Loop(tracer)
        with tracer.lock:
            tracer.loops = [*tracer.loops, loop]
    return loop


def begin_fetch(loop: Loop, iterator: object | None) -> PhaseSpan | None:
    if loop.nested or (not loop.stepped and _reads_ahead(loop)):
        return None
    record, parent = _start(loop, DATA), None
    if _loop_decides(loop):
        with loop.tracer.lock:
            parent = loop.fetch(_at(record), iterator)
    return _enter(loop, record, parent, get_context(), nests=True)


def begin_call(loop: Loop, site: Site, trains: bool, evaluates: bool) -> PhaseSpan:
    """An outermost module call, or a graph's replay."""
    record, context = _start(loop, site), get_context()
    parent: Parent = None
    if _loop_decides(loop):
        parent = None if evaluates else loop.carry_on(value_in(context, SPAN_KEY), trains, is_backward=False)
        if parent is None:
            with loop.tracer.lock:
                parent = loop.call(_at(record), trains, evaluates)
    return _enter(loop, record, parent, context, nests=True)


def begin_backward(loop: Loop) -> PhaseSpan:
    owner = None
    if not loop.stepped:
        this_thread.uses_device = True
        owner = _owner_of_forward(loop)
    record, context = _start(loop, BACKWARD), get_context()
    parent: Parent = None
    if _loop_decides(loop):
        parent = loop.carry_on(value_in(context, SPAN_KEY), trains=True, is_backward=True)
        if parent is None:
            with loop.tracer.lock:
                parent = loop.backward(_at(record)) if owner is None else owner.lend(_at(record))
    span = _enter(loop, record, parent, context, nests=True)
    loop.tracer.backward, loop.tracer.backward_loop = record, loop
    return span


def begin_update(loop: Loop, site: Site, optimizer: int, has_closure: bool = False) -> PhaseSpan:
    """Without a closure, a module that runs inside is the optimizer's own, such as its compiled graph."""
    if not loop.updates_in_the_open:
        this_thread.uses_device = True
        # Inside a phase it is a module whose call is the whole step, and not an inner loop's optimizer.
        loop.updates_in_the_open, loop.updated_inside = not loop.depth, loop.depth > 0
    record, parent = _start(loop, site), None
    if _loop_decides(loop):
        with loop.tracer.lock:
            parent = loop.update(_at(record), optimizer)
    return _enter(loop, record, parent, get_context(), nests=not has_closure)


def _start(loop: Loop, site: Site) -> Record:
    record = new_record(site)
    record.discarded = loop.paused
    record.start = monotonic_ns()
    # A thread that has updated in the open uses the device, and this is the cheaper question.
    if loop.updates_in_the_open or this_thread.uses_device:
        record.start_mark = loop.tracer.mark()
    return record


def _at(record: Record) -> Instant:
    return record.start, record.start_mark


def _loop_decides(loop: Loop) -> bool:
    """Inside another phase or a `step()`, a phase simply goes under the current span."""
    return not (loop.depth or loop.by_hand)


def _enter(loop: Loop, record: Record, parent: Parent, context: Context, nests: bool) -> PhaseSpan:
    span = PhaseSpan(loop.tracer, record)
    span.loop, span.on_exit, span.depth, span.was_nested = loop, None, loop.depth, loop.nested
    if not span.depth:
        loop.outermost = span
    if not _loop_decides(loop):
        parent = find_parent(loop.tracer, value_in(context, SPAN_KEY))
    Scope.begin(span, context, parent, record.start, record.start_mark)
    loop.depth += 1
    if nests:
        loop.nested = True
    return span


@never_compile
def recover() -> None:
    """For a hook's wrapper to call on Ctrl-C, which may have struck as its span began or ended."""
    loop = this_thread.loop
    callers = (frame for frame, _ in walk_stack(sys._getframe(2)) if frame.f_code.co_name == "wrapper")
    if loop is None or any(type(frame.f_locals.get("span")) is PhaseSpan for frame in callers):
        return  # the phase around it will put things right
    loop.depth, loop.update_span, loop.nested = 0, None, False
    if (span := loop.outermost) is not None:
        span.leave()
        loop.tracer.finish(span.record)
        if loop.tracer.backward is span.record:
            loop.tracer.backward = loop.tracer.backward_loop = None


def _count_as_update(loop: Loop, phase: Record) -> None:
    """However many optimizers ran inside a phase, as in gradient hooks, together they are one update."""
    loop.updated_inside = False
    if not loop.by_hand:
        with loop.tracer.lock:
            loop.update(_at(phase), id(loop))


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
