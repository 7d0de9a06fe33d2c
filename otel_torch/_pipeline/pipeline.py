"""The background thread between the tracer and delivery.

It owns the assembler and all behind it. Other threads only post a request and wait for it, within a deadline.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from otel_torch._export.delivery import Delivery
from otel_torch._export.sink import seconds_until
from otel_torch._faults import report_fault
from otel_torch._names import Fallback
from otel_torch._pacing import Pacer
from otel_torch._pipeline.assembler import Assembler
from otel_torch._pipeline.release import Observer, Releaser
from otel_torch._pipeline.stalls import StallWatch
from otel_torch._tracing.tracer import Tracer

# Each tick costs a millisecond of CPU in all. This is often enough that a kill loses under a second of steps.
_TICK_S = 0.5
# While somebody waits for the device to catch up.
_EAGER_TICK_S = 0.002


class _Request(NamedTuple):
    made: int
    deadline: float
    stop: bool
    done: threading.Event
    outcome: list[bool]


class Pipeline:
    def __init__(
        self, tracer: Tracer, delivery: Delivery, observers: Sequence[Observer], left_out: Counter[str]
    ) -> None:
        self._tracer = tracer
        self._delivery = delivery
        self._pacer = Pacer()
        self._releaser = Releaser(tracer, observers, left_out, self._pacer)
        self._assembler = Assembler(tracer, self._releaser, self._pacer, delivery.shed)
        self._stalls = StallWatch(tracer)
        self._requests: deque[_Request] = deque()
        self._wake = threading.Event()
        # Held while spans are in neither the assembler's count nor delivery's.
        self._working = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="otel-torch-pipeline", daemon=True)
        self._thread.start()

    def drain(self, deadline: float) -> bool:
        """Hand on all that has finished. False if the device had not caught up by the deadline."""
        return self._ask(deadline, deadline, stop=False)

    def stop(self, deadline: float) -> bool:
        """Like `drain`, but the device gets half the time. What it then holds goes on the host's clock."""
        stopped = self._ask((time.monotonic() + deadline) / 2, deadline, stop=True)
        self._thread.join(seconds_until(deadline))
        return stopped

    def stats(self) -> dict[str, Any]:
        """Delivery's counts, with the spans that are still here counted as waiting."""
        settled = self._working.acquire(timeout=1)
        try:
            stats, waiting = self._delivery.stats(), self._assembler.waiting()
        finally:
            if settled:
                self._working.release()
        stats["recorded"] += waiting
        for counts in stats["destinations"].values():
            counts["waiting"] += waiting
        return stats

    def _ask(self, device_deadline: float, deadline: float, stop: bool) -> bool:
        if not self._thread.is_alive() or threading.current_thread() is self._thread:
            return not self._assembler.waiting()
        request = _Request(time.monotonic_ns(), device_deadline, stop, threading.Event(), [])
        self._requests.append(request)
        self._wake.set()
        return request.done.wait(seconds_until(deadline)) and all(request.outcome)

    def _run(self) -> None:
        running = True
        while running:
            self._wake.wait(_EAGER_TICK_S if self._requests else _TICK_S)
            self._wake.clear()
            self._pacer.restart()
            requests = self._requests.copy()
            with self._working:
                self._tick(flushing=bool(requests))
                for request in requests:
                    if self._answer(request) and request.stop:
                        running = False

    def _tick(self, flushing: bool) -> None:
        # The guard raises in our own tests, which look at the count of faults.
        with suppress(Exception):
            try:
                self._rest_ended_threads()
                self._assembler.collect(flushing)
                if not flushing and self._stalls.check(self._assembler.last_progress):
                    self._assembler.collect(flushing=True)
                batches, self._releaser.batches = self._releaser.batches, []
                if batches:
                    self._delivery.submit(batches)
            except Exception:
                report_fault("assembling spans")

    def _answer(self, request: _Request) -> bool:
        behind = self._assembler.awaits_device(request.made)
        if behind and time.monotonic() < request.deadline:
            return False
        if request.stop:
            self._assembler.give_up(Fallback.SHUTDOWN)
            self._tick(flushing=True)
        request.outcome.append(request.stop or not behind)
        self._requests.remove(request)
        request.done.set()
        return True

    def _rest_ended_threads(self) -> None:
        tracer = self._tracer
        if ended := [loop for loop in tracer.loops if not loop.is_alive]:
            with tracer.lock:
                tracer.loops = [loop for loop in tracer.loops if loop not in ended]
                for loop in ended:
                    loop.rest(final=True)
