"""Begins and ends the span of a phase. A phase that is inside no other is also an event of its loop."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from time import monotonic_ns

from opentelemetry.context import Context, create_key

from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Kind, Phase
from otel_torch._common.spans import SpanTemplate
from otel_torch._common.status_file import PHASE, PHASE_START, UPDATES
from otel_torch._recording import events
from otel_torch._recording.context import SPAN_KEY, attach, get_context
from otel_torch._recording.device import device_clock
from otel_torch._recording.events import CALL, FETCH, MID_STEP_KINDS, TRAINING_KINDS, LoopEvent
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.otel_span import OtelSpan
from otel_torch._recording.position import PHASE_CODES
from otel_torch._recording.setup import end_setup
from otel_torch._recording.stand_in import StandIn
from otel_torch._recording.starting import log_span
from otel_torch._recording.tracer import Tracer, active_for_hooks, process

DATA = SpanTemplate(Phase.DATA, Kind.PHASE)
BACKWARD = SpanTemplate(Phase.BACKWARD, Kind.PHASE)
MOMENT = SpanTemplate("moment", Kind.OTHER)

# A context that was made from a stand-in's has that stand-in's id under this key.
_STAND_IN_KEY = create_key("otel-torch-stand-in")
# For a process group that came after the first step, and that no hook saw coming.
_UPDATES_BETWEEN_LOOKS = 16


def tracer_for(loop: Loop) -> Tracer | None:
    """The tracer that this thread's phases go to, or None if automatic spans are off."""
    tracer = process.tracer
    if tracer is None or tracer is not loop.tracer:
        tracer = active_for_hooks()
        loop.tracer, loop.last, loop.updates_outside_phases = tracer, None, False
    return tracer


def begin_phase(
    tracer: Tracer, loop: Loop, template: SpanTemplate, kind: str | None, subject: Hashable = None
) -> LiveSpan:
    """Begin a span and make it current. `kind` and `subject` are its event's, if it can be one."""
    span = OtelSpan(tracer, template, monotonic_ns())
    if loop.uses_device and (device_clock.accelerator._initialized or tracer.cuda_only):
        span.start_mark = tracer.mark()
    context = afterwards = get_context()
    current = context.get(SPAN_KEY)
    if loop.phases or loop.marked or loop.captured is not None or kind is None:
        # It is no event, and simply goes under the current span.
        loop.phases.append((span, context, loop.nested))
        if loop.captured is not None and kind is not None:
            span.discarded = True
            loop.captured.setdefault(kind, subject)
        log_span(tracer, span, current)
    else:
        # In the middle of a step, a span that was opened under its stand-in stays current. But the stand-in
        # itself has gone if it was attached inside a block that has ended since.
        if kind is FETCH or loop.last not in MID_STEP_KINDS or context.get(_STAND_IN_KEY) != loop.stand_in_id:
            afterwards = _where_a_step_may_begin(tracer, loop, span, kind, context)
        # Before the event is logged, so that a signal handler's flush leaves the step alone.
        loop.phases.append((span, afterwards, False))
        if kind is not CALL:
            loop.last = kind
        tracer.log.append(LoopEvent(kind, subject, loop, span, current))
    loop.nested = True
    loop.position[PHASE], loop.position[PHASE_START] = PHASE_CODES[template.name], span.start_ns
    attach(Context({**context, SPAN_KEY: span}))
    for listener in process.on_enter:
        listener(span)
    return span


def begin_update(
    tracer: Tracer, loop: Loop, template: SpanTemplate, kind: str, subject: Hashable
) -> LiveSpan:
    loop.uses_device = True
    if loop.is_between_phases:
        loop.updates_outside_phases = True
        # A process's first bare update may only create the optimizer's state, long before training begins.
        if kind is events.UPDATE or loop.last is not None:
            count_update(tracer)
    else:
        count_inner_update(tracer, loop)
    return begin_phase(tracer, loop, template, kind, subject)


