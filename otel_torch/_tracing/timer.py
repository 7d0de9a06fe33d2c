"""`Timer`: named intervals that may overlap and cross functions."""

from __future__ import annotations

from collections import deque
from time import monotonic_ns
from typing import NamedTuple

from otel_torch import _compiling
from otel_torch._clocks.marks import Mark
from otel_torch._compiling import never_compile, transparent
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.placing import find_parent, mark_for
from otel_torch._tracing.records import Record
from otel_torch._tracing.scope import user_site
from otel_torch._tracing.spans import parse_device
from otel_torch._tracing.tracer import Tracer, active, process


class _Running(NamedTuple):
    start: int
    mark: Mark | None
    tracer: Tracer | None
    record: Record | None


class _OnDevice(NamedTuple):
    name: str
    start: Mark
    end: Mark
    host_ns: int


class Timer:
    """Measures even when tracing is off, and emits a span for each interval when it is on."""

    def __init__(self) -> None:
        self._running: dict[str, _Running] = {}
        self._on_device: deque[_OnDevice] = deque()
        self._totals_ns: dict[str, int] = {}

    @transparent
    def start(self, name: str, *, device: object = None) -> None:
        """Start the interval `name`. `device` chooses the clock, as for `span`."""
        if not _compiling.is_dynamo_compiling():
            self._start(name, device)

    @transparent
    def stop(self, name: str) -> None:
        """Stop the interval `name`, without waiting for the device."""
        if not _compiling.is_dynamo_compiling():
            self._stop(name)

    @never_compile
    def totals_ms(self) -> dict[str, float]:
        """The total of each name's stopped intervals. This waits for the device to pass them."""
        while self._on_device:
            name, start, end, host_ns = self._on_device.popleft()
            device_ns = process.clock.wait_ns(start, end)
            self._totals_ns[name] += host_ns if device_ns is None else device_ns
        return {name: total / 1e6 for name, total in self._totals_ns.items()}

    def __reduce__(self) -> tuple[type[Timer], tuple[()], dict[str, object]]:
        """A copy, as of a model that holds a timer, takes the totals known so far."""
        return Timer, (), {"_totals_ns": dict(self._totals_ns)}

    @never_compile
    def _start(self, name: str, device: object) -> None:
        if name in self._running:
            raise ValueError(f"the timer {name!r} is already running")
        tracer = active()
        at = monotonic_ns(), mark_for(tracer, parse_device(device))
        record = None
        if tracer is not None:
            record = tracer.begin(user_site(name), find_parent(tracer, get_context().get(SPAN_KEY)), at)
        self._running[name] = _Running(*at, tracer, record)

    @never_compile
    def _stop(self, name: str) -> None:
        if name not in self._running:
            raise ValueError(f"the timer {name!r} is not running")
        start, start_mark, tracer, record = self._running.pop(name)
        end, end_mark = monotonic_ns(), start_mark and process.clock.mark_end(start_mark)
        if tracer is not None and record is not None:
            tracer.finish(record, (end, end_mark))

        self._totals_ns.setdefault(name, 0)
        if start_mark and end_mark and not (start_mark.fallback or end_mark.fallback):
            self._on_device.append(_OnDevice(name, start_mark, end_mark, end - start))
            self._add_passed()
        else:
            self._totals_ns[name] += end - start

    def _add_passed(self) -> None:
        """Keeps memory flat for a timer that is never read."""
        while self._on_device:
            name, start, end, host_ns = self._on_device[0]
            device_ns = process.clock.elapsed_ns(start, end)
            if device_ns is None and not (start.why_untimed() or end.why_untimed()):
                return
            self._on_device.popleft()
            self._totals_ns[name] += host_ns if device_ns is None else device_ns
