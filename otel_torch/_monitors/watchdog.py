"""The thread that watches the run. It must go on when all else is stuck.

So it makes no CUDA call, runs none of the application's exporters or providers, and takes no lock of ours
without a deadline. It also reads the event log, which keeps the log short while the pipeline is held up.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from otel_torch._common.faults import surviving
from otel_torch._common.pacing import Pacer
from otel_torch._common.waiting import Event
from otel_torch._monitors.stalls import StallMonitor
from otel_torch._monitors.status import StatusMonitor
from otel_torch._recording.tracer import process
from otel_torch._steps.reader import LogReader

_TICK_S = 0.5


class Watchdog:
    def __init__(self, reader: LogReader, status: StatusMonitor, export_soon: Callable[[], None]) -> None:
        self._reader, self._status = reader, status
        self._stalls = StallMonitor(reader, export_soon)
        self._stopping = Event()
        self._thread = threading.Thread(target=self._run, name="otel-torch-watchdog", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopping.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        pacer = Pacer()
        while not self._stopping.wait(_TICK_S):
            with surviving("watching for stalls"):
                self._tick(pacer)

    def _tick(self, pacer: Pacer) -> None:
        pacer.restart()
        pacer.hurry = self._reader.is_behind
        self._reader.catch_up(pacer)
        self._reader.pin_overdue(everything=False)
        self._status.beat()
        self._stalls.check()
        for callback in process.on_tick:
            callback()
