"""A thread that repeats one piece of work, and costs nothing until it is told to begin."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from otel_torch._common.faults import report_fault


class Repeater:
    def __init__(self, name: str, doing: str, work: Callable[[], float]) -> None:
        """`work` returns the seconds until it should run again. A fault in it ends the thread."""
        # Unlike a threading.Event, this has no lock that an interrupt could leave held.
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._has_begun = False
        self._thread = threading.Thread(target=self._run, args=(doing, work), name=name, daemon=True)
        self._thread.start()

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._orders.put(True)

    def stop(self, timeout: float) -> None:
        self._orders.put(False)
        self._thread.join(timeout)

    def _run(self, doing: str, work: Callable[[], float]) -> None:
        # The guard raises in our own tests, which look at the count of faults.
        with contextlib.suppress(Exception):
            try:
                going_on = self._orders.get()
                while going_on:
                    pause = work()
                    try:
                        going_on = self._orders.get(timeout=pause)
                    except queue.Empty:
                        continue
            except Exception:
                report_fault(doing)
