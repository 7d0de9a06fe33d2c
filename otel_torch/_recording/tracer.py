"""One run's event log, and where entry points find it.

Any thread appends to the log, without a lock. A span is appended when it begins, so parents come before their
children, and it ends by setting its own end time.
"""

from __future__ import annotations

import sys
from asyncio import _get_running_loop
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from opentelemetry.trace import Span, SpanContext

from otel_torch._clocks import marks
from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common.spans import Attributes
from otel_torch._common.stack_tree import MAX_SAMPLES, Sample
from otel_torch._recording.collectives import LaunchedCollectives
from otel_torch._recording.device import AUTOMATIC, CURRENT_CUDA, HOST, UNSUPPORTED, Device, device_clock
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread

if TYPE_CHECKING:
    from otel_torch._cluster.identity import Identity
    from otel_torch._config.settings import Settings

_MAX_READINGS = 256


class Locator(Protocol):
    """Answers those who need an id before the pipeline has read the log. `_steps.locator` has the one."""

    def context_of(self, span: LiveSpan) -> SpanContext:
        """The span's ids, which are fixed from now on."""

    def context_if_placed(self, span: LiveSpan) -> SpanContext | None:
        """The same, but None where that would take a guess at the span's step."""

    def rank_span(self, loop: Loop, copied_after: LiveSpan | None, displaced: object) -> Span | None:
        """The rank span of the trace that the loop is most likely in, unless `displaced` lies in that."""

    def glance(self, span: Span) -> tuple[SpanContext, int | None]:
        """The ids and the step's number for a log record. They oblige us to send nothing more."""


class Layout:
    """What hooks have learnt of how the job is split, so that a batch on several ranks counts once."""

    # At least so many ranks have batches of their own.
    data_parallel = 1
    # This rank's place in a pipeline.
    stage, stages = 0, 1


class Tracer:
    locator: Locator

    def __init__(self, settings: Settings, identity: Identity) -> None:
        self.log: deque[LiveSpan | LoopEvent] = deque()
        self.identity = identity
        self.apply(settings)
        # False once `step()` has been used.
        self.detecting = True
        self.updates = 0
        self.layout = Layout()
        # The ids of optimizers that had no state when first called, so that their count is no resumed run's.
        self.new_optimizers: set[int] = set()
        # A backward has run since the last update.
        self.has_gradients = False
        # The loop that began a phase or a marked step last.
        self.latest_loop: Loop | None = None
        # The latest backward and its loop. Autograd's threads have no context to find them in.
        self.backward: tuple[LiveSpan, Loop] | None = None
        # For a stall's report.
        self.collectives = LaunchedCollectives()
        # What the monitors have seen, on its way to the pipeline.
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.readings: deque[tuple[int, Attributes]] = deque(maxlen=_MAX_READINGS)
        self.latest_readings: Attributes = {}
        # For the monitors: the workers of the latest loader to give a batch, the process ids of workers that
        # have just started, and work for the training thread.
        self.num_workers: int | None = None
        self.loader_workers: deque[int] = deque(maxlen=_MAX_READINGS)
        self.at_next_update: Callable[[], None] | None = None
        # For the process's status. The second is given a phase's name and the exception that is leaving it.
        self.on_first_update: Callable[[], object] = lambda: None
        self.on_failure: Callable[[str, Attributes], object] = lambda phase, exception: None

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        self._host_only, self.cuda_only = settings.clock == "host", settings.clock == "cuda"

    def mark(self, device: int | None = None) -> CudaTimestamp | None:
        """Mark the current stream of a device, by default the thread's. None if no device is in use."""
        wanted = device is not None or self.cuda_only or device_clock.accelerator._initialized
        if self._host_only or not wanted:
            return None
        mark = device_clock.mark(device)
        # Where no device is in use, asking for the first one warns, and gives a mark that says why.
        return device_clock.mark(0) if mark is None and self.cuda_only else mark

    def running_backward(self) -> LiveSpan | None:
        return self.backward[0] if self.backward and not self.backward[0].end_ns else None


class _Process:
    """Where entry points find the tracer at call time, so that none of them holds it."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        # Starts tracing at the first span, in a process that was told to trace by its parent or launcher.
        self.wake: Callable[[], Tracer | None] | None = None
        self.has_traced = False
        self.has_optimizer = False
        # A notebook runs plain code under an event loop.
        self.in_notebook = False
        self.between_cells = False
        # The latest progress that ended no span: a cell began, or a token was generated.
        self.busy_since = 0
        # Each is called, on the span's thread, just after one of our spans has become the current span.
        self.on_enter: tuple[Callable[[LiveSpan], object], ...] = ()
        # Each is called twice a second, on the watchdog's thread.
        self.on_tick: tuple[Callable[[], object], ...] = ()
        # For a process that will be killed: deliver what there is, or do all that an exit would.
        self.flush: Callable[[], object] = lambda: None
        self.finish: Callable[[], object] = lambda: None


process = _Process()


def active() -> Tracer | None:
    return process.tracer or (process.wake() if process.wake else None)


def active_for_hooks() -> Tracer | None:
    """None in a loader's worker too: it runs modules as transforms, which are no phases."""
    if process.tracer is None and process.wake is None:
        return None
    from torch.utils.data import get_worker_info

    return active() if get_worker_info() is None else None


def in_backward() -> bool:
    """Whether this thread is running a node of an autograd graph."""
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def mark_for(tracer: Tracer | None, device: Device) -> CudaTimestamp | None:
    """The start mark of a span that asked for `device`."""
    mark = device_clock.mark if tracer is None else tracer.mark
    if device == AUTOMATIC:
        if this_thread.loop.uses_device or (tracer and tracer.running_backward() and in_backward()):
            # A coroutine's span would take in whatever the others queue meanwhile.
            return mark(None) if _get_running_loop() is None or process.in_notebook else None
        return None
    if device == CURRENT_CUDA:
        return mark(None) or mark(0)
    if device == UNSUPPORTED:
        return marks.UNSUPPORTED
    return None if device == HOST else mark(device)
