"""Spans as OTLP protobuf, written directly: building messages costs several times as much.

Field numbers are those of opentelemetry/proto/trace/v1/trace.proto and common/v1/common.proto.
"""

from __future__ import annotations

import functools
import struct

from opentelemetry.trace import StatusCode

from otel_torch._common import names
from otel_torch._common.spans import Attributes, Batch, FinishedSpan, SpanTemplate, Value
from otel_torch._common.version import __version__
from otel_torch._export.encoding.encoder import Encoder
from otel_torch._export.encoding.limits import Bounded, Limits
from otel_torch._export.encoding.non_finite import all_finite_or_text

_SPAN_ATTRIBUTES = 9
# Each value follows its tag. Ids are big-endian bytes, and times little-endian numbers.
_root_ids = struct.Struct(">20sQ").pack
_child_ids = struct.Struct(">20sQHQ").pack
_PARENT_TAG = 0x2208
_times = struct.Struct("<BQBQ").pack
_START_TAG, _END_TAG = 0x39, 0x41
_TIMES_LENGTH = 18
_USUAL_SPAN_LENGTH = 1024
_ONE_BYTE = [bytes([number]) for number in range(0x80)]
_two_bytes, _three_bytes, _four_bytes = (struct.Struct(f"{count}B").pack for count in (2, 3, 4))


class ProtobufEncoder(Encoder):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits, attributes_end=b"")

    def _trace_id(self, trace_id: int) -> bytes:
        return b"\x0a\x10" + trace_id.to_bytes(16, "big") + b"\x12\x08"

    def _span(self, span: FinishedSpan, trace_id: bytes, wall_offset: int, body: bytes) -> bytes:
        if span.parent_id:
            ids = _child_ids(trace_id, span.span_id, _PARENT_TAG, span.parent_id)
        else:
            ids = _root_ids(trace_id, span.span_id)
        times = _times(_START_TAG, span.start + wall_offset, _END_TAG, span.end + wall_offset)
        length = len(ids) + _TIMES_LENGTH + len(body)
        header = _SPAN_HEADERS[length] if length < _USUAL_SPAN_LENGTH else _span_header(length)
        return b"".join((header, ids, times, body))

    def _full_body(self, span: FinishedSpan, batch: Batch) -> bytes:
        limited = self._limits.apply(span, batch)
        fields = [_name_and_kind(span.template), _bounded(_SPAN_ATTRIBUTES, limited.attributes)]
        for name, time, attributes in limited.events:
            event = struct.pack("<BQ", 0x09, time) + _field(2, name.encode()) + _bounded(3, attributes)
            fields.append(_field(11, event))
        fields.append(_count(12, limited.dropped_events))
        for trace_id, span_id, attributes in limited.links:
            ids = _field(1, trace_id.to_bytes(16, "big")) + _field(2, span_id.to_bytes(8, "big"))
            fields.append(_field(13, ids + _bounded(4, attributes)))
        fields.append(_count(14, limited.dropped_links))
        if span.status is not StatusCode.UNSET:
            message = span.status_message if span.status is StatusCode.ERROR else ""
            fields.append(_field(15, _field(2, message.encode()) + _count(3, span.status.value)))
        return b"".join(fields)

    def _attribute(self, key: str, value: Value) -> bytes:
        return _pair(_SPAN_ATTRIBUTES, key, value)

    def _integer(self, key: str, value: int) -> bytes:
        number = _varint(value)
        return _integer_headers(key)[len(number)] + number

    def _host_times(self, queued: int, duration: int) -> bytes:
        first, second = _varint(queued), _varint(duration)
        return b"".join((_QUEUED_HEADERS[len(first)], first, _DURATION_HEADERS[len(second)], second))

    def _encode_template(self, template: SpanTemplate, attributes: bytes) -> bytes:
        return _name_and_kind(template) + attributes

    def _encode_resource(self, attributes: Attributes) -> bytes:
        return _field(1, _bounded(1, Bounded(all_finite_or_text(attributes), 0)))

    def _document(self, spans: list[bytes]) -> bytes:
        scope = _field(1, _field(1, names.SCOPE.encode()) + _field(2, __version__.encode()))
        return _field(1, self._resource + _field(2, b"".join([scope, *spans])))


def _varint(number: int) -> bytes:
    if 0 <= number < 1 << 28:
        if number < 1 << 7:
            return _ONE_BYTE[number]
        if number < 1 << 14:
            return _two_bytes(number & 0x7F | 0x80, number >> 7)
        if number < 1 << 21:
            return _three_bytes(number & 0x7F | 0x80, number >> 7 & 0x7F | 0x80, number >> 14)
        return _four_bytes(
            number & 0x7F | 0x80, number >> 7 & 0x7F | 0x80, number >> 14 & 0x7F | 0x80, number >> 21
        )
    number &= (1 << 64) - 1  # a negative number is sent as its two's complement
    return bytes([number >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]) + _varint(number >> 28)


def _field(number: int, content: bytes) -> bytes:
    return _ONE_BYTE[number << 3 | 2] + _varint(len(content)) + content


def _count(number: int, count: int) -> bytes:
    return _ONE_BYTE[number << 3] + _varint(count) if count else b""


def _span_header(length: int) -> bytes:
    return b"\x12" + _varint(length)


@functools.lru_cache(maxsize=1024)
def _integer_headers(key: str) -> dict[int, bytes]:
    """The bytes of an integer attribute that come before the number, by the number's length."""
    return {length: _pair(_SPAN_ATTRIBUTES, key, 1 << 7 * (length - 1))[:-length] for length in range(1, 11)}


def _name_and_kind(template: SpanTemplate) -> bytes:
    return _field(5, template.name.encode()) + _count(6, template.span_kind.value + 1)


def _bounded(number: int, bounded: Bounded) -> bytes:
    """In every message, the count of dropped attributes is the field after the attributes."""
    pairs = [_pair(number, key, value) for key, value in bounded.attributes.items()]
    return b"".join(pairs) + _count(number + 1, bounded.dropped)


def _pair(number: int, key: str, value: Value) -> bytes:
    return _field(number, _field(1, key.encode()) + _field(2, _value(value)))


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return _field(1, value.encode())
    if isinstance(value, bool):
        return b"\x10\x01" if value else b"\x10\x00"
    if isinstance(value, int):
        return b"\x18" + _varint(value)
    if isinstance(value, float):
        return struct.pack("<Bd", 0x21, value)
    return _field(5, b"".join([_field(1, _value(item)) for item in value]))


_SPAN_HEADERS = [_span_header(length) for length in range(_USUAL_SPAN_LENGTH)]
_QUEUED_HEADERS = _integer_headers(names.DEVICE_QUEUE_NS)
_DURATION_HEADERS = _integer_headers(names.HOST_DURATION_NS)
