"""Carries out the detector's rulings for one loop: opens and closes its rank spans, and places its spans.

Each step or evaluation begins where the last one ended. The log reader's lock guards all of it.
"""

from __future__ import annotations

import itertools
from collections import deque

from opentelemetry.trace import SpanContext

from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common.names import Kind
from otel_torch._common.spans import Link
from otel_torch._recording import events
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.live_span import LiveSpan, Parent, Trace
from otel_torch._recording.loop import Loop
from otel_torch._recording.otel_span import RANK, OtelSpan
from otel_torch._recording.phases import MOMENT
from otel_torch._recording.tracer import Tracer
from otel_torch._steps import rulings
from otel_torch._steps.detector import StepDetector
from otel_torch._steps.epochs import Epochs
from otel_torch._steps.handlers import HandlerDetector
from otel_torch._steps.ids import TraceIds
from otel_torch._steps.numbering import StepNumbers
from otel_torch._steps.placing import SpanPlacer
from otel_torch._steps.rulings import Close, Place
from otel_torch._steps.values import ValuePlacer

# A moment on the host's clock and on the device's.
_Instant = tuple[int, CudaTimestamp | None]
_GO_WITH_THE_LOOP = (events.SPAN, events.PAUSE, events.COLLECTION)


class LoopTraces:
    def __init__(
        self, loop: Loop, tracer: Tracer, placer: SpanPlacer, ids: TraceIds, numbers: StepNumbers
    ) -> None:
        self.loop = loop
        self.detector = HandlerDetector() if loop.is_handler else StepDetector()
        self.epochs = Epochs()
        self._tracer, self._placer, self._ids, self._numbers = tracer, placer, ids, numbers
        # The events that await a ruling, less the `_forgotten` first ones, which were placed by a guess.
        self.unruled: deque[LoopEvent] = deque()
        self._forgotten = 0
        # Pauses that go into the trace that begins next.
        self.for_next_trace: list[LoopEvent] = []
        self.last_phase: LiveSpan | None = None
        self._values = ValuePlacer()
        # Rank spans: of the open trace, of the latest marked step, and of a step whose ids were needed early.
        self._open: OtelSpan | None = None
        self.marked: LiveSpan | None = None
        self._guessed_step: OtelSpan | None = None
        self._resume_at: _Instant | None = None
        # Ids of a handler's first iteration have been handed out under its server span.
        self.skips_first_step = False

    def feed(self, event: LoopEvent) -> None:
        self.unruled.append(event)
        self.epochs.feed(event)
        for ruling in self.detector.feed(event):
            if type(ruling) is Place:
                self._place(ruling)
            elif type(ruling) is Close:
                self._close(ruling.before)
            else:
                self._number(*ruling)
        kind = event.kind
        if event.span is not None:
            if kind not in _GO_WITH_THE_LOOP and event.span.template is not MOMENT:
                self.last_phase = event.span
        elif kind == events.END:
            self._end()
        elif kind == events.IDLE:
            self._resume_at = None

    def guess(self, expect_training: bool = False) -> OtelSpan | None:
        """The rank span that undecided events most likely belong under. None is outside every step."""
        where = self.detector.guess()
        if where == rulings.OPEN:
            return self._open
        if not (self._tracer.detecting and (where == rulings.NEW_STEP or expect_training)):
            return None
        # A thread that only runs a model beside the training loop must not take one of that loop's numbers.
        if self._guessed_step is None and (self.detector.has_trained or self._numbers.last_key is None):
            self._guessed_step = self._new_step()
        return self._guessed_step

    @property
    def next_number(self) -> int:
        """That of the step that begins next."""
        trace = self._guessed_step and self._guessed_step.trace
        return trace.number if trace and trace.number is not None else self._numbers.next

    def pin(self, event: LoopEvent, expect_training: bool = False) -> None:
        """Place an event's span by the best guess, because it cannot wait. No ruling changes."""
        if event.span is not None and (above := self.event_awaited_by(event.span.parent)):
            self.pin(above, expect_training)
        root = None if event in self.for_next_trace else self.guess(expect_training)
        self._put(event, root)
        if root is not None:
            root.exposed = True
        elif self.loop.is_handler and not self.detector.has_stepped:
            self.skips_first_step = True

    def event_awaited_by(self, span: Parent) -> LoopEvent | None:
        """The event of this loop whose ruling a span waits for: its own, or an ancestor's."""
        while isinstance(span, LiveSpan) and span.trace is None:
            if not span.span_id:
                waiting = itertools.chain(reversed(self.unruled), self.for_next_trace)
                return next((event for event in waiting if event.span is span), None)
            span = span.parent
        return None

    def forget_pinned(self) -> None:
        """Keeps memory flat in a loop that never decides, such as a server's."""
        unruled = self.unruled
        while unruled and (unruled[0].span is None or unruled[0].span.span_id):
            if (event := unruled.popleft()).kind == events.VALUES:
                self._put(event, self.guess())
            self._forgotten += 1
        self.for_next_trace = [
            event for event in self.for_next_trace if event.span and not event.span.span_id
        ]

    def abandon(self) -> None:
        """Send what there is, without asking the detector."""
        for event in self.unruled:
            if event.span is not None and event.kind == events.MARK and not event.span.span_id:
                event.span.discarded = True
            self._put(event, None)
        self._close(None)
        self._end()

    def _place(self, ruling: Place) -> None:
        where, count, first = ruling
        forgotten = min(count, self._forgotten)
        self._forgotten -= forgotten
        placed = [self.unruled.popleft() for _ in range(count - forgotten)]
        root: LiveSpan | None = None
        if first.kind == events.VALUES:
            self._put_values(first, self._open, is_between_steps=not self.detector.has_loader)
            return
        if where == rulings.OPEN:
            root = self._open
        elif where == rulings.NEXT and self._tracer.detecting:
            self.for_next_trace += placed
            return
        elif where == rulings.NOWHERE and first.span is not None:
            first.span.discarded = not first.span.exposed
        elif where not in (rulings.OUTSIDE, rulings.NEXT):
            root = self._begin(where, first, placed[-1] if placed else first)
            placed, self.for_next_trace = self.for_next_trace + placed, []
        for event in placed:
            self._put(event, root)

    def _put(self, event: LoopEvent, root: LiveSpan | None) -> None:
        span = event.span
        if span is None:
            if event.kind == events.VALUES:
                self._put_values(event, root, is_between_steps=False)
            elif root is not None and event.kind == events.CRASH:
                event.subject(root)
        elif not span.span_id:
            # A context that was copied to another thread stays with the step in which it was copied.
            copied_after = event.subject if event.kind == events.SPAN else None
            if root is not None and (copied_after is None or copied_after.trace is root.trace):
                self._placer.place_under(span, root)
            else:
                self._placer.place(span)

    def _put_values(self, event: LoopEvent, root: LiveSpan | None, is_between_steps: bool) -> None:
        readings, marked = event.subject
        root = marked or root
        self._values.place(readings, root.trace if root else None, is_between_steps and marked is None)

    def _begin(self, where: str, first: LoopEvent, last: LoopEvent) -> LiveSpan | None:
        assert first.span is not None
        start, caller = (first.span.start_ns, first.span.start_mark), first.current
        root: LiveSpan
        if where == rulings.MARKED_STEP:
            root = self._begin_marked(last)
        elif self.skips_first_step and where == rulings.NEW_STEP:
            self.skips_first_step = False
            self._new_step()  # so that later steps have their true numbers
            return None
        else:
            start = self._resume_at or start
            root = self._open = self._begin_detected(where)
        trace = root.trace
        assert trace is not None
        trace.start_ns, root.start_ns, root.start_mark = start[0], *start
        if trace.kind == Kind.STEP:
            self._numbers.last_key = trace.key
            self._values.begin_step(trace)
        if caller is not None:
            self._link(root, caller)
        return root

    def _begin_detected(self, where: str) -> OtelSpan:
        if where == rulings.NEW_EVAL:
            root, trace = self._new_root(Kind.EVAL)
            self._numbers.assign_evaluation(trace)
            return root
        root, self._guessed_step = self._guessed_step or self._new_step(), None
        if where == rulings.NEW_OTHER:
            _as_other(root)
        return root

    def _begin_marked(self, event: LoopEvent) -> LiveSpan:
        root, number = event.span, event.subject
        assert root is not None
        upcoming, self._guessed_step, self._resume_at = self._guessed_step, None, None
        if upcoming is not None and upcoming.trace is not None and (upcoming.exposed or number is None):
            trace = upcoming.trace
            if number is not None:
                self._numbers.renumber(trace, number, by_hand=True)
        else:
            trace = self._new_trace(Kind.STEP)
            self._numbers.assign_next(trace) if number is None else self._numbers.assign(trace, number)
        self._placer.make_local_root(root, trace)
        self._placer.put(root, trace)
        self.marked = root
        return root

    def _close(self, before: LoopEvent | None) -> None:
        root, self._open = self._open, None
        if root is not None:
            self._finish(root, None if before is None else before.span)

    def _finish(self, root: LiveSpan, following: LiveSpan | None) -> None:
        assert root.trace is not None
        last = self.last_phase
        if following is not None:
            end = following.start_ns, following.start_mark
        else:
            root.trace.ends_with_children = True
            if last is not None and last.discarded:
                end = last.start_ns, last.start_mark  # the fetch that found the loader empty
            elif last is not None and last.end_ns > root.start_ns:
                end = last.end_ns, last.end_mark
            else:
                end = root.start_ns, root.start_mark
        self._resume_at = end
        root.end_mark, root.end_ns = end[1], end[0]
        self._placer.put(root, root.trace)

    def _end(self) -> None:
        for event in self.for_next_trace:
            self._put(event, None)
        self.for_next_trace = []
        # No update came, so it was no step. It is sent only if something lies under it.
        if (root := self._guessed_step) is not None and root.exposed:
            self._guessed_step = None
            self._finish(_as_other(root), None)

    def _number(self, event: LoopEvent, may_be_for_open_step: bool) -> None:
        number, by_hand, inside = event.subject
        if self._numbers.any_by_hand and not by_hand:
            return
        step = None if self._open is None or not may_be_for_open_step else self._open.trace
        if inside is not None and inside.trace is not None and inside.trace.kind == Kind.STEP:
            step = inside.trace
        elif step is not None:
            if by_hand and step.number == number:
                return
            # A step that has its number and its update is over, though nothing has shown that yet.
            if step.numbered_by_hand or not by_hand:
                step = None
        if step is None and self._guessed_step is not None:
            step = self._guessed_step.trace
        self._numbers.renumber(step, number, by_hand)

    def _link(self, root: LiveSpan, caller: Parent) -> None:
        """As a parent, a span that was open when the trace began would fold the whole run into one trace."""
        trace = self._placer.trace_of(caller)
        if trace is root.trace:
            return
        if isinstance(caller, SpanContext):
            root.links = [*root.links, Link(caller.trace_id, caller.span_id, {})]
        elif caller is not None and trace is not None:
            caller.exposed = True
            root.links = [*root.links, Link(self._ids.trace_id(trace), caller.span_id, {})]

    def _new_step(self) -> OtelSpan:
        root, trace = self._new_root(Kind.STEP)
        self._numbers.assign_next(trace)
        return root

    def _new_root(self, kind: str) -> tuple[OtelSpan, Trace]:
        """It starts where the undecided events do. A ruling corrects that."""
        root, trace = OtelSpan(self._tracer, RANK), self._new_trace(kind)
        held = self.detector.undecided
        first = (held and held.first.span) or self.last_phase
        if start := self._resume_at or (first and (first.start_ns, first.start_mark)):
            trace.start_ns, root.start_ns, root.start_mark = start[0], *start
        self._placer.make_local_root(root, trace)
        return root, trace

    def _new_trace(self, kind: str) -> Trace:
        trace = Trace(Kind.RANK, 0)
        trace.kind, trace.attributes = kind, self.loop.attributes
        return trace


def _as_other(root: OtelSpan) -> OtelSpan:
    assert root.trace is not None
    root.trace.kind, root.trace.number = Kind.OTHER, None
    return root
