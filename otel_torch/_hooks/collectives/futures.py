"""Ends a span when its work's future completes. The callback runs on a thread of the backend's.

That thread must stay out of Python at two moments. While the interpreter is exiting, it would abort the
process. While its group is being freed, it could wait for a GIL whose holder waits for it. torch has no way
to take a callback back, so ours never hangs on the work's own future, but on a relay that follows it in C++.
Before either moment we complete the relays ourselves, after which the work has no way into Python.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from typing import Any

import torch
from torch.distributed import ProcessGroup

from otel_torch._faults import report_fault
from otel_torch._hooks.collectives.calls import Call
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.phases import PhaseSpan

# Only a callback that has already been set off is waited for, and all it needs is the GIL.
_PATIENCE_S = 2.0
_POLL_S = 0.001

_relay_of = torch._C._collect_all


class _Thread(threading.local):
    keeps_state = False


_thread = _Thread()


class Relays:
    """Those of one group. They outlive `uninstrument()`, as their work may."""

    _exiting = False

    def __init__(self, group: ProcessGroup) -> None:
        # By the id of each callback that torch still holds.
        self._pending: dict[int, Any] = {}
        _all.add(self)
        weakref.finalize(group, self.let_go).atexit = False

    def end_with(self, future: Any, call: Call) -> None:
        if future.done() or self._exiting:
            _end(call, future)
        else:
            callback = _Callback(call, future, self._pending)
            relay = self._pending[id(callback)] = _relay_of([future])
            relay.add_done_callback(callback)
            if call.record.parent is call.tracer.backward:
                _end_with_backward_if_done(callback)

    def let_go(self) -> None:
        for relay in list(self._pending.values()):
            if not relay.done():
                # It is about to hold a Python object, which the backend's thread must never be left to free.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(relay))
                with contextlib.suppress(RuntimeError):  # the work came first
                    relay.set_result(None)
        deadline = time.monotonic() + _PATIENCE_S
        while self._pending and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    @classmethod
    def at_exit(cls) -> None:
        cls._exiting = True
        for relays in list(_all):
            relays.let_go()

    @classmethod
    def after_fork(cls) -> None:
        """The child has none of the backend's threads."""
        for relays in list(_all):
            relays._pending.clear()


class _Callback:
    __slots__ = ("__weakref__", "call", "future", "pending")

    def __init__(self, call: Call, future: Any, pending: dict[int, Any]) -> None:
        self.call = call
        self.future = future
        self.pending = pending

    def __call__(self, relay: object) -> None:
        try:
            _end(self.call, self.future)
            if not _thread.keeps_state:
                # Or each callback would map and unmap a stack for its frames, which costs more than the rest.
                # torch keeps the state of its autograd threads likewise.
                _thread.keeps_state = True
                ctypes.pythonapi.PyGILState_Ensure()
        except Exception:
            report_fault("ending a collective")

    def __del__(self) -> None:
        # Dropping the callback takes the GIL once more, so only now is its thread done with Python.
        self.pending.pop(id(self), None)


class _AtEndOfBackward:
    """DDP's reducer wakes before any callback has run, and on a busy machine may leave ours far behind."""

    def __init__(self) -> None:
        # Weak, because a future holds its tensors.
        self.callbacks: list[weakref.ref[_Callback]] = []

    def __call__(self) -> None:
        for reference in self.callbacks:
            if (callback := reference()) and callback.future.done():
                _end(callback.call, callback.future)


def _end_with_backward_if_done(callback: _Callback) -> None:
    span = get_context().get(SPAN_KEY)
    if type(span) is PhaseSpan:
        if not isinstance(span.on_exit, _AtEndOfBackward):
            span.on_exit = _AtEndOfBackward()
        span.on_exit.callbacks.append(weakref.ref(callback))


def _end(call: Call, future: Any) -> None:
    if not future.done():
        call.end_at_launch()
        return
    try:
        future.value()
    except Exception as error:
        call.end(error.with_traceback(None))
    else:
        call.end()


_all: weakref.WeakSet[Relays] = weakref.WeakSet()
atexit.register(Relays.at_exit)
os.register_at_fork(after_in_child=Relays.after_fork)
