"""Spans for the usual causes of a slow step, which may fall where no span is current."""

from __future__ import annotations

import threading

from otel_torch import _names
from otel_torch._attributes import clean_text
from otel_torch._finished import Site
from otel_torch._names import Kind
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.phases import automatic_tracer
from otel_torch._tracing.placing import find_parent
from otel_torch._tracing.spans import HostSpan
from otel_torch._tracing.tracer import this_thread

# A detail is for reading at a glance, and a report repeats it.
_MAX_DETAIL = 400


def pause_site(name: str, cause: str) -> Site:
    return Site(name, Kind.PAUSE, {_names.PAUSE_CAUSE: cause})


def pause(site: Site, detail: str | None) -> HostSpan | None:
    tracer = automatic_tracer()
    if tracer is None:
        return None
    parent = find_parent(tracer, get_context().get(SPAN_KEY))
    if parent is None and (setup := tracer.setup):
        span = setup.add(site)
    else:
        loop = this_thread.loop
        if parent is None and loop is not None and loop.tracer is tracer:
            parent = loop.place_pause()
        span = HostSpan(tracer, site, parent)
    if detail:
        set_detail(span, detail)
    return span


def set_detail(span: HostSpan, detail: str) -> None:
    span.record.attributes = {_names.PAUSE_DETAIL: clean_text(detail, _MAX_DETAIL)}


def holds_up_training() -> bool:
    """False on a thread that saves or loads in the background."""
    loop = this_thread.loop
    return threading.current_thread() is threading.main_thread() or (loop is not None and loop.expects_step)
