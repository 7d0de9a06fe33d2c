"""Reads the event log, and passes each event to its loop's detector.

The pipeline and the watchdog read twice a second. An application's thread reads only when somebody needs an
id sooner. `_lock` guards all of `_steps`. It is held for a piece of the log at a time, and background threads
give up on it after a deadline, because a signal handler may have interrupted its holder.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic_ns

from opentelemetry.trace import SpanContext

from otel_torch._common import names
from otel_torch._common.faults import warn_once
from otel_torch._common.names import Kind
from otel_torch._common.pacing import Pacer
from otel_torch._recording import events
from otel_torch._recording.events import Caller, LoopEvent
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.stand_in import StandIn
from otel_torch._recording.starting import parent_from
from otel_torch._recording.tracer import Tracer
from otel_torch._steps import patience
from otel_torch._steps.ids import TraceIds
from otel_torch._steps.loop_traces import LoopTraces
from otel_torch._steps.numbering import StepNumbers
from otel_torch._steps.placing import SpanPlacer

# Entries that are read between two chances for the training thread to run.
_PIECE = 64
_BEHIND = 10_000
_LOCK_DEADLINE_S = 0.25
# A loop's last step stays open. This long after its last phase, a collection is no longer held against it.
_IDLE_NS = 1_000_000_000


class LogReader:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.ids = TraceIds(tracer)
        self.placer = SpanPlacer(self.ids)
        self.loops: dict[Loop, LoopTraces] = {}
        # Those that were open when they were read, for the watchdog and for a shutdown.
        self.open_spans: list[LiveSpan] = []
        # When the latest span that counts as training's progress ended.
        self.last_progress = monotonic_ns()
        self._numbers = StepNumbers()
        self._is_marking = False
        # True while the state is being changed. Found true later, it means that an exception struck
        # meanwhile.
        self._was_cut_short = False
        self.renew_lock()

    def renew_lock(self) -> None:
        """For when the lock's holder will not come back, as in a forked child."""
        self._lock = threading.RLock()

    @property
    def is_behind(self) -> bool:
        """Whether so much waits that background threads should yield the GIL less often."""
        return len(self.tracer.log) + len(self.placer.queue) > _BEHIND

    def catch_up(self, pacer: Pacer) -> bool:
        """Read what the log holds now. False if the lock could not be had. For background threads."""
        if not self._read_in_pieces(pacer):
            return False
        if over := [loop for loop in list(self.loops) if loop.is_over]:
            self.tracer.log.extend([LoopEvent(events.END, None, loop) for loop in over])
            if not self._read_in_pieces(pacer):
                return False
        with self.locked() as has_lock:
            if has_lock:
                for loop in over:
                    self.loops.pop(loop, None)
                self._note_progress([span for span in self.open_spans if span.end_ns])
                self.open_spans = [span for span in self.open_spans if not span.end_ns]
        self._warn_of_unreadable_loops()
        return has_lock

    def pin_overdue(self, everything: bool) -> None:
        """Place by a guess the spans that have waited too long for a ruling, or all that have ended."""
        with self.locked() as has_lock:
            if has_lock and not self._was_cut_short:
                undecided = self.placer.waiting + sum(len(traces.unruled) for traces in self.loops.values())
                is_full = undecided > patience.MAX_UNDECIDED
                for traces in self.loops.values():
                    patience.pin_overdue(traces, everything, is_full, self.tracer.detecting)

    def end_everything(self) -> None:
        """For a shutdown. Open spans end now, and say that their true end is not known."""
        if self._is_interrupted():
            self.renew_lock()  # a signal handler is shutting us down, and may never return to the holder
        with self.locked() as has_lock:
            if has_lock:
                self._read(len(self.tracer.log))
                for span in self.open_spans:
                    if span.template.kind == Kind.RANK:
                        span.finish()
                    else:
                        span.annotate(names.TIMING, names.Timing.LAUNCH_ONLY)
                        span.finish_at(monotonic_ns())  # its device may be another thread's, or gone
                self.tracer.log.extend([LoopEvent(events.END, None, loop) for loop in self.loops])

    def step_numbering(self, loop: Loop | None) -> tuple[int, int, int, int] | None:
        """What turns a count of updates into a step's number, as `status_file.Slots` describes."""
        with self.locked() as has_lock:
            updates = self.tracer.updates
            if has_lock:
                self._read(len(self.tracer.log))
            traces = self.loops.get(loop) if loop else None
            if not has_lock or traces is None or updates != self.tracer.updates:
                return None
            so_far, per_step = traces.detector.updates_in_steps
            return traces.next_number, updates + 1 + per_step - so_far, per_step, not self.tracer.detecting

    def pin(self, span: LiveSpan) -> None:
        """Place a span now, by a guess if need be. The caller holds the lock."""
        while span.trace is None and (found := self.undecided_ancestor(span)):
            found[0].pin(found[1])

    def undecided_ancestor(self, span: LiveSpan) -> tuple[LoopTraces, LoopEvent] | None:
        """The event whose ruling the span waits for. The caller holds the lock."""
        for traces in self.loops.values():
            if event := traces.event_awaited_by(span):
                return traces, event
        return None

    def keep(self, span: LiveSpan, reason: str) -> None:
        """Place a span whose trace must be exported whatever sampling says. The caller holds the lock."""
        if trace := self.placer.trace_of(span.parent):
            trace.kept, trace.dropped = trace.kept or reason, False
        self.placer.place(span)
        if span.trace is not None:
            span.trace.kept = span.trace.kept or reason

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Gives False if the lock was not free in time, or this thread was interrupted while holding it."""
        has_lock = not self._is_interrupted() and self._lock.acquire(timeout=_LOCK_DEADLINE_S)
        try:
            yield has_lock
        finally:
            if has_lock:
                self._lock.release()

    def when_up_to_date(self, question: Callable[..., object], *arguments: object) -> object:
        """Read the whole log, then ask under the lock. None for a signal handler that interrupted us."""
        if self._is_interrupted():
            return None
        with self._lock:
            self._read(len(self.tracer.log))
            self._was_cut_short = True
            answer = question(*arguments)
            self._was_cut_short = False
            return answer

    def _is_interrupted(self) -> bool:
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def _read_in_pieces(self, pacer: Pacer) -> bool:
        for _ in range(0, len(self.tracer.log), _PIECE):
            with self.locked() as has_lock:
                if not has_lock:
                    return False
                self._read(_PIECE)
            pacer.maybe_yield()
        return True

    def _read(self, count: int) -> None:
        if self._was_cut_short:
            self._start_afresh()
        log, place, spans = self.tracer.log, self.placer.place, []
        self._was_cut_short = True
        while count and log:
            entry, count = log.popleft(), count - 1
            if isinstance(entry, LiveSpan):
                place(entry)
                spans.append(entry)
            else:
                self._route(entry)
                if entry.span is not None:
                    spans.append(entry.span)
        self._was_cut_short = False
        self.open_spans += [span for span in spans if not span.end_ns]
        self._note_progress(spans)

    def _start_afresh(self) -> None:
        """Ctrl-C may have left a ruling half carried out. That costs only the steps in progress."""
        abandoned, self.loops = self.loops, {}
        for traces in abandoned.values():
            traces.abandon()
        self.placer.waiting = 0

    def _route(self, event: LoopEvent) -> None:
        loop, span, kind = event.loop, event.span, event.kind
        assert loop is not None
        traces = self.loops.get(loop)
        if traces is None:
            traces = self.loops[loop] = LoopTraces(loop, self.tracer, self.placer, self.ids, self._numbers)
        if span is not None:
            current = event.current
            if type(current) is StandIn:
                current = current.displaced
            parent = None if current is None else parent_from(current)
            if isinstance(parent, LiveSpan) and parent.start_ns > span.start_ns:
                parent = None  # `use_span` made it current before it began
            span.parent = event.current = parent
            if kind == events.COLLECTION:
                if not self._is_busy(traces, span.start_ns):
                    span.discarded = parent is None  # outside all our spans it is not worth a trace
                    self.placer.place(span)
                    return
                span.parent = event.current = None
            elif parent is not None:
                event.caller = self._caller(parent)
            if len(self.loops) > 1 and self._route_to_other_loop(traces, event, span):
                return
            if kind == events.MARK:
                self._is_marking = True
            elif self._is_marking and kind in events.TRAINING_KINDS:
                event.kind = events.UNMARKED
        traces.feed(event)

    def _route_to_other_loop(self, own: LoopTraces, event: LoopEvent, span: LiveSpan) -> bool:
        """Deal with a thread that has no loop of its own, and only does a part of another's."""
        detector = own.detector
        if detector.has_stepped or own.loop.is_handler or (detector.undecided and detector.undecided.calls):
            return False
        others = [traces for traces in self.loops.values() if traces is not own]
        if event.kind == events.FETCH and not own.loop.is_on_main_thread:
            if any(other.detector.is_training for other in others):
                span.discarded = True  # it reads ahead, and the step does not wait for these fetches
                self.placer.place(span)
                return True
        elif event.kind == events.BACKWARD and detector.undecided is None:
            for other in others:
                if (marked := other.marked) and not 0 < marked.end_ns < span.start_ns:
                    self.placer.place_under(span, marked)
                    return True
                if other.detector.awaits_backward:
                    other.feed(event)
                    return True
        return False

    def _caller(self, parent: LiveSpan | SpanContext) -> Caller | None:
        trace = self.placer.trace_of(parent)
        if trace is None:
            return Caller(parent.trace_id, True) if isinstance(parent, SpanContext) else Caller(parent, False)
        if trace.kind is not None:
            return None
        remote = trace.remote_parent
        return Caller(trace, False) if remote is None else Caller(remote.trace_id, True)

    @staticmethod
    def _is_busy(traces: LoopTraces, now: int) -> bool:
        last = traces.last_phase
        is_recent = last is not None and now - (last.end_ns or now) < _IDLE_NS
        return traces.detector.is_mid_training or (traces.detector.is_training and is_recent)

    def _note_progress(self, spans: list[LiveSpan]) -> None:
        for span in reversed(spans):
            if span.end_ns and _is_progress(span):
                self.last_progress = max(self.last_progress, min(span.end_ns, monotonic_ns()))
                return

    def _warn_of_unreadable_loops(self) -> None:
        if self.tracer.detecting and any(
            traces.detector.is_unreadable for traces in list(self.loops.values())
        ):
            warn_once(
                "backward ran but no optimizer did, so this loop's steps cannot be told apart; "
                "put `with otel_torch.step():` round each one"
            )


def _is_progress(span: LiveSpan) -> bool:
    """Not what goes on while training is stuck: a housekeeping thread's spans, collections, stalls."""
    template = span.template
    if template.kind in (Kind.USER, Kind.OP):
        return span.trace is None or span.trace.kind is not None
    return template.kind != Kind.STALL and template.attributes.get(names.PAUSE_CAUSE) != names.Cause.GC
