"""`graph`: each replay of a CUDA graph, timed from outside.

A capture runs a step's Python and none of its work; a replay runs the work and none of the Python. So the
events of a capture are kept out of the log, and each replay then counts as what they were.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from otel_torch._common import compiling, names
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Cause, Kind, Phase
from otel_torch._common.spans import SpanTemplate
from otel_torch._common.weak import WeakKeyDict
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import as_phase
from otel_torch._hooks.patches import Patches
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.phases import begin_phase, begin_update, tracer_for
from otel_torch._recording.starting import start_span
from otel_torch._recording.tracer import in_backward

_GRAPH = SpanTemplate(Phase.GRAPH, Kind.PHASE)
_CAPTURE = SpanTemplate(
    "capture", Kind.PAUSE, {names.PAUSE_CAUSE: Cause.COMPILE, names.PAUSE_DETAIL: "CUDA graph"}
)
# The latest event after which a replay can be a step of its own.
_BETWEEN_STEPS = (None, events.FETCH, events.EXHAUSTED, events.INFERENCE, events.UPDATE, events.BARE_UPDATE)


class _Capturing(threading.local):
    span: LiveSpan | None = None


_capturing = _Capturing()
# The kinds of event that each capture had, with their subjects. A graph from before `instrument()` has none.
_contents: WeakKeyDict[torch.cuda.CUDAGraph, dict[str, Hashable]] = WeakKeyDict()


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_begin(begin: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(graph: torch.cuda.CUDAGraph, /, *args: Any, **kwargs: Any) -> Any:
            result = begin(graph, *args, **kwargs)
            if not compiling.is_dynamo_compiling() and patches.active:
                _begin_capture(graph)
            return result

        return wrapper

    def wrap_end(end: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                if not compiling.is_dynamo_compiling():
                    _end_capture()

        return wrapper

    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", wrap_begin)
    patches.wrap(torch.cuda.CUDAGraph, "replay", lambda replay: as_phase(replay, patches, _begin_replay))
    # Newer versions can also end a capture in two halves.
    for name in ("capture_end", "capture_end_post"):
        if hasattr(torch.cuda.CUDAGraph, name):
            patches.wrap(torch.cuda.CUDAGraph, name, wrap_end)
    patches.on_undo(_end_capture)


@never_compile
def _begin_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        loop = this_thread.loop
        if loop.captured is None and (tracer := tracer_for(loop)) is not None:
            _capturing.span = start_span(tracer, _CAPTURE)
            loop.captured = _contents[graph] = {}
    except Exception:
        report_fault("tracing a graph's capture")


@never_compile
def _end_capture() -> None:
    this_thread.loop.captured = None
    if _capturing.span is not None:
        _capturing.span.finish()
        _capturing.span = None


@never_compile
def _begin_replay(loop: Loop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LiveSpan | None:
    # Inside a forward or a backward, as with `make_graphed_callables`, that phase times it.
    tracer = None if loop.nested or in_backward() else tracer_for(loop)
    if tracer is None:
        return None
    # Wherever it runs, a replay is work for a device.
    loop.uses_device = True
    contents = _contents.get(args[0]) or {}
    if update := contents.get(events.UPDATE) or contents.get(events.BARE_UPDATE):
        return begin_update(tracer, loop, _GRAPH, events.UPDATE, update)
    if events.BACKWARD in contents:
        tracer.has_gradients = True
    elif events.INFERENCE not in contents and torch.is_grad_enabled() and loop.last in _BETWEEN_STEPS:
        # A graph in which we saw no update may predate the hooks, or update without an `Optimizer`.
        return begin_update(tracer, loop, _GRAPH, events.UPDATE, (id(args[0]), None))
    if events.FORWARD in contents or events.BACKWARD in contents:
        return begin_phase(tracer, loop, _GRAPH, events.FORWARD)
    return begin_phase(
        tracer, loop, _GRAPH, events.INFERENCE if events.INFERENCE in contents else events.CALL
    )
