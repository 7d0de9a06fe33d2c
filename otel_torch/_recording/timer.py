"""`Timer`: named intervals that may overlap and cross functions."""

from __future__ import annotations

from collections import deque
from time import monotonic_ns
from typing import NamedTuple

from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common import compiling
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._recording.context import current_span
from otel_torch._recording.device import device_clock, parse_device
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.spans import user_template
from otel_torch._recording.starting import log_span
from otel_torch._recording.tracer import active, mark_for


class _Running(NamedTuple):
    start: int
    mark: CudaTimestamp | None
    # A shutdown may end it early, and the timer goes on.
    span: LiveSpan


class _OnDevice(NamedTuple):
    name: str
    start: CudaTimestamp
    end: CudaTimestamp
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
        if not compiling.is_dynamo_compiling():
            self._start(name, device)

    @transparent
    def stop(self, name: str) -> None:
        """Stop the interval `name`, without waiting for the device."""
        if not compiling.is_dynamo_compiling():
            self._stop(name)

    @never_compile
    def totals_ms(self) -> dict[str, float]:
        """The total of each name's stopped intervals. This waits for the device to pass them."""
        while self._on_device:
            name, start, end, host_ns = self._on_device.popleft()
            device_ns = device_clock.wait_ns(start, end)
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
        span = LiveSpan(user_template(name), monotonic_ns())
        span.start_mark = mark_for(tracer, parse_device(device))
        if tracer is not None:
            log_span(tracer, span, current_span())
        self._running[name] = _Running(span.start_ns, span.start_mark, span)

    @never_compile
    def _stop(self, name: str) -> None:
        if name not in self._running:
            raise ValueError(f"the timer {name!r} is not running")
        start, start_mark, span = self._running.pop(name)
        end, end_mark = monotonic_ns(), start_mark and device_clock.mark_end(start_mark)
        span.finish_at(end, end_mark)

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
            device_ns = device_clock.elapsed_ns(start, end)
            if device_ns is None and not (start.why_untimed() or end.why_untimed()):
                return
            self._on_device.popleft()
            self._totals_ns[name] += host_ns if device_ns is None else device_ns
