"""Pauses for garbage collection.

A collection holds the GIL, so it pauses the step whichever thread runs it. It can begin at any allocation,
even under one of our locks: the callback takes none, starts nothing and leaves the context alone.
"""

from __future__ import annotations

import functools
import gc
from time import monotonic_ns
from typing import Any

from otel_torch._common import names
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import as_callback
from otel_torch._common.names import Cause
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.pauses import pause_template
from otel_torch._recording import events
from otel_torch._recording.context import current_span
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import this_thread
from otel_torch._recording.tracer import Tracer, process

# Young collections take a fraction of this, and a full one with torch imported ten times as long.
_THRESHOLD_NS = 5_000_000
_TEMPLATE = pause_template("gc", Cause.GC)


def install(patches: Patches, settings: HookSettings) -> None:
    ours = _callbacks()

    def remove() -> None:
        gc.callbacks[:] = [callback for callback in gc.callbacks if not any(callback is own for own in ours)]

    gc.callbacks.extend(ours)
    patches.on_undo(remove)


@functools.cache
def _callbacks() -> list[Any]:
    details: dict[str, dict[str, int]] = {}  # by the collector's phase, "start" or "stop"
    start = 0

    @never_compile
    def on_collection() -> None:
        nonlocal start
        if details.pop("start", None):
            start = monotonic_ns()
        elif (detail := details.pop("stop", None)) and start and monotonic_ns() - start > _THRESHOLD_NS:
            _record(process.tracer, start, detail["generation"])

    # The collector passes a phase and its details, and a callback that loses no interrupt takes neither. So
    # the first callback stores them. The second is `getattr(hook, phase, details)`, which calls ours.
    hook = type("Hook", (), {"__getattr__": staticmethod(as_callback(on_collection))})()
    return [details.__setitem__, functools.partial(getattr, hook)]


def _record(tracer: Tracer | None, start: int, generation: int) -> None:
    """Put the pause in what it held up: the training loop, or else this thread's own span."""
    if tracer is None:
        return
    try:
        span = LiveSpan(_TEMPLATE, start)
        span.attributes, span.end_ns = {names.PAUSE_DETAIL: f"generation {generation}"}, monotonic_ns()
        current, loop = current_span(), tracer.latest_loop
        if isinstance(current, LiveSpan) and current.start_ns and not current.end_ns:
            span.parent = current
        if loop is not None and not (span.parent and loop is this_thread.loop):
            if (inside := loop.innermost) is None:
                tracer.log.append(LoopEvent(events.COLLECTION, None, loop, span, span.parent))
                return
            span.parent = inside
        if span.parent is not None:
            tracer.log.append(span)
    except Exception:
        report_fault("tracing a garbage collection")
