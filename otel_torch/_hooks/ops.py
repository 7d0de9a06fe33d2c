"""`ops=True`: a span for each outermost `aten::` operator, under the span that was current.

A dispatch or function mode would see operators too, but torch then takes other paths: fused kernels are
switched off, and some gradients change in their last bits. So we only listen, through the one profiler of
torch's that is kept per thread. Each thread records for itself, and turns what it has recorded into spans
whenever the current span changes. A thread has room for one profiler, so ours gives way to any other.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import time
from asyncio import _get_running_loop
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _profiler
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy, _profiler_enabled
from torch.autograd import profiler, profiler_legacy

from otel_torch import _compiling, _names
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._hooks.eager import in_backward
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.rpc.client import SENDERS
from otel_torch._settings import HookSettings
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.records import Parent, Record
from otel_torch._tracing.stretch import parent_from
from otel_torch._tracing.tracer import Tracer, process, this_thread

# No shapes, memory, stacks, flops or modules.
_CONFIG = _profiler.ProfilerConfig(
    _profiler.ProfilerState.CPU, False, False, False, False, False, _profiler._ExperimentalConfig()
)
_LAUNCHED = {_names.TIMING: _names.Timing.LAUNCH_ONLY}


class _Recorder(threading.local):
    # Set while this thread records: the tracer, the operators' parent, and when it began.
    window: tuple[Tracer, Parent, int] | None = None
    # Inside calls that must not be recorded.
    held = 0

    def __init__(self) -> None:
        self.spans: set[object] = set()


_recorder = _Recorder()


class _Listener:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def entered(self, span: object) -> None:
        _hold()
        _recorder.spans.add(span)
        _release(self._patches)

    def left(self, span: object) -> None:
        _hold()
        _recorder.spans.discard(span)
        _release(self._patches)


def install(patches: Patches, settings: HookSettings) -> None:
    def unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _compiling.is_dynamo_compiling():
                return function(*args, **kwargs)
            _hold()
            try:
                return function(*args, **kwargs)
            finally:
                _release(patches)

        return wrapper

    def exclude(owner: object, *names: str) -> None:
        for name in names:
            patches.wrap(owner, name, unrecorded)

    def exclude_rpc(api: Any) -> None:
        # While this profiler runs, torch asks each callee to profile as well.
        exclude(api, "_get_should_profile", *SENDERS)
        exclude(api.PyRRef, "to_here")

    process.listener = _Listener(patches)
    patches.on_undo(lambda: setattr(process, "listener", None))
    exclude(profiler, "_prepare_profiler", "_enable_profiler")
    exclude(profiler_legacy, "_enable_profiler_legacy")
    # A range that began under one kind of profiler must not end under another.
    exclude(profiler.record_function, "__enter__", "__exit__")
    patches.when_imported("torch._dynamo.convert_frame", lambda frames: exclude(frames, "_compile"))
    patches.when_imported("torch.distributed.rpc.api", exclude_rpc)
    patches.on_undo(_stop)
    _stop_before_fork_and_exit()


@functools.cache
def _stop_before_fork_and_exit() -> None:
    os.register_at_fork(before=_stop)
    # Earlier than any exit handler, our own among them.
    with contextlib.suppress(RuntimeError):
        getattr(threading, "_register_atexit", atexit.register)(_stop)


@never_compile
def _hold() -> None:
    _recorder.held += 1
    _stop()


@never_compile
def _release(patches: Patches) -> None:
    recorder = _recorder
    recorder.held -= 1
    try:
        tracer = process.tracer
        if tracer is None or recorder.held or not patches.active or not (recorder.spans or _is_mid_step()):
            return
        # Under an event loop, the next operator may be another task's.
        if _profiler_enabled() or in_backward() or (_get_running_loop() and not process.in_notebook):
            return
        if (parent := parent_from(get_context().get(SPAN_KEY))) is not None:
            _enable_profiler_legacy(_CONFIG)
            recorder.window = tracer, parent, time.monotonic_ns()
    except Exception:
        report_fault("recording operators")


def _is_mid_step() -> bool:
    """Between two phases of a step. Only the main thread is sure to be stopped if the next never comes."""
    loop = this_thread.loop
    if loop is None or loop.by_hand:
        return loop is not None
    pending = loop.pending
    if pending is None or loop.thread is not threading.main_thread():
        return False
    return pending.trains or (loop.stepped and pending.fetches > 0 and not pending.called)


@never_compile
def _stop() -> None:
    window = _recorder.window
    # The engine restores the thread's profiler after each node, so it cannot be changed inside one.
    if window is None or in_backward():
        return
    _recorder.window = None
    try:
        for events in _disable_profiler_legacy():
            _add_spans(events, *window)
    except Exception:
        report_fault("recording operators")


def _add_spans(events: Iterable[Any], tracer: Tracer, parent: Parent, began: int) -> None:
    """`events` are one thread's, in order. Their times are the wall clock's."""
    now = time.monotonic_ns()
    offset = time.time_ns() - time.monotonic_ns()
    on_device = torch.cuda.is_initialized()
    opened, handle, name = None, 0, ""
    for event in events:
        if opened is None:
            if (name := event.name()).startswith("aten::"):
                opened, handle = event, event.handle()
        elif event.handle() == handle:
            record = Record(_site(name, on_device), next(tracer.span_ids), parent)
            record.start = min(max(began, int(opened.start_us() * 1000) - offset), now)
            record.end = min(record.start + max(0, int(opened.cpu_elapsed_us(event) * 1000)), now)
            record.finished = True
            tracer.finished.append(record)
            opened = None


@functools.cache
def _site(name: str, on_device: bool) -> Site:
    return Site(name, _names.Kind.OP, _LAUNCHED if on_device else {})
