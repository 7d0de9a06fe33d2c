"""Spans as lines of OTLP JSON: ids in hex, enums as numbers, 64-bit integers as text."""

from __future__ import annotations

import functools
from json.encoder import encode_basestring_ascii as _quoted

from opentelemetry.trace import StatusCode

from otel_torch._common import names
from otel_torch._common.spans import Attributes, Batch, FinishedSpan, SpanTemplate, Value
from otel_torch._common.version import __version__
from otel_torch._export.encoding.encoder import Encoder
from otel_torch._export.encoding.limits import Bounded, Limits
from otel_torch._export.encoding.non_finite import all_finite_or_text

_SCOPE = f'{{"name":"{names.SCOPE}","version":"{__version__}"}}'.encode()
_ROOT = b'%b%016x","parentSpanId":"","startTimeUnixNano":"%d","endTimeUnixNano":"%d",%b}'
_CHILD = b'%b%016x","parentSpanId":"%016x","startTimeUnixNano":"%d","endTimeUnixNano":"%d",%b}'
_INTEGER = b',{"key":"%b","value":{"intValue":"%%d"}}'
_HOST_TIMES = _INTEGER % names.DEVICE_QUEUE_NS.encode() + _INTEGER % names.HOST_DURATION_NS.encode()


class JsonEncoder(Encoder):
    """Each attribute of a span starts with a comma, which is removed from the first."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits, attributes_end=b"]")

    def _trace_id(self, trace_id: int) -> bytes:
        return b'{"traceId":"%032x","spanId":"' % trace_id

    def _span(self, span: FinishedSpan, trace_id: bytes, wall_offset: int, body: bytes) -> bytes:
        start, end = span.start + wall_offset, span.end + wall_offset
        if span.parent_id:
            return _CHILD % (trace_id, span.span_id, span.parent_id, start, end, body)
        return _ROOT % (trace_id, span.span_id, start, end, body)

    def _full_body(self, span: FinishedSpan, batch: Batch) -> bytes:
        limited = self._limits.apply(span, batch)
        fields = [_name_and_kind(span.template), _bounded(limited.attributes)]
        if limited.events:
            events = (
                f'{{"name":{_quoted(name)},"timeUnixNano":"{time}",{_bounded(attributes)}}}'
                for name, time, attributes in limited.events
            )
            fields.append(f'"events":[{",".join(events)}]')
        if limited.links:
            links = (
                f'{{"traceId":"{trace_id:032x}","spanId":"{span_id:016x}",{_bounded(attributes)}}}'
                for trace_id, span_id, attributes in limited.links
            )
            fields.append(f'"links":[{",".join(links)}]')
        if limited.dropped_events:
            fields.append(f'"droppedEventsCount":{limited.dropped_events}')
        if limited.dropped_links:
            fields.append(f'"droppedLinksCount":{limited.dropped_links}')
        if span.status is not StatusCode.UNSET:
            message = span.status_message if span.status is StatusCode.ERROR else ""
            fields.append(f'"status":{{"code":{span.status.value},"message":{_quoted(message)}}}')
        return ",".join(fields).encode()

    def _attribute(self, key: str, value: Value) -> bytes:
        return f",{_key(key)}{_value(value)}}}".encode()

    def _integer(self, key: str, value: int) -> bytes:
        return f',{_key(key)}{{"intValue":"{value}"}}}}'.encode()

    def _host_times(self, queued: int, duration: int) -> bytes:
        return _HOST_TIMES % (queued, duration)

    def _encode_template(self, template: SpanTemplate, attributes: bytes) -> bytes:
        return f'{_name_and_kind(template)},"attributes":['.encode() + attributes[1:]

    def _encode_resource(self, attributes: Attributes) -> bytes:
        return f"{{{_bounded(Bounded(all_finite_or_text(attributes), 0))}}}".encode()

    def _document(self, spans: list[bytes]) -> bytes:
        document = b'{"resourceSpans":[{"resource":%b,"scopeSpans":[{"scope":%b,"spans":[%b]}]}]}\n'
        return document % (self._resource, _SCOPE, b",".join(spans))


def _name_and_kind(template: SpanTemplate) -> str:
    return f'"name":{_quoted(template.name)},"kind":{template.span_kind.value + 1}'


def _bounded(bounded: Bounded) -> str:
    pairs = ",".join([f"{_key(key)}{_value(value)}}}" for key, value in bounded.attributes.items()])
    dropped = f',"droppedAttributesCount":{bounded.dropped}' if bounded.dropped else ""
    return f'"attributes":[{pairs}]{dropped}'


@functools.lru_cache(maxsize=1024)
def _key(key: str) -> str:
    return f'{{"key":{_quoted(key)},"value":'


def _value(value: Value) -> str:
    if isinstance(value, str):
        return f'{{"stringValue":{_quoted(value)}}}'
    if isinstance(value, bool):
        return '{"boolValue":true}' if value else '{"boolValue":false}'
    if isinstance(value, int):
        return f'{{"intValue":"{value:d}"}}'
    if isinstance(value, float):
        return f'{{"doubleValue":{float(value)!r}}}'
    return f'{{"arrayValue":{{"values":[{",".join(map(_value, value))}]}}}}'
