"""The loop of one remote call's handler, which lasts as long as that call.

Most handlers do a part of their caller's step, such as a parameter server's update, and their phases belong
under the server span. One that trains again after an update of its own runs a training loop. From then on it
is a loop like any other, and its first iteration becomes a step too, unless its ids have been handed out.
"""

from __future__ import annotations

from time import monotonic_ns

from otel_torch._finished import Attributes
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.passes import Passes
from otel_torch._tracing.pending import Pending
from otel_torch._tracing.records import Instant, Parent, Trace
from otel_torch._tracing.tracer import Tracer, this_thread


class _Everything(set[int]):
    def __contains__(self, item: object) -> bool:
        return True


class _PassesOfCall(Passes):
    attributes: Attributes | None = None

    def _new(self, kind: str, at: Instant) -> Trace:
        trace = super()._new(kind, at)
        trace.attributes = self.attributes
        return trace


class HandlerLoop(Loop):
    _is_training_loop = False
    # The first iteration, once something has followed its update.
    _first: Pending | None = None
    # Somebody needed its ids, so it stays under the server span.
    _first_stays = False
    # What was pending when somebody last needed ids.
    _pinned: Pending | None = None

    def __init__(self, tracer: Tracer, attributes: Attributes | None) -> None:
        super().__init__(tracer)
        self.passes = passes = _PassesOfCall(tracer)
        passes.attributes = attributes
        # It has work of its own: its fetches are not read ahead for another loop, nor is its backward lent.
        self._begin((monotonic_ns(), None)).called = True
        # Each update is real, and an optimizer's count says nothing of this process's steps.
        self.initialised = _Everything()

    def fetch(self, at: Instant, iterator: object | None) -> Parent:
        self._end_first()
        return super().fetch(at, iterator)

    def call(self, at: Instant, trains: bool, evaluates: bool) -> Parent:
        self._end_first()
        if trains and self._first is not None:
            self._start_stepping(self._first)
        return super().call(at, trains, evaluates)

    def update(self, at: Instant, optimizer: int) -> Parent:
        if self._first is not None and self.pending is not None and self.pending.fetches:
            self._start_stepping(self._first)  # the model runs in the optimizer's closure
        if self._is_training_loop:
            return super().update(at, optimizer)
        pending = self.pending or self._begin(at)
        if (pending.backwards or pending.fetches) and self.tracer.steps.detecting:
            self._updated.add(optimizer)
        return self._parent(at, becomes_current=False)

    def open_step(self, pending: Pending, number: int | None) -> Trace:
        self.enlist()
        return super().open_step(pending, number)

    def guess(self) -> Trace | None:
        if self._is_training_loop:
            return super().guess()
        self._pinned = self.pending
        return None

    def enlist(self) -> None:
        """It has shown itself to be a training loop."""
        if not self._is_training_loop:
            self._is_training_loop = True
            self.tracer.loops = [*self.tracer.loops, self]

    def close(self) -> None:
        """The handler has returned."""
        with self.tracer.lock:
            if self._first is not None:
                self._first.settle(None)
            if self._is_training_loop:
                self.rest(final=True)
                self.tracer.loops = [loop for loop in self.tracer.loops if loop is not self]
            elif self.pending is not None:
                self._decide(self.pending, None)

    def _end_first(self) -> None:
        if self._updated and not self._is_training_loop and self._first is None:
            self._first, self.pending = self.pending, None
            self._first_stays = self._pinned is self._first

    def _start_stepping(self, first: Pending) -> None:
        following, updated, self._first = self.pending, self._updated, None
        if self._first_stays or any(stretch.settled for stretch in first.stretches):
            first.settle(None)
            self.tracer.steps.assign_next(Trace())  # so that later steps have their true numbers
            self.enlist()
        else:
            self.open_step(first, None)
        self.pending, self._updated, self.stepped = following, updated, True
        if following is not None and following.fetches:
            self.passes.close(following.at)


class Visit:
    """Lends this thread to a handler or a callback, and then leaves it as it was."""

    def __init__(self, tracer: Tracer, attributes: Attributes | None, uses_device: bool) -> None:
        self._tracer, self._attributes = tracer, attributes
        self._loop: HandlerLoop | None = None
        thread = this_thread
        self._before = thread.loop, thread.visit, thread.uses_device
        thread.loop, thread.visit, thread.uses_device = None, self, uses_device

    def loop(self) -> HandlerLoop:
        """Made when it is first asked for, since most handlers have no phase."""
        self._loop = self._loop or HandlerLoop(self._tracer, self._attributes)
        return self._loop

    def end(self) -> None:
        this_thread.loop, this_thread.visit, this_thread.uses_device = self._before
        if self._loop is not None:
            self._loop.close()
