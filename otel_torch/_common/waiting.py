"""Lets one thread wait for another, wherever a signal's handler may strike.

`threading.Event` and `threading.Condition` take and release their lock in Python code. A handler that raises
there leaves the lock held, and one that calls us finds it held. Either way the job would hang. These have no
lock.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Callable


class Condition:
    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def notify_all(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait_for(self, predicate: Callable[[], bool], timeout: float | None = None) -> bool:
        began = time.monotonic()
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            # Before the first look, so that no change after it is missed.
            self._waiters.add(waiter)
            while not predicate():
                waiter.get(timeout=None if timeout is None else max(timeout - (time.monotonic() - began), 0))
        except queue.Empty:
            return predicate()
        finally:
            self._waiters.discard(waiter)
        return True


class Event:
    def __init__(self) -> None:
        self._changed = Condition()
        self._is_set = False
        self._times_set = 0

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._times_set += 1
        self._changed.notify_all()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        """True also if it was set and cleared again meanwhile."""
        before = self._times_set
        return self._changed.wait_for(lambda: self._is_set or self._times_set != before, timeout)
