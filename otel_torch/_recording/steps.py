"""`step()` and `set_step()`: steps marked or numbered by hand."""

from __future__ import annotations

import operator
import weakref
from contextlib import AbstractContextManager
from time import monotonic_ns
from types import TracebackType
from typing import Any, SupportsIndex

from opentelemetry.trace import INVALID_SPAN, Span

from otel_torch._common import compiling
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._recording import events
from otel_torch._recording.device import HOST
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.otel_span import RANK
from otel_torch._recording.phases import count_update
from otel_torch._recording.spans import Block
from otel_torch._recording.tracer import active

# Counting on from a number must stay within 64 bits.
_LIMIT = 2**62


class _RankSpan(Block):
    device = HOST  # it makes its own marks
    number: int | None
    loop: Loop
    block: weakref.ref[_MarkedStep]

    def log(self, current: object) -> None:
        tracer, loop = self.tracer, self.loop
        loop.marked, loop.uses_device, loop.last = self, True, events.MARK
        tracer.detecting, tracer.latest_loop = False, loop
        count_update(tracer)
        self.start_ns, self.start_mark = monotonic_ns(), tracer.mark()
        tracer.log.append(LoopEvent(events.MARK, self.number, loop, self, current))

    def finish(self) -> None:
        # Not `mark_end`: the step may have begun before the process used a device.
        if not self.end_ns:
            self.end_mark, self.end_ns = self.tracer.mark(), monotonic_ns()


class _MarkedStep:
    _span: _RankSpan | None = None

    def __init__(self, number: int | None) -> None:
        self._number = number

    @never_compile
    def __enter__(self) -> Span:
        loop, tracer = this_thread.loop, active()
        if isinstance(outer := loop.marked, _RankSpan) and outer.block() is None:
            outer.__exit__(None, None, None)  # an interrupt struck just as its block was being left
        is_inside_another = loop.marked is not None and not loop.marked.end_ns
        if tracer is None or is_inside_another or (loop.captured is not None and not tracer.detecting):
            return INVALID_SPAN
        span = self._span = _RankSpan(tracer, RANK)
        span.number, span.loop, span.block = self._number, loop, weakref.ref(self)
        try:
            return span.__enter__()
        except BaseException as interrupt:
            self.__exit__(None, interrupt, None)  # `with` will not
            raise

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        span, self._span = self._span, None
        if span is not None:
            try:
                span.__exit__(kind, error, traceback)
            finally:
                span.loop.marked = None


@transparent
def step(number: SupportsIndex | None = None) -> AbstractContextManager[Span]:
    """Mark one step by hand. The first use turns step detection off. It yields the rank's span.

    The step takes in the batch fetched just before it. Without a number, steps count on from the last.
    """
    if compiling.is_dynamo_compiling():
        return compiling.null_context(INVALID_SPAN)
    if number is None or (type(number) is int and 0 <= number < _LIMIT):
        return _MarkedStep(number)
    return _MarkedStep(_checked(number))


@transparent
def set_step(number: SupportsIndex) -> None:
    """Give the current step its number, as after a resume. Later steps count on from it."""
    if not compiling.is_dynamo_compiling():
        number_step(_checked(number), by_hand=True)


@never_compile
def number_step(number: int, by_hand: bool) -> None:
    """A number that was not given by hand never replaces one that was."""
    try:
        if (tracer := active()) is not None:
            loop = this_thread.loop
            inside = loop.marked or (loop.phases[0][0] if loop.phases else None)
            tracer.log.append(LoopEvent(events.NUMBER, (number, by_hand, inside), loop))
    except Exception:
        report_fault("numbering a step")


@never_compile
def _checked(number: Any) -> int:
    try:
        if getattr(number, "is_cpu", True) and -_LIMIT < (index := operator.index(number)) < _LIMIT:
            return index
    except TypeError:
        reraise_interrupt()
    raise TypeError(f"a step's number must be a 64-bit integer on the host; got {type(number).__name__}")
