"""What makes a record the current span for a while."""

from __future__ import annotations

from typing import Any

from opentelemetry.context import Context

from otel_torch._clocks.marks import Mark
from otel_torch._tracing.context import detach, make_current
from otel_torch._tracing.records import Parent, Record
from otel_torch._tracing.tracer import Listener, Tracer, process


class Scope:
    """The working part of a `LiveSpan`. It stands apart because a compiled class cannot be a `Span`.

    Compiled code calls `Scope.leave(span)`, since `span.leave()` would first look for an override in Python.
    """

    def __init__(self, tracer: Tracer, record: Record) -> None:
        self.hold(tracer, record)

    def hold(self, tracer: Tracer, record: Record) -> None:
        """For a subclass to call in place of `__init__`, which is slower when compiled."""
        self.tracer = tracer
        self.record = record
        self._token: Any = None
        self._in_profiler: Any = None
        self._listener: Listener | None = None

    def begin(self, context: Context, parent: Parent, start: int, mark: Mark | None) -> None:
        record = self.record
        # Only now, so that a child's id is always above its parent's.
        record.span_id = self.tracer.next_span_id()
        record.parent = parent
        record.start = start
        record.start_mark = mark
        self.tracer.open.add(record)
        if process.profiler is not None:
            self._in_profiler = process.profiler(record.site.name)
        Scope.enter(self, context)

    def enter(self, context: Context) -> None:
        """Become the current span."""
        self._token = make_current(self, context)
        if process.listener is not None:
            # Kept, so that it hears of the end even if its hook is gone by then.
            self._listener = process.listener
            self._listener.entered(self)

    def leave(self) -> None:
        """Stop being the current span."""
        token, self._token = self._token, None
        if self._in_profiler is not None:
            self._in_profiler = self._in_profiler.__exit__(None, None, None)
        try:
            if token is not None:
                detach(token)
        except ValueError:
            pass  # entered in another context, as a generator that another thread closed
        if self._listener is not None:
            listener, self._listener = self._listener, None
            listener.left(self)
