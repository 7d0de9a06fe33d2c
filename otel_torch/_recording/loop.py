"""One thread's own state: the phases that it is inside. Only that thread writes it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from opentelemetry.context import Context

from otel_torch._common.spans import Attributes
from otel_torch._common.step_values import Reading
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.position import UNFOLLOWED


class Loop:
    """A sequence of events in which steps are looked for: one thread's, or one remote call's handler's."""

    # The `Tracer` that its phases last went to.
    tracer: object = None
    # Inside a module call or a fetch, where a module call is no phase.
    nested = False
    # The rank span of the `step()` block that the thread is inside.
    marked: LiveSpan | None = None
    # The latest optimizer phase, which may have ended.
    update: LiveSpan | None = None
    # The kind of its latest event that had a phase.
    last: str | None = None
    # Of the latest `StandIn` that it attached.
    stand_in_id: int | None = None
    # Of the exception that was being handled at its latest update, as when a retry runs in an `except` block.
    handled_id = 0
    # A fetch has given it tensors since its last update.
    is_fed = False
    # The processes of the loader from which it is waiting for a batch.
    awaited_workers: Sequence[Any] = ()
    # The exception that ended its thread.
    died_of: Attributes | None = None
    # An exception ended its latest loop over a loader.
    has_lost_loader = False
    # Once an optimizer has run outside every phase, one that runs inside a phase is an inner loop's.
    updates_outside_phases = False
    # While a CUDA graph is captured, events go here and not to the log, since no device runs them.
    captured: dict[str, Hashable] | None = None
    # The loss that a `GradScaler` has just scaled.
    unscaled_loss: Reading | None = None
    # Both are for a handler: it may be a part of its caller's step, and all its spans carry the RPC's path.
    is_handler = False
    attributes: Attributes | None = None

    def __init__(self, thread_life: object, uses_device: bool) -> None:
        self.thread_id = threading.get_ident()
        self._thread_life = weakref.ref(thread_life)
        self.returned = False
        self.position = UNFOLLOWED
        # Whether a span that names no device is timed by the current one.
        self.uses_device = uses_device
        # Outermost first: each open phase, with the context and the `nested` to go back to.
        self.phases: list[tuple[LiveSpan, Context, bool]] = []

    @property
    def is_over(self) -> bool:
        return self.returned or self._thread_life() is None

    @property
    def is_on_main_thread(self) -> bool:
        return self.thread_id == threading.main_thread().ident

    @property
    def innermost(self) -> LiveSpan | None:
        """The phase or the marked step that the thread is inside. Any thread may ask."""
        return next((span for span, _, _ in self.phases[-1:]), self.marked)

    @property
    def is_between_phases(self) -> bool:
        """Whether a step can begin or end here."""
        return not (self.phases or self.marked or self.captured is not None)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Freed when the thread ends, which `Thread.is_alive` cannot tell of one that Python did not start.
        self.life: set[None] = set()
        self.loop = Loop(self.life, uses_device=threading.get_ident() == threading.main_thread().ident)


this_thread = _ThisThread()


class HandlerScope:
    """Gives an RPC's handler, or a future's callback, a loop of its own while it borrows this thread."""

    def __init__(self, attributes: Attributes | None, uses_device: bool) -> None:
        loop = self._loop = Loop(this_thread.life, uses_device)
        loop.is_handler, loop.attributes = True, attributes
        self._borrowed_from, this_thread.loop = this_thread.loop, loop

    def close(self) -> None:
        this_thread.loop = self._borrowed_from
        self._loop.returned = True
