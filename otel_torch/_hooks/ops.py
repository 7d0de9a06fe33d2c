"""`ops=True`: a span for each outermost `aten::` operator, under the span that was current.

A dispatch or function mode would see operators too, but torch then takes other paths: fused kernels are
switched off, and some gradients change in their last bits. So we only listen, through the one profiler of
torch's that is kept per thread. Each thread records for itself, and turns what it has recorded into spans
whenever the current span changes. A thread has room for one profiler, so ours gives way to any other.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from asyncio import _get_running_loop
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _profiler
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy, _profiler_enabled
from torch.autograd import profiler, profiler_legacy

from otel_torch._common import compiling, names
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import as_callback
from otel_torch._common.spans import SpanTemplate
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.rpc.client import SENDERS
from otel_torch._recording import events
from otel_torch._recording.context import current_span
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import this_thread
from otel_torch._recording.stand_in import StandIn
from otel_torch._recording.starting import log_span, parent_from
from otel_torch._recording.tracer import Tracer, in_backward, process

# No shapes, memory, stacks, flops or modules.
_CONFIG = _profiler.ProfilerConfig(
    _profiler.ProfilerState.CPU, False, False, False, False, False, _profiler._ExperimentalConfig()
)
# A span that lasts longer has its operators turned into spans while it is still open.
_MAX_WINDOW_NS = 250_000_000
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_LAUNCHED = {names.TIMING: names.Timing.LAUNCH_ONLY}


class _Recorder(threading.local):
    # Set while this thread records: the tracer, the current span, and when it began.
    window: tuple[Tracer, object, int] | None = None
    # Inside calls that must not be recorded.
    held = 0

    def __init__(self) -> None:
        self.spans: set[object] = set()


_recorder = _Recorder()


class _Listener:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._is_drain_pending = False
        # A pending call holds no reference, and cannot be taken back.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def entered(self, span: LiveSpan) -> None:
        _hold()
        _recorder.spans.add(span)
        span.on_leave += (self._left,)
        _release(self._patches)

    def _left(self, span: LiveSpan) -> None:
        _hold()
        _recorder.spans.discard(span)
        _release(self._patches)

    def drain_main_thread_soon(self) -> None:
        """The profiler holds every operator until it is stopped, which only its own thread can do.

        Python's pending calls run on the main thread, between two bytecodes. This one asks for our truth
        value.
        """
        if not self._is_drain_pending:
            self._is_drain_pending = True
            if _add_pending_call(ctypes.pythonapi.PyObject_Not, self):
                self._is_drain_pending = False  # Python's queue is full

    @never_compile
    def __bool__(self) -> bool:
        self._is_drain_pending = False
        window = _recorder.window
        if window is not None and time.monotonic_ns() - window[2] > _MAX_WINDOW_NS and _is_outside_our_code():
            _hold()
            _release(self._patches)
        return True  # so that the pending call returns 0


def _is_outside_our_code() -> bool:
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("otel_torch.")


def install(patches: Patches, settings: HookSettings) -> None:
    def unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if compiling.is_dynamo_compiling():
                return function(*args, **kwargs)
            _hold()
            try:
                return function(*args, **kwargs)
            finally:
                _release(patches)

        return wrapper

    def exclude(owner: object, *functions: str) -> None:
        for name in functions:
            patches.wrap(owner, name, unrecorded)

    def exclude_rpc(api: Any) -> None:
        # While this profiler runs, torch asks each callee to profile as well.
        exclude(api, "_get_should_profile", *SENDERS)
        exclude(api.PyRRef, "to_here")

    listener = _Listener(patches)
    patches.add_listener(process, "on_enter", listener.entered)
    patches.add_listener(process, "on_tick", listener.drain_main_thread_soon)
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
    os.register_at_fork(before=functools.partial(as_callback(_stop), None))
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
        if (
            tracer is None
            or recorder.held
            or not patches.active
            or not (recorder.spans or _is_mid_step(tracer))
        ):
            return
        # Under an event loop, the next operator may be another task's.
        if _profiler_enabled() or in_backward() or (_get_running_loop() and not process.in_notebook):
            return
        current = current_span()
        if type(current) is StandIn or parent_from(current) is not None:
            _enable_profiler_legacy(_CONFIG)
            recorder.window = tracer, current, time.monotonic_ns()
    except Exception:
        report_fault("recording operators")


def _is_mid_step(tracer: Tracer) -> bool:
    """Between two phases of a step. Only the main thread is sure to be stopped if the next never comes."""
    loop = this_thread.loop
    if loop.marked:
        return True
    is_training = loop.last in events.MID_STEP_KINDS and (tracer.updates > 0 or loop.last is not events.FETCH)
    return is_training and loop.is_on_main_thread


@never_compile
def _stop() -> None:
    window = _recorder.window
    # The engine restores the thread's profiler after each node, so it cannot be changed inside one.
    if window is None or in_backward():
        return
    _recorder.window = None
    try:
        for recorded in _disable_profiler_legacy():
            _add_spans(recorded, *window)
    except Exception:
        report_fault("recording operators")


def _add_spans(recorded: Iterable[Any], tracer: Tracer, current: object, began: int) -> None:
    """`recorded` holds one thread's events, in order. Their times are the wall clock's."""
    now = time.monotonic_ns()
    offset = time.time_ns() - time.monotonic_ns()
    on_device = torch.cuda.is_initialized()
    opened, handle, name = None, 0, ""
    for event in recorded:
        if opened is None:
            if (name := event.name()).startswith("aten::"):
                opened, handle = event, event.handle()
        elif event.handle() == handle:
            start = min(max(began, int(opened.start_us() * 1000) - offset), now)
            span = LiveSpan(_template(name, on_device), start)
            span.end_ns = min(start + max(0, int(opened.cpu_elapsed_us(event) * 1000)), now)
            log_span(tracer, span, current)
            opened = None


@functools.cache
def _template(name: str, on_device: bool) -> SpanTemplate:
    return SpanTemplate(name, names.Kind.OP, _LAUNCHED if on_device else {})
