"""Finds the trace for a pause, which may fall where no span is current.

Steps and passes tile the run, so a pause between two epochs lies in the time of a trace that does not exist
yet. It waits under a stretch of its own, which the next fetch takes along. If that is seconds in coming, the
pipeline pins the stretch and the pause becomes a trace by itself.
"""

from __future__ import annotations

import threading
from collections import deque

from otel_torch import _names
from otel_torch._finished import Site
from otel_torch._hooks.calls import HostSpan
from otel_torch._hooks.setup_trace import open_setup
from otel_torch._names import Kind
from otel_torch._tracing.attributes import clean_text
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import automatic_tracer
from otel_torch._tracing.records import Instant, Parent
from otel_torch._tracing.spans import find_parent
from otel_torch._tracing.stretch import Stretch
from otel_torch._tracing.tracer import Tracer, this_thread

# A detail is for reading at a glance, and a report repeats it.
_MAX_DETAIL = 400
_MAX_WAITING = 1024

# Each with the loop that it waits for, and the end of that loop's last phase at the time.
waiting: deque[tuple[Stretch, Loop, Instant | None]] = deque(maxlen=_MAX_WAITING)


def pause_site(name: str, cause: str) -> Site:
    return Site(name, Kind.PAUSE, {_names.PAUSE_CAUSE: cause})


def pause(site: Site, detail: str | None) -> HostSpan | None:
    tracer = automatic_tracer()
    if tracer is None:
        return None
    parent = find_parent(tracer, get_context().get(SPAN_KEY))
    if parent is None and (setup := open_setup(tracer)):
        span = setup.add(site)
    else:
        loop = this_thread.loop
        if parent is None and loop is not None and loop.tracer is tracer:
            parent = place_in(loop)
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


def place_in(loop: Loop) -> Parent:
    """The parent for a pause at this point of a loop. It takes no lock, and tells the loop nothing."""
    pending, trace = loop.pending, loop.passes.open
    if pending is not None and pending.stretches and loop.expects_step:
        return pending.stretches[-1]
    if trace is not None:
        return trace.top
    if not (loop.stepped and loop.tracer.steps.detecting):
        return None
    stretch = _undecided(loop.tracer)
    waiting.append((stretch, loop, loop.passes.last_phase_end))
    return stretch


def take_along() -> None:
    """Call inside a fetch: the pauses that came just before it go wherever it goes."""
    loop = this_thread.loop
    if loop is None or loop.pending is None:
        return
    with loop.tracer.lock:
        while waiting:
            stretch, awaited, last_phase_end = waiting.popleft()
            if awaited is loop and last_phase_end is loop.passes.last_phase_end and not stretch.settled:
                stretch.loop = loop
                loop.pending.add(stretch)


def _undecided(tracer: Tracer) -> Stretch:
    """Of a loop that never runs, so that pinning it cannot put it in some later step."""
    return Stretch(Loop(tracer), None, None)
