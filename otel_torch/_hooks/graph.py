"""`graph`: each replay of a CUDA graph, timed from outside.

A capture runs a step's Python and none of its work; a replay runs the work and none of the Python. So the
capturing thread reports to a `Rehearsal` in place of its loop, and each replay then counts as what that saw.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import torch

from otel_torch import _compiling, _names
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._hooks.calls import as_phase
from otel_torch._hooks.eager import in_backward
from otel_torch._hooks.patches import Patches
from otel_torch._names import Cause, Kind, Phase
from otel_torch._settings import HookSettings
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import PhaseSpan, begin_call, begin_update, current_loop
from otel_torch._tracing.placing import find_parent
from otel_torch._tracing.records import Instant, Parent
from otel_torch._tracing.tracer import this_thread

_GRAPH = Site(Phase.GRAPH, Kind.PHASE)
_CAPTURE = Site("capture", Kind.PAUSE, {_names.PAUSE_CAUSE: Cause.COMPILE, _names.PAUSE_DETAIL: "CUDA graph"})


class Contents:
    """What a capture ran. Nothing, as far as we know, for a graph from before `instrument()`."""

    trains = False
    evaluates = False
    has_backward = False
    optimizer: int | None = None


class Rehearsal(Loop):
    """Takes note of the phases in a capture, none of which begins or ends a step."""

    def __init__(self, real: Loop) -> None:
        super().__init__(real.tracer)
        self.real = real
        self.stepped, self.paused, self.nested = True, True, real.nested
        # So that a `step()` inside the capture does nothing.
        self.by_hand = not real.tracer.steps.detecting
        self.contents = Contents()
        parent = find_parent(self.tracer, get_context().get(SPAN_KEY))
        self.record = self.tracer.begin(_CAPTURE, parent, (monotonic_ns(), None))

    def fetch(self, at: Instant, iterator: object | None) -> Parent:
        return self.record

    def call(self, at: Instant, trains: bool, evaluates: bool) -> Parent:
        self.contents.trains |= trains
        self.contents.evaluates |= evaluates
        return self.record

    def backward(self, at: Instant) -> Parent:
        self.contents.trains = self.contents.has_backward = True
        return self.record

    def update(self, at: Instant, optimizer: int) -> Parent:
        self.contents.optimizer = self.contents.optimizer or optimizer
        return self.record


_contents: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Contents] = weakref.WeakKeyDictionary()
_UNKNOWN = Contents()


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_begin(begin: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(graph: torch.cuda.CUDAGraph, /, *args: Any, **kwargs: Any) -> Any:
            result = begin(graph, *args, **kwargs)
            if not _compiling.is_dynamo_compiling() and patches.active:
                _begin_capture(graph)
            return result

        return wrapper

    def wrap_end(end: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                if not _compiling.is_dynamo_compiling():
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
        loop = current_loop()
        if loop is not None and not isinstance(loop, Rehearsal):
            this_thread.loop = rehearsal = Rehearsal(loop)
            _contents[graph] = rehearsal.contents
    except Exception:
        report_fault("tracing a graph's capture")


@never_compile
def _end_capture() -> None:
    try:
        if isinstance(rehearsal := this_thread.loop, Rehearsal):
            this_thread.loop = rehearsal.real
            rehearsal.tracer.finish(rehearsal.record)
    except Exception:
        report_fault("tracing a graph's capture")


def _begin_replay(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PhaseSpan | None:
    # Inside a forward or a backward, as with `make_graphed_callables`, that phase times it.
    loop = None if this_thread.nested or in_backward() else current_loop()
    if loop is None:
        return None
    contents = _contents.get(args[0], _UNKNOWN)
    if contents.optimizer is not None:
        return begin_update(loop, _GRAPH, contents.optimizer)
    if _may_be_a_whole_step(contents, loop):
        return begin_update(loop, _GRAPH, id(args[0]))
    # Wherever it runs, a replay is work for a device.
    this_thread.uses_device = True
    return begin_call(loop, _GRAPH, contents.trains, contents.evaluates and not contents.trains)


def _may_be_a_whole_step(contents: Contents, loop: Loop) -> bool:
    """A graph in which we saw no update may predate the hooks, or update without an `Optimizer`."""
    if contents.has_backward or contents.evaluates or not torch.is_grad_enabled():
        return False
    return loop.pending is None or not loop.pending.called
