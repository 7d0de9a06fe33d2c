"""Brings the forms in which traces are saved and served to one: OTLP JSON, with ids in hex."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import Any

Document = dict[str, Any]  # one OTLP `TracesData`

# What reading JSON of another shape than expected raises.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError, OverflowError)

_OTHER_SIGNALS = ("resourceMetrics", "resourceLogs", "resourceProfiles")
_SPAN_KINDS = {"unspecified": 0, "internal": 1, "server": 2, "client": 3, "producer": 4, "consumer": 5}
_STATUS_CODES = {"unset": 0, "ok": 1, "error": 2}
_JAEGER_TYPES = {"bool": "boolValue", "int64": "intValue", "float64": "doubleValue", "binary": "bytesValue"}


class NotTraces(ValueError):
    """The message says what is wrong with the value."""


def shape_problem(error: Exception) -> str:
    """One of `SHAPE_ERRORS`, in a user's words."""
    if isinstance(error, NotTraces):
        return str(error)
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    return f"a field has the wrong type or value ({str(error)[:200]})"


def documents_in(value: Any) -> Iterator[Document]:
    """The documents in a JSON value from us, the Collector, Jaeger or Tempo. Raises `SHAPE_ERRORS`."""
    for outer in value if isinstance(value, list) else [value]:
        if not isinstance(outer, dict):
            raise NotTraces(f"expected a JSON object, found {repr(outer)[:40]}")
        # Jaeger's query API and Tempo's each wrap the document.
        item: Any = outer.get("result", outer.get("trace", outer))
        if "resourceSpans" in item or "batches" in item:
            yield _from_otlp(item.get("resourceSpans") or item.get("batches") or [])
        elif "processes" in item:
            yield _from_jaeger(item)
        elif isinstance(item.get("data"), list):
            yield from map(_from_jaeger, item["data"])
        elif item and not any(signal in item for signal in _OTHER_SIGNALS):
            keys = ", ".join(repr(key[:30]) for key in list(item)[:4])
            raise NotTraces(f"neither OTLP nor Jaeger JSON: it has {keys} and no 'resourceSpans'")


def _from_otlp(resources: list[Any]) -> Document:
    for resource in resources:
        if "instrumentationLibrarySpans" in resource:
            resource["scopeSpans"] = resource.pop("instrumentationLibrarySpans")
        for scope in resource.setdefault("scopeSpans", []):
            scope["spans"] = [_in_otlp_spelling(span) for span in scope.get("spans", [])]
    return {"resourceSpans": resources}


def _in_otlp_spelling(span: dict[str, Any]) -> dict[str, Any]:
    """Protobuf's stock JSON printer, which Tempo uses, writes ids in base64 and enums by name."""
    if len(span["traceId"]) != 32:
        for holder in (span, *span.get("links", ())):
            for key, size in (("traceId", 16), ("spanId", 8), ("parentSpanId", 8)):
                if holder.get(key):
                    holder[key] = hex_id(holder[key], size, key)
    if isinstance(kind := span.get("kind"), str):
        span["kind"] = _enum(kind, "SPAN_KIND_", _SPAN_KINDS)
    if isinstance(code := (span.get("status") or {}).get("code"), str):
        span["status"]["code"] = _enum(code, "STATUS_CODE_", _STATUS_CODES)
    return span


def _enum(text: str, prefix: str, numbers: dict[str, int]) -> int:
    """By its name, or by its number in quotes."""
    if (name := text.upper().removeprefix(prefix).lower()) in numbers:
        return numbers[name]
    if not text.isdecimal():
        raise NotTraces(f"{text[:40]!r} is no {prefix.replace('_', ' ').lower().strip()}")
    return int(text)


def hex_id(text: str, size: int, key: str) -> str:
    try:
        raw = base64.b64decode(text) if text.endswith("=") else bytes.fromhex(text.zfill(2 * size))
    except ValueError:
        raw = b""
    if len(raw) != size:
        raise NotTraces(f"{key} {text[:40]!r} is not {size} bytes in hex or base64")
    return raw.hex()


def _from_jaeger(trace: dict[str, Any]) -> Document:
    by_process: dict[str, list[Any]] = {}
    for span in trace["spans"]:
        by_process.setdefault(span["processID"], []).append(_jaeger_span(span))
    resources = []
    for key, spans in by_process.items():
        process = trace["processes"][key]
        tags = [{"key": "service.name", "value": process["serviceName"]}, *(process.get("tags") or ())]
        resources.append({"resource": {"attributes": _attributes(tags)}, "scopeSpans": [{"spans": spans}]})
    return {"resourceSpans": resources}


def _jaeger_span(span: dict[str, Any]) -> dict[str, Any]:
    tags = {tag["key"]: tag for tag in span.get("tags") or ()}
    kind, code, message, failed = (
        tags.pop(key, {}).get("value", "")
        for key in ("span.kind", "otel.status_code", "otel.status_description", "error")
    )
    parent, links = "", []
    for reference in span.get("references") or ():
        if not parent and reference["refType"] == "CHILD_OF" and reference["traceID"] == span["traceID"]:
            parent = _jaeger_ids(reference)["spanId"]
        else:
            links.append(_jaeger_ids(reference))
    start = int(span["startTime"]) * 1000
    status = "error" if failed in (True, "true") else code or "unset"
    return {
        **_jaeger_ids(span),
        "parentSpanId": parent,
        "name": span["operationName"],
        "kind": _SPAN_KINDS.get(kind, 1),
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(start + int(span["duration"]) * 1000),
        "attributes": _attributes([tag for key, tag in tags.items() if not key.startswith("otel.scope.")]),
        "events": [_jaeger_event(log) for log in span.get("logs") or ()],
        "links": links,
        "status": {"code": _enum(str(status), "STATUS_CODE_", _STATUS_CODES), "message": message},
    }


def _jaeger_ids(holder: dict[str, Any]) -> dict[str, str]:
    return {
        "traceId": hex_id(holder["traceID"], 16, "traceID"),
        "spanId": hex_id(holder["spanID"], 8, "spanID"),
    }


def _jaeger_event(log: dict[str, Any]) -> dict[str, Any]:
    fields = {field["key"]: field for field in log["fields"]}
    return {
        "timeUnixNano": str(int(log["timestamp"]) * 1000),
        "name": fields.pop("event", {}).get("value", ""),
        "attributes": _attributes(list(fields.values())),
    }


def _attributes(tags: list[Any]) -> list[dict[str, Any]]:
    attributes = []
    for tag in tags:
        field = _JAEGER_TYPES.get(tag.get("type"), "stringValue")
        value = str(tag["value"]) if field == "intValue" else tag["value"]
        attributes.append({"key": tag["key"], "value": {field: value}})
    return attributes