def count_inner_update(tracer: Tracer, loop: Loop) -> None:
    """All the optimizers that run inside one phase, as in gradient hooks, are together one update."""
    if loop.updates_outside_phases or loop.marked or loop.captured is not None or not loop.phases:
        return
    if loop.last is not events.UPDATE and tracer.detecting:
        loop.last = events.UPDATE
        count_update(tracer)
        tracer.log.append(LoopEvent(events.UPDATE, (id(loop), None), loop, _moment(tracer, loop)))


@never_compile
def end_phase(loop: Loop) -> None:
    """End the innermost phase. If an interrupt cuts this short, calling it again completes it."""
    span, context, loop.nested = loop.phases[-1]
    loop.position[PHASE] = -PHASE_CODES[span.template.name]
    try:
        if span.start_mark is None:
            span.end_ns = span.end_ns or monotonic_ns()
        else:
            span.finish()
        attach(context)
        if span.on_leave:
            span.notify_leaving()
    except Exception:
        report_fault("ending a phase")
    del loop.phases[-1]


@never_compile
def unwind(loop: Loop, depth: int, error: BaseException) -> None:
    """End the phases beyond `depth`, which an exception is leaving, even if it struck as one began."""
    while len(loop.phases) > depth:
        try:
            _record_exception(loop, loop.phases[-1][0], error)
        except Exception:
            report_fault("recording an exception")
        finally:
            end_phase(loop)


def announce(tracer: Tracer, loop: Loop, kind: str) -> None:
    """Log an event that has a time and no span, such as the start of a pipeline schedule's batch."""
    if loop.is_between_phases:
        moment, context = _moment(tracer, loop), get_context()
        if loop.last not in MID_STEP_KINDS:
            attach(_where_a_step_may_begin(tracer, loop, moment, kind, context))
        loop.last = kind
        tracer.log.append(LoopEvent(kind, None, loop, moment, context.get(SPAN_KEY)))


def count_update(tracer: Tracer) -> None:
    """What must be done on the application's own thread once training is under way."""
    if not tracer.updates % _UPDATES_BETWEEN_LOOKS:
        tracer.identity.confirm()
        if not tracer.updates:
            tracer.on_first_update()
    tracer.updates += 1
    loop = this_thread.loop
    loop.position[UPDATES], loop.handled_id = tracer.updates, id(sys.exc_info()[1])
    tracer.has_gradients = loop.is_fed = False
    if (due := tracer.at_next_update) is not None:
        due()
    end_setup(tracer)


def _moment(tracer: Tracer, loop: Loop) -> LiveSpan:
    """A span that is never sent, and only gives an event its time."""
    moment = LiveSpan(MOMENT, monotonic_ns())
    moment.start_mark = tracer.mark() if loop.uses_device else None
    moment.discarded, moment.end_mark, moment.end_ns = True, moment.start_mark, moment.start_ns
    return moment


def _where_a_step_may_begin(
    tracer: Tracer, loop: Loop, span: LiveSpan, kind: str, context: Context
) -> Context:
    """The context for after the phase. Pure inference leaves the application's as it is."""
    tracer.latest_loop = loop
    if not tracer.updates:
        tracer.identity.notice()
    if tracer.detecting and (kind is FETCH or kind in TRAINING_KINDS):
        loop.stand_in_id = span.start_ns
        stand_in = StandIn(loop, span, context.get(SPAN_KEY))
        return Context({**context, SPAN_KEY: stand_in, _STAND_IN_KEY: loop.stand_in_id})
    return context


def found_no_batch(loop: Loop, fetch: LiveSpan) -> None:
    """Call it before the fetch ends."""
    fetch.discarded |= not fetch.exposed
    _log_outcome(loop, events.EXHAUSTED)


def _record_exception(loop: Loop, span: LiveSpan, error: BaseException) -> None:
    if span.template is DATA and isinstance(error, StopIteration):
        found_no_batch(loop, span)
    elif span.fail(error):
        if process.tracer:
            process.tracer.on_failure(span.template.name, span.events[-1].attributes)
        _log_outcome(loop, events.FAILED)


def _log_outcome(loop: Loop, outcome: str) -> None:
    if len(loop.phases) == 1 and not loop.marked and loop.captured is None and process.tracer:
        if outcome is events.EXHAUSTED:
            loop.last = outcome
        process.tracer.log.append(LoopEvent(outcome, None, loop))
