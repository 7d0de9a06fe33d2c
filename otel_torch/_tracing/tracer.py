"""One run's tracer: where records go, and which trace and ids they have.

Any thread begins and finishes records, without a lock. The pipeline thread alone takes from `finished`.
`lock` guards the loops and their stretches, except where `marked_steps` says why it need not. The pipeline
does not wait for it to do its ordinary work, so that a signal handler can flush. `_naming` guards a trace's
creation and its ids.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Protocol

from opentelemetry.trace import SpanContext, StatusCode, TraceFlags

from otel_torch import _names
from otel_torch._attributes import describe_exception
from otel_torch._clocks.device import DeviceClock
from otel_torch._clocks.marks import Mark
from otel_torch._clocks.wall import WallClock
from otel_torch._finished import Event, Site
from otel_torch._tracing import ids
from otel_torch._tracing.numbering import StepNumbers
from otel_torch._tracing.records import Instant, Parent, Record, Trace

if TYPE_CHECKING:
    from otel_torch._cluster.identity import Identity
    from otel_torch._settings import Settings
    from otel_torch._tracing.handlers import Visit
    from otel_torch._tracing.loop import Loop
    from otel_torch._tracing.setup import SetupTrace

# Ways of leaving a block that are not failures. The last is how activation checkpointing stops early.
_NOT_FAILURES = ("GeneratorExit", "StopIteration", "StopAsyncIteration", "_StopRecomputationError")


class Listener(Protocol):
    """Is told, on the thread concerned, just after one of our spans became or ceased to be current."""

    def entered(self, span: object) -> None: ...

    def left(self, span: object) -> None: ...


class _Process:
    """Where entry points find the tracer at call time, so that none of them holds it."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        # Starts tracing in the child of a traced process, when it first needs a span.
        self.wake: Callable[[], Tracer | None] | None = None
        self.has_traced = False
        # A notebook runs plain code under an event loop.
        self.in_notebook = False
        self.between_cells = False
        self.busy_since = 0
        self.clock = DeviceClock()
        # Set while torch.profiler is recording: enters a named range in its timeline.
        self.profiler: Callable[[str], Any] | None = None
        self.listener: Listener | None = None


class _Thread(threading.local):
    loop: Loop | None = None
    # Set while the thread is lent to a remote call's handler or a future's callback.
    visit: Visit | None = None

    def __init__(self) -> None:
        # Freed when the thread ends, which `is_alive` cannot tell of one that Python did not start.
        self.life: set[None] = set()
        # Whether a span that names no device gets the current one.
        self.uses_device = threading.current_thread() is threading.main_thread()

    @property
    def nested(self) -> bool:
        return self.loop is not None and self.loop.nested

    @property
    def paused(self) -> bool:
        return self.loop is not None and self.loop.paused


process = _Process()
this_thread = _Thread()


def active() -> Tracer | None:
    return process.tracer or (process.wake() if process.wake else None)


