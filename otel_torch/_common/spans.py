"""Finished spans, as tracing hands them to export and to the summary.

Nothing here is written to once its batch has been submitted, so any thread may read it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from opentelemetry.trace import SpanKind, StatusCode

from otel_torch._common import names

Scalar = str | bool | int | float
# Always valid for OTLP: text encodes as UTF-8, integers fit 64 signed bits, a tuple holds one type.
Value = Scalar | tuple[str, ...] | tuple[bool, ...] | tuple[int, ...] | tuple[float, ...]
Attributes = Mapping[str, Value]
_NONE: Attributes = MappingProxyType({})


@dataclass(frozen=True, eq=False, slots=True)
class SpanTemplate:
    """What all spans from one place share. It hashes by identity, so encoders can cache its bytes."""

    name: str
    kind: str
    attributes: Attributes = field(default_factory=dict)
    span_kind: SpanKind = SpanKind.INTERNAL


@dataclass(frozen=True, eq=False, slots=True)
class Stream:
    """The device stream that timed a span. There is one object for each, hashed by identity."""

    device: str  # "cuda:0"
    number: int
    peak_flops: float | None = None  # of the device


@dataclass(frozen=True, eq=False, slots=True)
class ProcessResource:
    """The process that spans come from. A new one replaces it when the rank or the run changes."""

    run_id: str
    attempt: str
    rank: int
    world_size: int
    resource: Attributes
    attributes: Attributes  # for every span: rank and node id


class Event(NamedTuple):
    name: str
    time: int  # monotonic, like a span's times
    attributes: Attributes


class Link(NamedTuple):
    trace_id: int
    span_id: int
    attributes: Attributes


class FinishedSpan(NamedTuple):
    """One span. Times are nanoseconds on `time.monotonic_ns`."""

    template: SpanTemplate
    span_id: int
    parent_id: int  # 0 for a root
    # On the span's own clock: the device's if `stream` is set, else the host's.
    start: int
    end: int
    stream: Stream | None = None
    # When the host entered and left. Set only together with `stream`.
    host_start: int = 0
    host_end: int = 0
    # Time in children, on the span's own clock, for working out self time.
    children_ns: int = 0
    attributes: Attributes | None = None
    events: Sequence[Event] = ()
    links: Sequence[Link] = ()
    status: StatusCode = StatusCode.UNSET
    status_message: str = ""


class Batch:
    """Spans of one trace from one process: usually one rank's whole step, children before parents.

    A trace that stays open for seconds, or whose spans outlive it, comes in several batches.
    """

    def __init__(
        self,
        source: ProcessResource,
        trace_id: int,
        spans: Sequence[FinishedSpan],
        wall_offset: int,
        attributes: Attributes = _NONE,
        step: int | None = None,
        sampled: bool = True,
        precious: bool = False,
        parent_sampled: bool | None = None,
    ) -> None:
        self.source = source
        self.trace_id = trace_id
        self.spans = spans
        self.wall_offset = wall_offset  # added to a monotonic time, it gives Unix time
        self.attributes = attributes  # for every span: the step, an RPC's path
        self.step = step
        self.sampled = sampled  # False only in batches shown to the summary and metrics but not exported
        self.precious = precious  # set-up, a slow or failed step, a stall: the last to go when room runs out
        self.parent_sampled = parent_sampled  # the decision of the application's or a remote parent, if any


def all_attributes(span: FinishedSpan, batch: Batch) -> dict[str, Value]:
    """Every attribute that the span is exported with. Where a key repeats, the later layer wins."""
    merged = {**batch.source.attributes, **batch.attributes, names.KIND: span.template.kind}
    if span.stream is None:
        merged[names.CLOCK] = "host"
    else:
        merged[names.CLOCK] = "cuda"
        merged[names.DEVICE_NAME] = span.stream.device
        merged[names.DEVICE_STREAM] = span.stream.number
        merged[names.DEVICE_QUEUE_NS] = span.start - span.host_start
        merged[names.HOST_DURATION_NS] = span.host_end - span.host_start
    return {**merged, **span.template.attributes, **(span.attributes or {})}
