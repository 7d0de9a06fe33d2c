"""Spans for the usual causes of a slow step, which may fall where no span is current."""

from __future__ import annotations

from otel_torch._common import names
from otel_torch._common.attributes import clean_text
from otel_torch._common.names import Kind
from otel_torch._common.spans import SpanTemplate
from otel_torch._recording import events
from otel_torch._recording.context import current_span
from otel_torch._recording.device import HOST
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.loop import this_thread
from otel_torch._recording.setup import open_setup
from otel_torch._recording.spans import Block
from otel_torch._recording.stand_in import StandIn
from otel_torch._recording.starting import parent_from
from otel_torch._recording.tracer import active_for_hooks, in_backward

# A detail is for reading at a glance, and a report repeats it.
_MAX_DETAIL = 400


def pause_template(name: str, cause: str) -> SpanTemplate:
    return SpanTemplate(name, Kind.PAUSE, {names.PAUSE_CAUSE: cause})


class _Pause(Block):
    """With no span current, it goes wherever the thread's loop is, or into the trace that begins next."""

    device = HOST

    def log(self, current: object) -> None:
        loop, tracer = this_thread.loop, self.tracer
        is_in_loop = type(current) is StandIn and current.loop is loop and tracer.detecting
        if is_in_loop or (parent_from(current) is None and loop.last and not (loop.phases or in_backward())):
            tracer.log.append(LoopEvent(events.PAUSE, None, loop, self, current))
        else:
            super().log(current)


def pause(template: SpanTemplate, detail: str | None) -> Block | None:
    tracer = active_for_hooks()
    if tracer is None:
        return None
    setup = open_setup(tracer)
    is_in_step = this_thread.loop.last in events.MID_STEP_KINDS or in_backward()
    if setup is not None and not is_in_step and parent_from(current_span()) is None:
        span = setup.add(template)
    else:
        span = _Pause(tracer, template)
    if detail:
        set_detail(span, detail)
    return span


def set_detail(span: Block, detail: str) -> None:
    span.attributes = {names.PAUSE_DETAIL: clean_text(detail, _MAX_DETAIL)}


def holds_up_training() -> bool:
    """False on a thread that saves or loads in the background."""
    loop = this_thread.loop
    return loop.last is not None if loop.is_handler else loop.uses_device
