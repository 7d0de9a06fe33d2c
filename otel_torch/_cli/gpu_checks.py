"""The checks of `otel-torch doctor --gpu`. Run as a module, it prints each result as a line of JSON.

The work is `torch.cuda._sleep`, a kernel that spins for a number of cycles. A cycle is about a nanosecond.
"""

from __future__ import annotations

import contextlib
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_torch import _api
from otel_torch._clocks import cudart
from otel_torch._common import names
from otel_torch._recording.spans import span

# Keeps the device busy while the host queues a check's work, so that no gap between launches is measured.
_HEAD_START_CYCLES = 1_000_000_000
_KERNEL_CYCLES = (20_000, 1_000_000, 50_000_000)
_REPEATS = 5
# The bounds of docs/reference/timing.md, as nanoseconds and a share of the duration.
_EVENT_TOLERANCE = 2_000, 0.0002
_START_TOLERANCE_NS = 100_000
# A span also holds the gaps between its two events and the kernel, which the profiler leaves out.
_PROFILER_TOLERANCE = 20_000, 0.01


class Result(NamedTuple):
    name: str
    text: str
    passed: bool | None = None  # None for a fact, or for a check that could not be made


class _Interval(NamedTuple):
    start: int
    duration: int


class _NotTimed(Exception):
    pass


def describe_device() -> Iterator[Result]:
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    memory = f"{device.total_memory / 2**30:.0f} GiB"
    yield Result("device", f"{device.name}, compute capability {device.major}.{device.minor}, {memory}")
    yield Result("CUDA", str(torch.version.cuda))
    with contextlib.suppress(OSError):
        yield Result("driver", Path("/proc/driver/nvidia/version").read_text().partition("\n")[0])


def against_the_profiler() -> Iterator[Result]:
    work = [cycles for cycles in _KERNEL_CYCLES for _ in range(_REPEATS)]
    with _traced() as spans, profiled_kernels() as kernels:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for cycles in work:
            with span("work"):
                torch.cuda._sleep(cycles)
    if len(kernels) < len(work):
        yield Result("against the profiler", "not checked: torch.profiler did not record the kernels")
        return
    pairs = list(zip(spans, kernels[-len(work) :], strict=True))
    for first in range(0, len(pairs), _REPEATS):
        alike = pairs[first : first + _REPEATS]
        theirs = statistics.median(kernel.duration for _, kernel in alike)
        error = statistics.median(ours.duration - kernel.duration for ours, kernel in alike)
        allowed = _allowed(_PROFILER_TOLERANCE, theirs)
        text = (
            f"{error / 1e3:+,.1f} us on a kernel of {theirs / 1e3:,.1f} us; {allowed / 1e3:,.0f} us allowed"
        )
        yield Result("against the profiler", text, abs(error) <= allowed)


