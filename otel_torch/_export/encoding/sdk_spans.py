"""Our spans as the SDK's objects, for exporters and processors that are not ours."""

from __future__ import annotations

from typing import cast

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_torch._common import names
from otel_torch._common.spans import Attributes, Batch, FinishedSpan
from otel_torch._common.version import __version__
from otel_torch._export.encoding.limits import Bounded, Limits

_SCOPE = InstrumentationScope(names.SCOPE, __version__)
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class _LimitedSpan(ReadableSpan):
    """Holds these counts itself. The SDK's way is a container that would validate every value again."""

    dropped_attributes = dropped_events = dropped_links = 0


def readable_span(span: FinishedSpan, batch: Batch, resource: Resource, limits: Limits) -> ReadableSpan:
    limited = limits.apply(span, batch)
    result = _LimitedSpan(
        span.template.name,
        context=_context(batch.trace_id, span.span_id),
        parent=_context(batch.trace_id, span.parent_id) if span.parent_id else None,
        resource=resource,
        attributes=limited.attributes.attributes,
        events=[Event(name, _counted(attributes), time) for name, time, attributes in limited.events],
        links=[link_to(trace_id, span_id, _counted(given)) for trace_id, span_id, given in limited.links],
        kind=span.template.span_kind,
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


def status_of(span: FinishedSpan) -> trace.Status:
    failed = span.status is trace.StatusCode.ERROR
    return trace.Status(span.status, span.status_message if failed else None)


def _context(trace_id: int, span_id: int) -> trace.SpanContext:
    return trace.SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)


def _counted(bounded: Bounded) -> Attributes:
    attributes = BoundedAttributes(attributes=bounded.attributes)
    attributes.dropped = bounded.dropped
    return cast("Attributes", attributes)
