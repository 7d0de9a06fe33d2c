"""Finds another thread of the application's that keeps the GIL from training."""

from __future__ import annotations

import contextlib
import os
import threading
import time

_OURS = "otel-torch"


class RivalThreads:
    def __init__(self) -> None:
        self._cpu_ns: dict[int, int] = {}

    def forget(self) -> None:
        self._cpu_ns = {}

    def busiest(self, training: int) -> int | None:
        """The thread, if any, that has used over twice the training thread's CPU time since the last call."""
        before, self._cpu_ns = self._cpu_ns, {}
        # `threading.enumerate` takes a lock, which the start of a thread would wait for.
        for ident, thread in threading._active.copy().items():  # type: ignore[attr-defined]
            # After a fork, Python keeps the parent's id for the main thread.
            native_id = os.getpid() if thread is threading.main_thread() else thread.native_id
            if native_id and not thread.name.startswith(_OURS):
                with contextlib.suppress(OSError):
                    self._cpu_ns[ident] = time.clock_gettime_ns(_cpu_clock(native_id))
        used = {ident: now - before.get(ident, now) for ident, now in self._cpu_ns.items()}
        rival = max(used, key=used.__getitem__, default=training)
        return rival if training in used and used[rival] > 2 * used[training] else None


def _cpu_clock(native_id: int) -> int:
    """Linux's number for it. `time.pthread_getcpuclockid` can crash on a thread that has just ended."""
    return ~native_id << 3 | 6