def against_cuda_events() -> Iterator[Result]:
    """Each span must last longer than two events inside it, and less long than two events around it."""
    for name, stream in {"default": torch.cuda.current_stream(), "side": torch.cuda.Stream()}.items():
        events = []
        with _traced() as spans, torch.cuda.stream(stream):
            torch.cuda._sleep(_HEAD_START_CYCLES // 10)
            for cycles in _KERNEL_CYCLES:
                before = _event()
                with span("work"):
                    entered = _event()
                    torch.cuda._sleep(cycles)
                    leaving = _event()
                events.append((before, entered, leaving, _event()))
        errors = [
            _outside(ours.duration, entered.elapsed_time(leaving) * 1e6, before.elapsed_time(after) * 1e6)
            for ours, (before, entered, leaving, after) in zip(spans, events, strict=True)
        ]
        passed = all(e <= _allowed(_EVENT_TOLERANCE, s.duration) for e, s in zip(errors, spans, strict=True))
        yield Result("against CUDA events", f"within {max(errors) / 1e3:.1f} us on the {name} stream", passed)


def against_the_wall_clock() -> Iterator[Result]:
    """A span must start between the last moment that the device was seen before it, and the first after."""
    bounds = []
    with _traced() as spans:
        for _ in range(20):
            earliest = time.time_ns()
            torch.cuda._sleep(10_000_000)
            before = _event()
            with span("work"):
                entered = _event()
            while (now := time.time_ns()) and not before.query():
                earliest = now
            entered.synchronize()
            bounds.append((earliest, time.time_ns()))
    error = max(_outside(ours.start, *bound) for ours, bound in zip(spans, bounds, strict=True))
    text = f"starts within {error / 1e3:.0f} us; {_START_TOLERANCE_NS / 1e3:.0f} us allowed"
    yield Result("against the wall clock", text, error <= _START_TOLERANCE_NS)


def without_waiting() -> Iterator[Result]:
    costs = []
    with _traced():
        torch.cuda._sleep(_HEAD_START_CYCLES)
        head_start = _event()
        for _ in range(100):
            began = time.perf_counter_ns()
            with span("work"):
                pass
            costs.append(time.perf_counter_ns() - began)
        waited = head_start.query()
    yield Result("synchronisation", "the host waited for the device" if waited else "none", not waited)
    yield Result("cost of a span", f"{statistics.median(costs) / 1e3:.1f} us on the host, with no parent")


def beside_a_capture() -> Iterator[Result]:
    graph = torch.cuda.CUDAGraph()
    with _traced(), torch.cuda.stream(torch.cuda.Stream()):
        with span("pending"):
            torch.cuda._sleep(_HEAD_START_CYCLES // 10)
        graph.capture_begin()
        torch.cuda._sleep(1_000)
        _api.flush(5)  # so that events are read during the capture
        graph.capture_end()
        graph.replay()
    yield Result("graph capture", "unharmed by reading events", True)


CHECKS = (
    against_cuda_events,
    against_the_wall_clock,
    without_waiting,
    beside_a_capture,
    against_the_profiler,
)


def run_checks() -> Iterator[Result]:
    if not torch.cuda.is_available():
        yield Result("device", "torch sees no CUDA device", False)
    elif not cudart.is_usable():
        yield Result("device", "device time is not known to be safe on this build of torch", False)
    else:
        yield from describe_device()
        torch.cuda._sleep(1)  # the first launch loads the kernel, which takes long
        for check in CHECKS:
            yield from _guarded(check)


@contextlib.contextmanager
def profiled_kernels() -> Iterator[list[_Interval]]:
    """Gives a list that, after the block, holds torch.profiler's times for each `_sleep` in it."""
    kernels: list[_Interval] = []
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        yield kernels
        torch.cuda.synchronize()
    times = (event.time_range for event in profile.events() if "spin_kernel" in event.name)
    kernels += sorted(_Interval(round(us.start * 1e3), round((us.end - us.start) * 1e3)) for us in times)


@contextlib.contextmanager
def _traced() -> Iterator[list[_Interval]]:
    """Gives a list that, after the block, holds the times of the spans that were made in it."""
    exporter = InMemorySpanExporter()
    intervals: list[_Interval] = []
    _api.configure(exporter=exporter, print_summary=False)
    yield intervals
    torch.cuda.synchronize()
    _api.flush(10)
    spans: Any = exporter.get_finished_spans()
    if not spans:
        raise _NotTimed("no span arrived")
    for each in spans:
        if each.attributes[names.CLOCK] != "cuda":
            raise _NotTimed(f"a span has the host's times: {each.attributes.get(names.CLOCK_FALLBACK)}")
    intervals += sorted(_Interval(each.start_time, each.end_time - each.start_time) for each in spans)


def _guarded(check: Callable[[], Iterator[Result]]) -> Iterator[Result]:
    try:
        yield from check()
    except (RuntimeError, ValueError, _NotTimed) as error:
        yield Result(check.__name__.replace("_", " "), str(error).partition("\n")[0], False)


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _allowed(tolerance: tuple[int, float], duration: float) -> float:
    return tolerance[0] + tolerance[1] * duration


def _outside(value: float, low: float, high: float) -> float:
    return max(0, low - value, value - high)


if __name__ == "__main__":
    for result in run_checks():
        print(json.dumps(result), flush=True)
