"""A thread that repeats one piece of work, and costs nothing until it is told to begin."""

from __future__ import annotations

import threading
from collections.abc import Callable

from otel_torch._common.faults import surviving
from otel_torch._common.waiting import Event


class Repeater:
    def __init__(self, name: str, doing: str, work: Callable[[], float]) -> None:
        """`work` returns the seconds until it should run again. A fault in it ends the thread."""
        self._woken, self._stopping = Event(), Event()
        self._thread = threading.Thread(target=self._run, args=(doing, work), name=name, daemon=True)
        self._thread.start()

    def begin(self) -> None:
        self._woken.set()

    def stop(self, timeout: float) -> None:
        self._stopping.set()
        self._woken.set()
        self._thread.join(timeout)

    def _run(self, doing: str, work: Callable[[], float]) -> None:
        with surviving(doing):
            self._woken.wait()
            while not self._stopping.is_set():
                self._stopping.wait(work())
