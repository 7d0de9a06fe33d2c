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
import functools
import os
import threading
import time
import weakref
from typing import Any

import torch
from torch.distributed import ProcessGroup

from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import as_callback, reraise_interrupt
from otel_torch._common.weak import WeakKeyDict, when_freed
from otel_torch._hooks.collectives.calls import Call
from otel_torch._recording.live_span import LiveSpan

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
        # By each callback that torch still holds. Dropping a callback takes the GIL once more, so only then
        # is the backend's thread done with Python.
        self._pending: WeakKeyDict[_Callback, Any] = WeakKeyDict()
        _all[self] = None
        when_freed(group, self.let_go)

    def end_with(self, future: Any, call: Call) -> None:
        if future.done() or self._exiting:
            _end(call, future)
        else:
            callback = _Callback(call, future)
            relay = self._pending[callback] = _relay_of([future])
            # If the work has finished meanwhile, torch calls it on this thread, and discards its exceptions.
            relay.add_done_callback(as_callback(callback, once=True))
            if (backward := call.tracer.running_backward()) and call.span.parent is backward:
                backward.on_leave += (functools.partial(_end_if_done, weakref.ref(callback)),)

    def let_go(self) -> None:
        for relay in self._pending.values_now():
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
    __slots__ = ("__weakref__", "call", "future")

    def __init__(self, call: Call, future: Any) -> None:
        self.call = call
        self.future = future

    def __call__(self) -> None:
        try:
            _end(self.call, self.future)
            if not _thread.keeps_state:
                # Or each callback would map and unmap a stack for its frames, which costs more than the rest.
                # torch keeps the state of its autograd threads likewise.
                _thread.keeps_state = True
                ctypes.pythonapi.PyGILState_Ensure()
        except Exception:
            report_fault("ending a collective")


def _end_if_done(reference: weakref.ref[_Callback], backward: LiveSpan) -> None:
    """DDP's reducer wakes before any callback has run, and on a busy machine may leave ours far behind.

    The reference is weak because a future holds its tensors.
    """
    if (callback := reference()) and callback.future.done():
        _end(callback.call, callback.future, backward.end_ns)


def _end(call: Call, future: Any, at: int | None = None) -> None:
    if not future.done():
        call.end_at_launch()
        return
    try:
        future.value()
    except Exception as error:
        reraise_interrupt()
        call.end(error.with_traceback(None), at)
    else:
        call.end(at=at)


_all: WeakKeyDict[Relays, None] = WeakKeyDict()
atexit.register(Relays.at_exit)
os.register_at_fork(after_in_child=Relays.after_fork)
