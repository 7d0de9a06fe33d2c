"""`step()` and `set_step()`: steps marked or numbered by hand."""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, SupportsIndex

from opentelemetry.trace import INVALID_SPAN, Span

from otel_torch import _compiling
from otel_torch._compiling import never_compile, transparent
from otel_torch._faults import report_fault
from otel_torch._tracing.marked_steps import MarkedStep
from otel_torch._tracing.phases import loop_in
from otel_torch._tracing.tracer import active

# Counting on from a number must stay within 64 bits.
_LIMIT = 2**62


class _StepByHand(MarkedStep):
    @never_compile
    def __enter__(self) -> Span:
        try:
            span = self.open()
        except BaseException as interrupt:
            self.close(interrupt)  # `with` will not
            raise
        return span

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(error)


@transparent
def step(number: SupportsIndex | None = None) -> AbstractContextManager[Span]:
    """Mark one step by hand. The first use turns step detection off. It yields the rank's span.

    The step takes in the batch fetched just before it. Without a number, steps count on from the last.
    """
    if _compiling.is_dynamo_compiling():
        return _compiling.null_context(INVALID_SPAN)
    if number is None or (type(number) is int and 0 <= number < _LIMIT):
        return _StepByHand(number)
    return _StepByHand(_checked(number))


@transparent
def set_step(number: SupportsIndex) -> None:
    """Give the current step its number, as after a resume. Later steps count on from it."""
    if not _compiling.is_dynamo_compiling():
        number_step(_checked(number), by_hand=True)


@never_compile
def number_step(number: int, by_hand: bool) -> None:
    """A number that was not given by hand never replaces one that was."""
    try:
        tracer = active()
        if tracer is None or (tracer.steps.by_hand and not by_hand):
            return
        loop = loop_in(tracer)
        with tracer.lock:
            current = loop.passes.step
            if current is not None and not loop.by_hand and not loop.depth:
                if current.number == number and by_hand:
                    return
                # A step that has its number and its update is over, though nothing has shown it yet.
                if current.numbered_by_hand or not by_hand or (loop.pending and loop.guess() is not current):
                    current = None
            tracer.steps.renumber(current or loop.passes.upcoming, number, by_hand)
    except Exception:
        report_fault("numbering a step")


@never_compile
def _checked(number: Any) -> int:
    try:
        if getattr(number, "is_cpu", True) and -_LIMIT < (index := operator.index(number)) < _LIMIT:
            return index
    except TypeError:
        pass
    raise TypeError(f"a step's number must be a 64-bit integer on the host; got {type(number).__name__}")
