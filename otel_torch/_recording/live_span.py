"""A span while it is being recorded, and the trace that it is later placed in.

Each field has one writer at a time: the thread that records the span, then `_steps`, then the pipeline.
Fields that most spans never set have their defaults on the class, so that making a span stores only a few.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, TypeAlias

from opentelemetry.trace import SpanContext, StatusCode

from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common import names
from otel_torch._common.attributes import describe_exception
from otel_torch._common.batches import Tensors
from otel_torch._common.spans import Attributes, Event, Link, SpanTemplate, Value
from otel_torch._common.step_values import StepValues
from otel_torch._recording.device import device_clock

# One of our spans, another library's or a remote one, or nothing.
Parent: TypeAlias = "LiveSpan | SpanContext | None"
# Names a step or an evaluation alike on every rank.
TraceKey: TypeAlias = str | int | tuple[int, int]

# Exceptions that are not failures. The last is how activation checkpointing stops early.
_NOT_FAILURES = ("GeneratorExit", "StopIteration", "StopAsyncIteration", "_StopRecomputationError")


class Trace:
    """This process's part of one trace. It refers to no span, so spans are freed without the collector."""

    # `step`, `eval` or `other` if the ranks share the trace. Its local root is then a rank span.
    kind: str | None = None
    # Unlike a step's number, the key never repeats or changes.
    key: TraceKey | None = None
    number: int | None = None
    numbered_by_hand = False

    # The span under which all our others lie. There is none under another library's span.
    local_root_id = 0
    remote_parent: SpanContext | None = None
    # For every span, such as an RPC's path.
    attributes: Attributes | None = None
    # For the rank span: the loss, and what `record()` was given.
    values: StepValues | None = None
    # Nothing showed where the trace ends, so it ends with its last span.
    ends_with_children = False

    # Both are fixed when first needed, and then never change.
    trace_id = 0
    sampled: bool | None = None
    # Why it is exported whatever sampling says.
    kept: str | None = None
    # It began while the pipeline was too far behind, so its spans are only counted.
    dropped = False
    # The pipeline's `TraceBuffer`.
    buffer: Any = None

    def __init__(self, local_root_kind: str, start_ns: int) -> None:
        self.local_root_kind = local_root_kind
        self.start_ns = start_ns
        # How many spans have been placed in it.
        self.size = 0


class LiveSpan:
    """Times are on the host's monotonic clock. The marks give the device's, once it has passed them."""

    start_mark: CudaTimestamp | None = None
    end_mark: CudaTimestamp | None = None
    attributes: dict[str, Value] | None = None
    events: Sequence[Event] = ()
    links: Sequence[Link] = ()
    status = StatusCode.UNSET
    status_message = ""
    # Gives the values that are known only once the device has passed the span's end.
    late_attributes: Callable[[], Attributes] | None = None
    # What a fetch gave or a module was called with, and the batch size of the fetch's loader.
    batches: tuple[Tensors, ...] = ()
    loader_batch_size: int | None = None
    # Called on the span's own thread when it stops being the current span.
    on_leave: tuple[Callable[[LiveSpan], object], ...] = ()
    # It turned out to be nothing, like the fetch that finds a loader empty. Its children move up.
    discarded = False

    # Set by `_steps`. A span has its id once its parent is known, and its trace once its parent has.
    span_id = 0
    # The id that a log record was given for it before then.
    promised_id = 0
    # Children that cannot be placed until this span is.
    waiting: list[LiveSpan] | None = None
    # Somebody else holds its id, so it has to be sent.
    exposed = False

    # Set by the pipeline.
    device_times: Any = None
    children_ns = 0
    # The id of the span that takes its children, once it has been folded or left out.
    replaced_by = 0

    def __init__(self, template: SpanTemplate, start_ns: int = 0) -> None:
        self.template = template
        self.parent: Parent = None
        self.start_ns = start_ns
        # 0 while the span is open. It is set last, because the pipeline may then take the span.
        self.end_ns = 0
        self.trace: Trace | None = None

    def finish(self) -> None:
        """End the span now. Only the first end counts."""
        if not self.end_ns:
            end_ns = monotonic_ns()
            if self.start_mark is not None:
                self.end_mark = device_clock.mark_end(self.start_mark)
            self.end_ns = end_ns

    def finish_at(self, end_ns: int, mark: CudaTimestamp | None = None) -> None:
        """End the span at a moment that was taken earlier. Without a mark, it has the host's times."""
        if not self.end_ns:
            if mark is None:
                self.start_mark = None
            self.end_mark, self.end_ns = mark, end_ns

    def annotate(self, key: str, value: Value) -> None:
        """Set an attribute whose value is already valid for OTLP."""
        if not self.end_ns:
            self.attributes = {**(self.attributes or {}), key: value}

    def fail(self, error: BaseException) -> bool:
        """Record the exception that ends the span. False if it was no failure."""
        if self.end_ns or not is_failure(error):
            return False
        self.fail_with(describe_exception(error))
        return True

    def fail_with(self, exception: Attributes) -> None:
        """`exception` has the attributes of OpenTelemetry's exception event."""
        if not self.end_ns:
            kind = exception["exception.type"]
            self.status = StatusCode.ERROR
            self.status_message = f"{kind}: {exception['exception.message']}".removesuffix(": ")
            self.events = [*self.events, Event("exception", monotonic_ns(), exception)]
            self.annotate(names.ERROR_TYPE, kind)

    def notify_leaving(self) -> None:
        callbacks, self.on_leave = self.on_leave, ()
        for callback in callbacks:
            callback(self)


def is_failure(error: BaseException) -> bool:
    is_clean_exit = isinstance(error, SystemExit) and not error.code
    return not is_clean_exit and type(error).__name__ not in _NOT_FAILURES
