"""OTLP JSON, written without the product's encoder."""

import functools
import json

MS = 1_000_000
EPOCH = 1_790_000_000_000 * MS


def write_lines(path, documents):
    with path.open("w") as file:
        file.writelines(json.dumps(part, separators=(",", ":")) + "\n" for part in documents)
    return path


def document(resource, spans):
    scopes = [{"scope": {"name": "otel_torch"}, "spans": spans}]
    return {"resourceSpans": [{"resource": {"attributes": attributes(resource)}, "scopeSpans": scopes}]}


def attributes(values):
    return [_attribute(key, tuple(value) if type(value) is list else value) for key, value in values.items()]


@functools.lru_cache(maxsize=4096, typed=True)
def _attribute(key, value):
    return {"key": key, "value": _value(value)}


def _value(value):
    if isinstance(value, tuple):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    name = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}[type(value)]
    return {name: str(value) if name == "intValue" else value}


def otlp_span(trace_id, span_id, parent_id, name, start, end, values):
    return {
        "traceId": f"{trace_id:032x}",
        "spanId": f"{span_id:016x}",
        "parentSpanId": f"{parent_id:016x}" if parent_id else "",
        "name": name,
        "kind": 1,
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(end),
        "attributes": attributes(values),
    }
