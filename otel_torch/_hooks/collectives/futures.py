"""Ends a span when its work's future completes. The callback runs on a thread of the backend's.

Python code that such a thread enters while the interpreter is exiting aborts the process, and torch has no
way to take a callback back. So ours never hangs on the work's own future, but on a relay that follows it in
C++. At exit we complete the relays ourselves, after which the work has no way into Python.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import time
from typing import Any

import torch

from otel_torch._faults import report_fault
from otel_torch._hooks.collectives.calls import Call

# Only a callback that has already been set off is waited for, and all it needs is the GIL.
_EXIT_PATIENCE_S = 2.0
_EXIT_POLL_S = 0.001

_relay_of: Any = torch._C._collect_all
# By the id of each callback that torch still holds.
_relays: dict[int, Any] = {}
_exiting = False


class _Callback:
    __slots__ = ("call", "future")

    def __init__(self, call: Call, future: Any) -> None:
        self.call = call
        self.future = future

    def __call__(self, relay: object) -> None:
        try:
            if self.future.done():
                self.call.end(_error_of(self.future))
            else:
                self.call.end_at_launch()
        except Exception:
            report_fault("ending a collective")

    def __del__(self) -> None:
        # Dropping the callback takes the GIL once more, so only now is its thread done with Python.
        _relays.pop(id(self), None)


def end_with(future: Any, call: Call) -> None:
    if future.done():
        call.end(_error_of(future))
    elif _exiting:
        call.end_at_launch()
    else:
        callback = _Callback(call, future)
        relay = _relays[id(callback)] = _relay_of([future])
        relay.add_done_callback(callback)


def _error_of(future: Any) -> Exception | None:
    try:
        future.value()
    except Exception as error:
        return error.with_traceback(None)
    return None


def _let_go() -> None:
    global _exiting
    _exiting = True
    for relay in list(_relays.values()):
        if not relay.done():
            # It is about to hold a Python object, which the backend's thread must never be left to free.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(relay))
            try:
                relay.set_result(None)
            except RuntimeError:
                continue  # the work came first
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    while _relays and time.monotonic() < deadline:
        time.sleep(_EXIT_POLL_S)


# Callbacks outlive `uninstrument()`, so these two stay. A forked child has none of the backend's threads.
atexit.register(_let_go)
os.register_at_fork(after_in_child=_relays.clear)
