"""Spans as lines of OTLP JSON: ids in hex, enums as numbers, 64-bit integers as text."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as _quoted

from opentelemetry.trace import StatusCode

from otel_torch import _names
from otel_torch._export.encoding import Encoder
from otel_torch._export.limits import Bounded, Limits
from otel_torch._finished import Attributes, Batch, Site, SpanData, Value
from otel_torch._version import __version__

_SCOPE = f'{{"name":"{_names.SCOPE}","version":"{__version__}"}}'


class JsonEncoder(Encoder[str]):
    """Each attribute of a span starts with a comma, which the site's part leaves off its first."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits, "", closing="]")

    def _spans(self, spans: Sequence[SpanData], bodies: list[str], batch: Batch) -> list[str]:
        opening = f'{{"traceId":"{batch.trace_id.to_bytes(16, "big").hex()}","spanId":"'
        offset = batch.wall_offset
        pieces = []
        for span, body in zip(spans, bodies, strict=True):
            parent = span.parent_id.to_bytes(8, "big").hex() if span.parent_id else ""
            pieces.append(
                f'{opening}{span.span_id.to_bytes(8, "big").hex()}","parentSpanId":"{parent}",'
                f'"startTimeUnixNano":"{span.start + offset}",'
                f'"endTimeUnixNano":"{span.end + offset}",{body}}}'
            )
        return pieces

    def _general(self, span: SpanData, batch: Batch) -> str:
        limited = self._limits.apply(span, batch)
        fields = [_name_and_kind(span.site), _bounded(limited.attributes)]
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
        return ",".join(fields)

    def _attribute(self, key: str, value: Value) -> str:
        return f",{_key(key)}{_value(value)}}}"

    def _integer(self, key: str, value: int) -> str:
        return f',{_key(key)}{{"intValue":"{value}"}}}}'

    def _encode_site(self, site: Site, attributes: str) -> str:
        return f'{_name_and_kind(site)},"attributes":[{attributes[1:]}'

    def _encode_resource(self, attributes: Attributes) -> str:
        return f"{{{_bounded(Bounded(attributes, 0))}}}"

    def _wrap(self, resource: str, pieces: list[str]) -> bytes:
        return (
            f'{{"resourceSpans":[{{"resource":{resource},'
            f'"scopeSpans":[{{"scope":{_SCOPE},"spans":[{",".join(pieces)}]}}]}}]}}\n'
        ).encode()


def _name_and_kind(site: Site) -> str:
    return f'"name":{_quoted(site.name)},"kind":{site.span_kind.value + 1}'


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
        if math.isfinite(value):
            return f'{{"doubleValue":{float(value)!r}}}'
        word = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        return f'{{"doubleValue":"{word}"}}'
    return f'{{"arrayValue":{{"values":[{",".join(map(_value, value))}]}}}}'
