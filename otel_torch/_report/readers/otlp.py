"""OTLP JSON as typed structures, which msgspec fills several times faster than `json` makes dicts.

Attributes stay as JSON text here. Most repeat from span to span, so each distinct one is decoded once.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from otel_torch._report.readers.files import MAX_NESTING, TOO_DEEP
from otel_torch._report.readers.formats import SHAPE_ERRORS, NotTraces, documents_in, shape_problem

_SURROGATE = re.compile("[\ud800-\udfff]")
_Time = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Status(msgspec.Struct, gc=False):
    code: int = 0
    message: str = ""


class OtlpSpan(msgspec.Struct, rename="camel", gc=False):
    trace_id: str
    span_id: str = ""
    parent_span_id: str | None = None
    name: str = ""
    kind: int | None = None
    start_time_unix_nano: _Time = 0
    end_time_unix_nano: _Time = 0
    attributes: tuple[msgspec.Raw, ...] = ()
    status: Status | None = None


class _ScopeSpans(msgspec.Struct):
    spans: list[OtlpSpan] = []


class _ResourceSpans(msgspec.Struct, rename="camel"):
    scope_spans: list[_ScopeSpans]
    resource: msgspec.Raw = msgspec.Raw(b"{}")


class _TracesData(msgspec.Struct, rename="camel"):
    resource_spans: list[_ResourceSpans]


class Attribute(NamedTuple):
    key: str
    value: Any
    json: str
    problem: str = ""


_decode_traces = msgspec.json.Decoder(_TracesData, strict=False).decode
_decode_span = msgspec.json.Decoder(OtlpSpan, strict=False).decode


def parse_line(line: str) -> Any:
    """Plain OTLP as a structure. Any other form, and damage, is left to `json`."""
    with contextlib.suppress(msgspec.MsgspecError, RecursionError):
        return _decode_traces(line)
    # OTLP spells NaN and the infinities as text.
    return json.loads(line, parse_constant=str)


def spans_by_resource(
    value: Any, on_problem: Callable[[str], None]
) -> Iterator[tuple[bytes, list[OtlpSpan]]]:
    """From any form of traces: each resource as JSON, with its sound spans. Raises `SHAPE_ERRORS`."""
    if isinstance(value, _TracesData):
        for part in value.resource_spans:
            yield from ((bytes(part.resource), scope.spans) for scope in part.scope_spans)
        return
    for other in (part for document in documents_in(value) for part in document["resourceSpans"]):
        spans = []
        for span in (span for scope in other["scopeSpans"] for span in scope["spans"]):
            try:
                spans.append(_decode_span(_encoded(span)))
            except msgspec.MsgspecError as error:
                on_problem(shape_problem(error))
            except RecursionError:
                on_problem(TOO_DEEP)
        yield _encoded(other.get("resource") or {}), spans


def _encoded(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return _SURROGATE.sub(lambda found: rf"\\u{ord(found[0]):x}", _dumps(value)).encode()


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def storable(text: str) -> str:
    """Arrow holds UTF-8, which has no lone surrogates. They are spelled out."""
    return text.encode(errors="backslashreplace").decode()


@functools.lru_cache(maxsize=2**16)
def attribute(text: bytes) -> Attribute:
    """One `{"key": ..., "value": ...}`."""
    try:
        item = json.loads(text)
        value = _value(item.get("value"), 0)
        as_json = str(value) if type(value) is int else _dumps(value)
        return Attribute(storable(item["key"]), value, as_json)
    except RecursionError:
        return Attribute("", None, "null", TOO_DEEP)
    except SHAPE_ERRORS as error:
        return Attribute("", None, "null", shape_problem(error))


@functools.lru_cache(maxsize=256)
def resource_attributes(resource: bytes) -> Mapping[str, Any]:
    """Raises `SHAPE_ERRORS`."""
    try:
        return _mapping((json.loads(resource) or {}).get("attributes") or (), 0)
    except RecursionError:
        raise NotTraces(TOO_DEEP) from None


def _mapping(items: Any, depth: int) -> dict[str, Any]:
    return {storable(item["key"]): _value(item.get("value"), depth) for item in items}


def _value(value: Mapping[str, Any] | None, depth: int) -> Any:
    if not value:
        return ""
    if "intValue" in value:
        return int(value["intValue"])
    if "stringValue" in value:
        return storable(value["stringValue"])
    if depth >= MAX_NESTING:
        raise NotTraces(TOO_DEEP)
    if "arrayValue" in value:
        return [_value(item, depth + 1) for item in value["arrayValue"].get("values", ())]
    if "kvlistValue" in value:
        return _mapping(value["kvlistValue"].get("values", ()), depth + 1)
    if "doubleValue" in value:
        return float(value["doubleValue"])
    if "boolValue" in value:
        return value["boolValue"] is True
    return storable(str(value.get("bytesValue", "")))