class Tracer:
    def __init__(self, settings: Settings, identity: Identity) -> None:
        self.identity = identity
        self.clock = process.clock
        self.wall = WallClock()
        self.apply(settings)
        # Whether any destination's sampler keeps a trace.
        self.destinations_sample: Callable[[int, bool | None], bool] = lambda *_: True

        self.renew_locks()
        self.open: set[Record] = set()
        self.finished: list[Record] = []
        self.span_ids = ids.span_ids()
        self.steps = StepNumbers()
        self.loops: list[Loop] = []
        self.setup: SetupTrace | None = None
        # The backward in progress: the parent of spans on autograd's threads, which have no context.
        self.backward: Record | None = None
        self.backward_loop: Loop | None = None
        # For a stall's report.
        self.last_collective: Record | None = None

        self._roots = itertools.count()
        # Lets our spans under the application's find their way back to the step above both.
        self.by_id: weakref.WeakValueDictionary[int, Trace] = weakref.WeakValueDictionary()

    def renew_locks(self) -> None:
        self.lock = threading.RLock()
        self._naming = threading.RLock()

    def is_mid_decision(self) -> bool:
        """Whether this thread holds `lock`: then a signal handler or a finaliser has interrupted us."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        self._host_only, self.cuda_only = settings.clock == "host", settings.clock == "cuda"

    def mark(self, device: int | None = None) -> Mark | None:
        wanted = device is not None or self.cuda_only or self.clock.accelerator._initialized
        if self._host_only or not wanted:
            return None
        mark = self.clock.mark(device)
        # Where no device is in use, asking for the first one warns, and gives a mark that says why.
        return self.clock.mark(0) if mark is None and self.cuda_only else mark

    def end_setup(self) -> None:
        if (setup := self.setup) is not None:
            setup.close()

    def now(self) -> Instant:
        return monotonic_ns(), self.mark()

    def begin(self, site: Site, parent: Parent, at: Instant) -> Record:
        """Start a record that is not made the current span."""
        record = Record(site, next(self.span_ids), parent)
        record.start, record.start_mark = at
        self.open.add(record)
        return record

    def finish(self, record: Record, at: Instant | None = None) -> None:
        """End a record, now or at a moment already marked. Only the first call counts."""
        if at is not None:
            self.finish_at(record, at[0], at[1])
        elif not record.finished:
            self.finish_at(record, monotonic_ns(), self.mark_end(record))

    def mark_end(self, record: Record) -> Mark | None:
        start = record.start_mark
        return None if start is None else self.clock.mark_end(start)

    def finish_at(self, record: Record, end: int, mark: Mark | None) -> None:
        try:
            self.open.remove(record)
        except KeyError:
            return
        record.end, record.end_mark, record.finished = end, mark, True
        self.finished.append(record)

    def locate(self, record: Record, insist: bool = False) -> Trace | None:
        """The record's trace. None while that is undecided, unless `insist` forces the decision."""
        unplaced = []
        node: Parent = record
        while True:
            if type(node) is Record:
                if trace := node.trace:
                    break
                unplaced.append(node)
                node = node.parent
            elif node is None or isinstance(node, SpanContext):
                trace = self._start_trace(unplaced[-1], node)
                break
            elif node.settled:  # type: ignore[union-attr]
                node = node.parent
            elif insist:
                node.pin()  # type: ignore[union-attr]
            else:
                return None
        for placed in unplaced:
            placed.trace = trace
        return trace

    def context_of(self, record: Record, by_pipeline: bool = False) -> SpanContext:
        """Hand out a record's ids, which fixes them for good."""
        trace = self.locate(record, insist=True)
        assert trace is not None
        record.exposed = True
        if not (trace.trace_id or trace.above or by_pipeline):
            self.identity.notice()
        trace_id = self.trace_id_of(trace)
        self.by_id[trace_id] = trace
        above = trace.above
        sampled = self.is_sampled(trace) and self.destinations_sample(
            trace_id, above.trace_flags.sampled if above else None
        )
        flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
        return SpanContext(trace_id, record.span_id, False, flags, above.trace_state if above else None)

    def trace_id_of(self, trace: Trace, group: int | None = None) -> int:
        """`group` says which of a step's traces this rank is in, for a caller that knows."""
        if not trace.trace_id:
            if trace.above:
                trace_id = trace.above.trace_id
            elif trace.key:
                if group is None:
                    group = self.identity.peers[0] // self.settings.ranks_per_trace
                trace_id = ids.shared_trace_id(self.identity.seed, trace.key, group)
            else:
                trace_id = ids.random_trace_id()
            with self._naming:
                trace.trace_id = trace.trace_id or trace_id
        return trace.trace_id

    def is_sampled(self, trace: Trace) -> bool:
        """Steps go by their number, so that every rank keeps the same ones with no message."""
        if trace.sampled is None:
            every = self.settings.sample_every
            if trace.above:
                trace.sampled = trace.above.trace_flags.sampled
            elif trace.number is not None:
                trace.sampled = trace.number % every == 0
            elif every == 1 or (trace.top and trace.top.site.kind in _ALWAYS_SAMPLED):
                trace.sampled = True
            else:
                with self._naming:
                    trace.sampled = trace.sampled or next(self._roots) % every == 0
        return trace.sampled

    def _start_trace(self, top: Record, above: SpanContext | None) -> Trace:
        with self._naming:
            trace = top.trace or (self.by_id.get(above.trace_id) if above else None)
            if trace is None:
                trace = Trace()
                if above:
                    trace.above = above
                    self.by_id[above.trace_id] = trace
                else:
                    trace.top = top
            top.trace = trace
            return trace


# Rare, and what a report needs to explain the steps around them.
_ALWAYS_SAMPLED = (_names.Kind.RANK, _names.Kind.SETUP, _names.Kind.PAUSE, _names.Kind.STALL)


def record_failure(record: Record, error: BaseException) -> bool:
    """Mark the record with the exception that ended it. False if that was no failure."""
    if type(error).__name__ in _NOT_FAILURES or (isinstance(error, SystemExit) and not error.code):
        return False
    described = describe_exception(error)
    kind = described["exception.type"]
    record.status = StatusCode.ERROR
    record.status_message = f"{kind}: {described['exception.message']}".removesuffix(": ")
    record.events = [*record.events, Event("exception", monotonic_ns(), described)]
    record.attributes = {**(record.attributes or {}), _names.ERROR_TYPE: kind}
    return True
