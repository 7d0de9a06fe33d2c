"""Tells this thread's loop of a flush, a crash or a fork."""

from __future__ import annotations

import functools
import sys
import threading
from operator import methodcaller

from opentelemetry.context import Context

from otel_torch._common.attributes import describe_exception
from otel_torch._common.faults import report_fault
from otel_torch._common.spans import Attributes
from otel_torch._recording import events
from otel_torch._recording.context import SPAN_KEY, attach, get_context
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.live_span import LiveSpan, is_failure
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.position import UNFOLLOWED
from otel_torch._recording.setup import end_setup
from otel_torch._recording.stand_in import StandIn
from otel_torch._recording.tracer import Tracer, process


def close_finished_step(tracer: Tracer, *kinds: str) -> None:
    """Close this thread's step if it has had its update. `kinds` are events to log in place of a flush."""
    tracer.identity.notice()
    end_setup(tracer)
    loop = this_thread.loop
    if loop.is_between_phases:
        # In a `finally` block, this is the last chance to fail the step that an exception has left.
        if (error := interrupting_exception(loop)) is not None:
            note_crash(tracer, describe_exception(error))
        tracer.log.extend([LoopEvent(kind, None, loop) for kind in kinds or (events.FLUSH,)])


def interrupting_exception(loop: Loop) -> BaseException | None:
    """The exception that this thread is handling, if it was raised since the loop's latest update."""
    error = sys.exc_info()[1]
    return error if error is not None and id(error) != loop.handled_id and is_failure(error) else None


def note_crash(tracer: Tracer, exception: Attributes) -> None:
    """Fail the step in which this thread's training ends."""
    tracer.log.append(LoopEvent(events.CRASH, methodcaller("fail_with", exception), this_thread.loop))


def follow_threads() -> None:
    """Fail the step of a thread that dies of an exception. Call once."""
    original = threading.excepthook

    @functools.wraps(original)
    def excepthook(args: threading.ExceptHookArgs) -> None:
        try:
            if (tracer := process.tracer) and args.exc_value is not None and is_failure(args.exc_value):
                exception = this_thread.loop.died_of = describe_exception(args.exc_value)
                note_crash(tracer, exception)
        except Exception:
            report_fault("noting a thread's exception")
        original(args)

    threading.excepthook = excepthook


def leave_parents_span() -> None:
    """In a forked child. A loader's worker outlives the step in which it was forked."""
    this_thread.loop.position = UNFOLLOWED  # it is the parent's status file
    this_thread.loop = Loop(this_thread.life, uses_device=True)
    context = get_context()
    if isinstance(context.get(SPAN_KEY), (LiveSpan, StandIn)):
        attach(Context({**context, SPAN_KEY: None}))
