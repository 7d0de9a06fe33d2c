"""The background thread between the event log and export.

It owns the assembler and all behind it, and makes no CUDA call. Other threads only post a request and wait
for it, within a deadline.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from otel_torch._clocks.wall import WallClock
from otel_torch._common.faults import surviving
from otel_torch._common.names import Fallback
from otel_torch._common.pacing import Pacer
from otel_torch._common.waiting import Event
from otel_torch._export.fanout import ExportFanout
from otel_torch._export.threads import seconds_until
from otel_torch._pipeline.assembler import TraceAssembler
from otel_torch._pipeline.batch_builder import BatchBuilder, Observer
from otel_torch._steps.reader import LogReader

# Each tick costs a millisecond of CPU in all. This is often enough that a kill loses under a second of steps.
_TICK_S = 0.5
# While somebody waits for the device to catch up.
_EAGER_TICK_S = 0.002


@dataclass(eq=False)
class _Request:
    flush: bool
    # Until when it waits for the device, and for its turn to read the log.
    deadline: float = 0.0
    stop: bool = False
    made: int = field(default_factory=lambda: time.monotonic_ns())
    done: Event = field(default_factory=Event)
    succeeded: bool = False


class Pipeline:
    def __init__(
        self,
        reader: LogReader,
        wall: WallClock,
        fanout: ExportFanout,
        observers: Sequence[Observer],
        left_out: Counter[str],
    ) -> None:
        self._fanout = fanout
        self._pacer = Pacer()
        self._builder = BatchBuilder(reader.tracer, reader.ids, wall, observers, left_out, self._pacer)
        self._assembler = TraceAssembler(reader, self._builder, self._pacer, fanout.shed)
        self._requests: deque[_Request] = deque()
        self._wake = Event()
        # Before Python 3.13, an interrupt in `is_alive()` makes a running thread read as dead for ever.
        self._has_stopped = False
        self._thread = threading.Thread(target=self._run, name="otel-torch-pipeline", daemon=True)
        self._thread.start()

    def catch_up(self, deadline: float) -> None:
        """Do now what the next tick would do: hand on the traces that are complete."""
        self._wait_for(_Request(flush=False), deadline)

    def drain(self, deadline: float) -> bool:
        """Hand on all that has finished. False if the device had not caught up by the deadline."""
        return self._wait_for(_Request(flush=True, deadline=deadline), deadline)

    def drain_soon(self) -> None:
        """Like `drain`, but nobody waits, and nor does the pipeline for the device."""
        self._post(_Request(flush=True))

    def stop(self, deadline: float) -> bool:
        """Like `drain`, but the device gets half the time. What it then holds goes on the host's clock."""
        stopped = self._wait_for(_Request(True, (time.monotonic() + deadline) / 2, stop=True), deadline)
        self._thread.join(seconds_until(deadline))
        return stopped

    def _post(self, request: _Request) -> None:
        self._requests.append(request)
        self._wake.set()

    def _wait_for(self, request: _Request, deadline: float) -> bool:
        if self._has_stopped or threading.current_thread() is self._thread:
            return self._has_stopped
        self._post(request)
        return request.done.wait(seconds_until(deadline)) and request.succeeded

    def _run(self) -> None:
        while not self._has_stopped:
            self._wake.wait(_EAGER_TICK_S if self._requests else _TICK_S)
            self._wake.clear()
            self._pacer.restart()
            requests = self._requests.copy()
            is_whole = self._tick(flushing=any(request.flush for request in requests))
            for request in requests:
                self._answer(request, is_whole)

    def _tick(self, flushing: bool, is_last: bool = False) -> bool | None:
        """Whether the log was read to its end. None after a fault, which trying again would not mend."""
        with surviving("assembling spans"):
            is_whole = self._assembler.collect(flushing)
            if is_last:
                self._assembler.hand_back_open_spans()
                self._builder.add_unsampled_tail()
            batches, self._builder.batches = self._builder.batches, []
            if batches:
                self._fanout.submit(batches)
            return is_whole
        return None

    def _answer(self, request: _Request, is_whole: bool | None) -> None:
        is_behind = is_whole is False or self._assembler.awaits_device(request.made)
        if is_behind and time.monotonic() < request.deadline:
            return
        if request.stop:
            self._assembler.give_up(Fallback.SHUTDOWN)
            is_whole, is_behind = self._tick(flushing=True, is_last=True), False
            self._has_stopped = True
        request.succeeded = bool(is_whole) and not is_behind
        self._requests.remove(request)
        request.done.set()
