"""Our spans as the SDK's objects, for exporters and processors that are not ours."""

from __future__ import annotations

from typing import cast

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_torch import _names
from otel_torch._export.limits import Bounded, Limits
from otel_torch._finished import Attributes, Batch, SpanData
from otel_torch._version import __version__

_SCOPE = InstrumentationScope(_names.SCOPE, __version__)
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class _LimitedSpan(ReadableSpan):
    """The SDK takes these counts from containers that would check every value again."""

    dropped_attributes = dropped_events = dropped_links = 0


def readable(span: SpanData, batch: Batch, resource: Resource, limits: Limits) -> ReadableSpan:
    limited = limits.apply(span, batch)
    result = _LimitedSpan(
        span.site.name,
        context=_context(batch.trace_id, span.span_id),
        parent=_context(batch.trace_id, span.parent_id) if span.parent_id else None,
        resource=resource,
        attributes=limited.attributes.attributes,
        events=[Event(name, _counted(attributes), time) for name, time, attributes in limited.events],
        links=[link_to(trace_id, span_id, _counted(given)) for trace_id, span_id, given in limited.links],
        kind=span.site.span_kind,
        status=status_of(span),
        start_time=span.start + batch.wall_offset,
        end_time=span.end + batch.wall_offset,
        instrumentation_scope=_SCOPE,
    )
    result.dropped_attributes = limited.attributes.dropped
    result.dropped_events, result.dropped_links = limited.dropped_events, limited.dropped_links
    return result


def link_to(trace_id: int, span_id: int, attributes: Attributes) -> trace.Link:
    return trace.Link(_context(trace_id, span_id), attributes)


def status_of(span: SpanData) -> trace.Status:
    failed = span.status is trace.StatusCode.ERROR
    return trace.Status(span.status, span.status_message if failed else None)


def _context(trace_id: int, span_id: int) -> trace.SpanContext:
    return trace.SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)


def _counted(bounded: Bounded) -> Attributes:
    attributes = BoundedAttributes(attributes=bounded.attributes)
    attributes.dropped = bounded.dropped
    return cast("Attributes", attributes)
