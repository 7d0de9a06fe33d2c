"""Finds the steps and evaluation passes in what one thread does.

The thread reports each fetch, module call, backward and update as it begins, and is told the parent for
its span. What it does is `pending` until an update shows it to be a step, or a fetch an evaluation.
Callers hold the tracer's lock, because other threads ask for `guess`. Only `carry_on` needs none.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any

from opentelemetry.trace import Span, SpanContext

from otel_torch._faults import warn_once
from otel_torch._tracing.context import SPAN_KEY, get_context, value_in
from otel_torch._tracing.passes import Passes
from otel_torch._tracing.pending import Pending
from otel_torch._tracing.records import Instant, Parent, Record, Trace
from otel_torch._tracing.scope import Scope, make_current
from otel_torch._tracing.stretch import Stretch, beneath, lies_in, parent_from, stretch_above
from otel_torch._tracing.stretch_span import StretchSpan
from otel_torch._tracing.tracer import Tracer, this_thread

# More backward passes than anyone accumulates.
_BACKWARDS_WITHOUT_UPDATE = 2048


class Loop:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.thread = threading.current_thread()
        self._life = weakref.ref(this_thread.life)
        self.passes = Passes(tracer)
        self.pending: Pending | None = None
        # Phases in progress. Nothing inside one begins or ends a step.
        self.depth = 0
        self.outermost: Scope | None = None
        # Inside a module call or a fetch, where a module call is no phase.
        self.nested = False
        # In a CUDA graph's capture, where automatic spans would be of launches that no device ran.
        self.paused = False
        # Inside `step()`, where the user does.
        self.by_hand = False
        # Its last step was marked, under no other span, and nothing has happened since.
        self.only_marked = False
        self.stepped = False
        # The update in progress, and the optimizers whose first call only created their state.
        self.update_span: Scope | None = None
        self.initialised: set[int] = set()
        # An optimizer has run outside every phase; one has run inside the phase in progress.
        self.updates_in_the_open = False
        self.updated_inside = False

        # The optimizers that have updated in the open step, and in the one before.
        self._updated: set[int] = set()
        self._updated_before: set[int] = set()
        # The open step began with a fetch, so the next fetch will end it.
        self._fed = False
        # Every step so far began by running a model in eval() mode: that is its rollout, or a teacher.
        self._rolls_out = True
        self._iterator: weakref.ref[Any] | None = None
        self._eval_iterator: weakref.ref[Any] | None = None
        self._step_iterator: weakref.ref[Any] | None = None
        self._last_was_fetch = False
        # The loader has ended, but one that reads ahead does so before its last batch has run.
        self._batch_may_remain = False
        self._between: deque[Stretch] = deque(maxlen=1024)
        # The span that was open around the last step.
        self._caller: Span | None = None

    @property
    def is_alive(self) -> bool:
        return self._life() is not None

    @property
    def expects_step(self) -> bool:
        return self.stepped or (self.pending is not None and self.pending.trains)

    @property
    def awaits_backward(self) -> bool:
        return self.pending is not None and self.pending.trains and self.pending.called

    @property
    def under_way(self) -> bool:
        """Whether the thread is surely in the middle of training, and not done or idle."""
        if self.depth or self.by_hand or (self.stepped and self.awaits_backward):
            return True
        in_loader = self._iterator is not None and self._iterator() is not None
        return self.stepped and in_loader and (self.pending is not None or self.passes.step is not None)

    def place_pause(self) -> Parent:
        """The parent for a pause at this point. Any thread may ask, without the lock."""
        pending, trace = self.pending, self.passes.open
        if pending is not None and pending.stretches and self.expects_step:
            return pending.stretches[-1]
        if trace is not None:
            return trace.top
        if not (self.stepped and self.tracer.steps.detecting):
            return None
        # Between two epochs it lies in the time of a trace that has yet to begin.
        stretch = Stretch(self, None, None)
        self._between.append(stretch)
        return stretch

    def lend(self, at: Instant) -> Parent:
        """The parent for a backward that another thread runs for this loop."""
        if self.pending is None:
            return step.top if (step := self.passes.step) else None
        self.pending.backwards += 1
        stretch = Stretch(self, None, at)
        self.pending.add(stretch)
        return stretch

    def fetch(self, at: Instant, iterator: object | None) -> Parent:
        pending = self.pending
        if pending is not None:
            if pending.only_evaluated and (self.stepped or pending.fetches):
                self._is_evaluation(pending)
            elif self.passes.step is not None:
                if self._fed or not pending.trains:
                    self._decide(pending, self.passes.step)
                else:
                    self.passes.close(pending.at)
            elif not self.stepped and not pending.backwards and self._starts_anew(iterator):
                # A look at one batch, or a trial forward, before the loop proper.
                self._decide(pending, None)
        if self.passes.step is not None:
            self.passes.close(at)
        if iterator is None:
            self._iterator = None
        elif self._iterator is None or self._iterator() is not iterator:
            self._iterator = weakref.ref(iterator, self._left_loader)
        self._last_was_fetch = True
        pending = self.pending or self._begin(at)
        pending.fetches += 1
        return self._parent(at, becomes_current=self.tracer.steps.detecting)

    def exhausted(self) -> None:
        """The fetch found no batch. What follows is not yet part of any step."""
        pending = self.pending
        if pending is not None:
            pending.fetches -= 1
            if not (pending.fetches or pending.called or pending.trains):
                self._decide(pending, self.passes.evaluation)
                if self.passes.evaluation is not None:
                    self.passes.evaluation.current = False
        self._batch_may_remain = True

    def call(self, at: Instant, trains: bool, evaluates: bool) -> Parent:
        """An outermost module call, or whatever stands for one."""
        self._last_was_fetch = False
        if self.stepped and (pending := self.pending) is not None and pending.trains:
            pending.called = True
            return self._parent(at, self.tracer.steps.detecting)
        if self.passes.evaluation is not None and self.pending is None and not trains:
            evaluates = True  # its loss, or a metric
        if evaluates and self.stepped and self.pending is None and (request := self._request()):
            return request
        pending = self._train(at) if trains else self.pending or self._begin(at)
        pending.called = True
        pending.evaluated |= evaluates
        if not trains and pending.only_evaluated and self._is_plainly_evaluation(pending):
            self._is_evaluation(pending)
        parent = self._parent(at, self.tracer.steps.detecting and (self.stepped or pending.trains))
        if not self.stepped and not evaluates and (stretch := stretch_above(parent)):
            stretch.only_evaluated = False
        return parent

    def carry_on(self, current: object, trains: bool, is_backward: bool) -> Stretch | None:
        """A short cut for `call` and `backward` in the middle of a step, where they decide nothing."""
        pending = self.pending
        if pending is None or not self.stepped or not pending.stretches:
            return None
        stretch = pending.stretches[-1]
        if stretch is not current or stretch.settled:
            return None
        if not pending.trains and (not trains or pending.evaluated or self.passes.evaluation is not None):
            return None
        if is_backward:
            self._count_backward(pending, self._last_was_fetch and pending.called)
        pending.trains = pending.called = True
        self._last_was_fetch = False
        return stretch

    def backward(self, at: Instant) -> Parent:
        ahead = self._last_was_fetch and self.pending is not None and self.pending.called
        parent = self.call(at, trains=True, evaluates=False)
        assert self.pending is not None
        self._count_backward(self.pending, ahead)
        return parent

    def update(self, at: Instant, optimizer: int) -> Parent:
        """An optimizer's call. The same one twice is two steps; two different ones share a step."""
        if not self.tracer.steps.detecting:
            return parent_from(value_in(get_context(), SPAN_KEY))
        step = self.passes.step
        if step is None or optimizer in self._updated:
            pending = self.pending
            if pending is None or not pending.trains:
                pending = self._train(at)
            if step is not None:
                self.passes.close(pending.at)
            self.open_step(pending, None)
        elif self.pending is not None:
            self._decide(self.pending, step)
        self._updated.add(optimizer)
        return self._parent(at, becomes_current=True)

    def open_step(self, pending: Pending, number: int | None) -> Trace:
        if not self.stepped:
            self._trim_first_step(pending)
        self._caller = pending.displaced
        step = self.passes.open_step(pending.at, number, pending.caller())
        step.batch_shape = pending.batch_shape
        self._decide(pending, step)
        self.stepped, self._batch_may_remain = True, False
        self._fed = pending.fetches > 0 and not pending.fetched_ahead
        self._step_iterator = self._iterator
        self._rolls_out &= pending.rolled_out
        self._updated_before, self._updated = self._updated, set()
        return step

    def guess(self) -> Trace | None:
        """Where what is pending most likely belongs. None is outside every step."""
        pending = self.pending
        if pending is None or not self.tracer.steps.detecting or not self.expects_step:
            return None
        if self.passes.step is not None and self._fed:
            return self.passes.step
        if self.passes.evaluation is not None and (pending.evaluated or self._on_eval_iterator()):
            return self.passes.evaluation
        return self.passes.next_step(pending.at)

    def rest(self, final: bool) -> None:
        """Close what is over, for a flush. With `final` nothing more is coming."""
        pending = self.pending
        if not final and self.passes.step is not None and self._updated < self._updated_before:
            return  # it has had only some of its updates
        if pending is not None:
            if pending.failed and pending.trains and self.tracer.steps.detecting:
                self.passes.close(pending.at)
                self.open_step(pending, None)
            elif pending.only_evaluated and (self.stepped or pending.fetches):
                self._is_evaluation(pending)
            elif self.passes.step is not None and not pending.trains:
                self._decide(pending, self.passes.step)
            elif final:
                self.passes.close(pending.at)
                if pending.backwards and not self.stepped:
                    self._say_unreadable()
                self._decide(pending, self.guess() if self.stepped and pending.trains else None)
            elif not self.stepped and not pending.backwards:
                self._decide(pending, None)
        self.passes.close(self.pending.at if self.pending else None)
        if final:
            self.passes.close_upcoming()

    def before_step_by_hand(self, at: Instant) -> Pending:
        """End what came before, but for the batch that was just fetched."""
        pending = self.pending
        if pending is not None:
            if pending.only_evaluated and (self.stepped or pending.fetches):
                self._is_evaluation(pending)
            elif pending.trains or not pending.fetches:
                self._decide(pending, self.passes.step)
        pending = self.pending or Pending(at)
        self.passes.close(pending.at)
        return pending

    def _count_backward(self, pending: Pending, fetched_ahead: bool) -> None:
        if fetched_ahead:
            pending.fetched_ahead = True
        pending.backwards += 1
        if pending.backwards == _BACKWARDS_WITHOUT_UPDATE:
            self._say_unreadable()

    def _left_loader(self, iterator: weakref.ref[Any]) -> None:
        """The iterator that fed the last step has been freed, as by a `break`. That ends the step too."""
        if iterator is not self._step_iterator or this_thread.loop is not self or self.depth or self.by_hand:
            return
        if self.tracer.is_mid_decision():
            return
        with self.tracer.lock:
            pending = self.pending
            if pending is None:
                self.passes.close(None)
            elif pending.fetches == 1 and not (pending.called or self._batch_may_remain):
                self._decide(pending, None)

    def _trim_first_step(self, pending: Pending) -> None:
        """It begins with the first of its spans that is still undecided and was not for another caller."""
        if not pending.fetches:
            pending.displaced = beneath(value_in(get_context(), SPAN_KEY))
            for stretch in pending.stretches:
                if stretch.only_evaluated and stretch.caller() != pending.caller():
                    stretch.settle(None)
        if pending.stretches and self.passes.upcoming is None:
            starts = (stretch.at for stretch in pending.stretches if stretch.at is not None)
            pending.at = next(starts, None) or self.tracer.now()

    def _begin(self, at: Instant) -> Pending:
        if self.passes.step is not None and not self._fed and self._updated == self._updated_before:
            self.passes.close(at)
        pending = self.pending = Pending(at)
        self.only_marked = False
        while self._between:
            pending.add(self._between.popleft())
        return pending

    def _train(self, at: Instant) -> Pending:
        pending = self.pending or self._begin(at)
        if not pending.trains:
            if pending.evaluated and pending.fetches and self._on_eval_iterator():
                self._is_evaluation(pending)
                pending = self._begin(at)
            pending.rolled_out = pending.evaluated and not pending.fetches
            pending.trains = True
            if self.passes.evaluation is not None:
                self.passes.close(pending.at)
        return pending

    def _is_plainly_evaluation(self, pending: Pending) -> bool:
        """Whether a model run in eval() mode cannot be a teacher, a rollout or a GAN's generator."""
        if pending.fetches:
            return False
        if self.passes.evaluation is not None:
            return True
        if self._batch_may_remain or (self.passes.step is not None and self._fed):
            return False
        return self.stepped and not self._rolls_out

    def _is_evaluation(self, pending: Pending) -> None:
        caller = pending.caller()
        if pending.fetches:
            self._eval_iterator = self._iterator
        if not self.stepped and caller is not None:
            self._decide(pending, None)  # pure inference nests under its caller
            return
        if self.passes.evaluation is None:
            self.passes.close(pending.at)
        self._decide(pending, self.passes.open_evaluation(pending.at, caller))

    def _decide(self, pending: Pending, trace: Trace | None) -> None:
        pending.settle(trace)
        self.pending = None

    def _parent(self, at: Instant, becomes_current: bool) -> Parent:
        """The current span if it lies where the loop now is, else a new stretch there."""
        context = get_context()
        current = value_in(context, SPAN_KEY)
        pending, trace = self.pending, self.passes.step or self.passes.evaluation
        if isinstance(current, Stretch) and self._goes_on(current):
            return current
        parent = None if current is None else parent_from(current)
        if pending is None:
            if trace is None or lies_in(parent, trace):
                return parent
        elif parent is not None and self._goes_with(parent, pending):
            return parent

        stretch = StretchSpan(self, current, at)
        if pending is None:
            stretch.settle(trace)
        else:
            pending.add(stretch)
        if becomes_current:
            make_current(stretch, context)
        return stretch

    def _goes_on(self, stretch: Stretch) -> bool:
        if stretch.pending is not self.pending:
            return False
        step = self.passes.step
        return not stretch.settled or (self.pending is None and step is not None and stretch.trace is step)

    def _goes_with(self, parent: Parent, pending: Pending) -> bool:
        if above := stretch_above(parent):
            return above.pending is pending and above.live
        # The application's span, begun with the trace's id.
        likely = self.passes.upcoming or self.passes.open
        return likely is not None and lies_in(parent, likely) and likely is self.guess()

    def _request(self) -> Parent:
        """The current span, if training is over and it lies in a trace that the application began since."""
        parent = above = parent_from(value_in(get_context(), SPAN_KEY))
        while type(above) is Record:
            above = above.parent
        if self.passes.step is not None or not isinstance(above, SpanContext):
            return None
        is_ours = self.passes.evaluation is not None and lies_in(above, self.passes.evaluation)
        caller = parent_from(self._caller)
        is_trainings = isinstance(caller, SpanContext) and caller.trace_id == above.trace_id
        return None if is_ours or is_trainings else parent

    def _starts_anew(self, iterator: object | None) -> bool:
        return iterator is not None and (self._iterator is None or self._iterator() is None)

    def _on_eval_iterator(self) -> bool:
        return self._iterator is not None and self._iterator is self._eval_iterator

    def _say_unreadable(self) -> None:
        if self.tracer.steps.detecting:
            warn_once(
                "backward ran but no optimizer did, so this loop's steps cannot be told apart; "
                "put `with otel_torch.step():` round each one"
            )
