"""Leaves the stacks of a process in which no Python thread can run, as when native code holds the GIL."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path

from otel_torch._common.faults import surviving
from otel_torch._common.status_file import SIZE
from otel_torch._common.waiting import Event
from otel_torch._monitors.stack_dumper import IS_SUPPORTED, NEEDS_FORK, StackDumper

_TICK_S = 0.5
# A collective may time out long before `stall_timeout`, and the launcher then kills the frozen rank.
_EARLY_S = 3.0
_LEAST_TIMEOUT_S = 2.0
_NEVER_S = 1e9
_ARMING_S = 1.0


class FreezeMonitor:
    """It does not share the watchdog's thread, which a log or a disk can block while training goes on."""

    def __init__(self, stall_timeout: float, status_path: Callable[[], Path | None]) -> None:
        self._stall_timeout, self._status_path = max(stall_timeout, _LEAST_TIMEOUT_S), status_path
        self._stopping, self._armed = Event(), Event()
        self._thread = threading.Thread(target=self._run, name="otel-torch-freezes", daemon=True)
        self._thread.start()
        self._armed.wait(_ARMING_S)  # the caller's very next call may be the one that keeps the GIL

    def stop(self, timeout: float) -> None:
        self._stopping.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        # An OSError means that the process has no descriptor left for a timer.
        with surviving("watching for a freeze"), contextlib.suppress(OSError):
            while not self._stopping.is_set():
                self._watch()

    def _watch(self) -> None:
        """Returns when the timer has expired, when the status file has moved, or when it is time to stop.

        The stacks go after the end of the status file, or without one to stderr.
        """
        path = self._status_path()
        # A healthy job may hold the GIL for seconds. An early dump must not cost it a fork, or fill its log.
        timeout = min(self._stall_timeout, _EARLY_S) if path and not NEEDS_FORK else self._stall_timeout
        heading = f"otel-torch: no Python thread of process {os.getpid()} has run for {timeout:.0f} s"
        with contextlib.closing(StackDumper(path, heading, timeout)) as dumper:
            self._armed.set()
            while not self._stopping.wait(_TICK_S) and dumper.put_off() and self._status_path() == path:
                pass
        if path is not None:
            with contextlib.suppress(OSError):
                os.truncate(path, SIZE)  # the process runs again


def watch_for_freezes(stall_timeout: float, status_path: Callable[[], Path | None]) -> FreezeMonitor | None:
    # gevent and eventlet turn threads into coroutines. The dumper's wait would then stop them all.
    has_real_threads = inspect.isbuiltin(threading.get_ident)
    if IS_SUPPORTED and has_real_threads and stall_timeout < _NEVER_S:
        return FreezeMonitor(stall_timeout, status_path)
    return None
