"""Pauses for garbage collection.

A collection holds the GIL, so it pauses the step whichever thread runs it. It can begin at any allocation,
even under one of our locks: the callback takes none, starts nothing and leaves the context alone.
"""

from __future__ import annotations

import gc
from operator import attrgetter
from threading import get_ident
from time import monotonic_ns

from otel_torch import _names
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.pauses import pause_site
from otel_torch._names import Cause, Kind
from otel_torch._settings import HookSettings
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.records import Parent
from otel_torch._tracing.tracer import Tracer, process

# Young collections take a fraction of this, and a full one with torch imported ten times as long.
_THRESHOLD_NS = 5_000_000
# A loop's last step stays open. This long after its last phase, a collection is no longer held against it.
_IDLE_NS = 1_000_000_000
_SITE = pause_site("gc", Cause.GC)


def install(patches: Patches, settings: HookSettings) -> None:
    start = 0

    @never_compile
    def on_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal start
        if phase == "start":
            start = monotonic_ns()
        elif monotonic_ns() - start > _THRESHOLD_NS and start and (tracer := process.tracer):
            _record(tracer, start, info["generation"])

    def remove() -> None:
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback is not on_collection]

    gc.callbacks.append(on_collection)
    patches.on_undo(remove)


def _record(tracer: Tracer, start: int, generation: int) -> None:
    try:
        if (parent := _interrupted(tracer, start)) is not None:
            record = tracer.begin(_SITE, parent, (start, None))
            record.attributes = {_names.PAUSE_DETAIL: f"generation {generation}"}
            tracer.finish(record)
    except Exception:
        report_fault("tracing a garbage collection")


def _interrupted(tracer: Tracer, start: int) -> Parent:
    """What the collection held up. Outside all our spans and steps it is not worth a trace."""
    current = get_context().get(SPAN_KEY)
    own = current.record if isinstance(current, LiveSpan) and current.record in tracer.open else None
    loop = next((loop for loop in tracer.loops if _is_busy(loop, start)), None)
    if loop is None or (own is not None and loop.thread.ident == get_ident()):
        return own
    phases = [record for record in tracer.open.copy() if record.site.kind == Kind.PHASE]
    return max(phases, key=attrgetter("start")) if phases else loop.place_pause()


def _is_busy(loop: Loop, now: int) -> bool:
    return loop.under_way or (loop.expects_step and now - loop.passes.last_end < _IDLE_NS)
