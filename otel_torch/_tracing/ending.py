"""Closes what is open, for a flush, a shutdown or a fork."""

from __future__ import annotations

import sys
from time import monotonic_ns

from otel_torch import _names
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.scope import make_current
from otel_torch._tracing.stretch import Stretch
from otel_torch._tracing.tracer import Tracer, process, record_failure, this_thread


def rest_this_thread(tracer: Tracer, idle: bool = False) -> None:
    """Close this thread's step if it has had its update. With `idle`, the time until the next is nobody's."""
    if tracer.is_mid_decision():
        return
    tracer.identity.notice()
    tracer.end_setup()
    loop = this_thread.loop
    if loop is not None and loop.tracer is tracer and not loop.depth and not loop.by_hand:
        with tracer.lock:
            loop.rest(final=False)
            if idle:
                loop.passes.forget_time()


def end_everything(tracer: Tracer) -> None:
    """Spans still open end now, since their children have been sent, and say that their end is not known."""
    tracer.identity.notice()
    tracer.end_setup()
    with tracer.lock:
        for record in tracer.open.copy():
            if record.site.kind != _names.Kind.RANK:
                record.attributes = {**(record.attributes or {}), _names.TIMING: _names.Timing.LAUNCH_ONLY}
                # Its device may be another thread's, or gone.
                record.start_mark = None
                tracer.finish(record, (monotonic_ns(), None))
        for loop in tracer.loops:
            loop.rest(final=True)


def note_crash(tracer: Tracer, error: BaseException | None) -> None:
    """Mark the step that an uncaught exception ended."""
    loop = this_thread.loop
    interactive = process.in_notebook or hasattr(sys, "ps1") or "pytest" in sys.modules
    if error is None or interactive or loop is None or loop.tracer is not tracer:
        return
    with tracer.lock:
        if loop.pending is not None:
            loop.pending.failed = True
        trace = loop.guess() or loop.passes.open
        if trace is not None and trace.top is not None:
            record_failure(trace.top, error)


def leave_parents_span(tracer: Tracer) -> None:
    """In a forked child. A loader's worker outlives the step in which it was forked."""
    tracer.renew_locks()
    this_thread.loop = this_thread.visit = None
    this_thread.uses_device = True
    if isinstance(get_context().get(SPAN_KEY), (LiveSpan, Stretch)):
        make_current(None, get_context())
