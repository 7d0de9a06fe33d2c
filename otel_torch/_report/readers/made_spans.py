"""Makes a span of something that was never one, such as a status file, for the readers to take in."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from otel_torch._common import names
from otel_torch._report.readers.formats import Document


def span_document(
    resource: Mapping[str, Any],
    name: str,
    times: tuple[int, int],
    attributes: Mapping[str, Any],
    error: str | None = None,
) -> Document:
    # The same content always gets the same ids, so a backend that is sent it twice can tell.
    ids = hashlib.sha256(repr((resource, times, attributes)).encode()).hexdigest()
    span = {
        "traceId": ids[:32],
        "spanId": ids[32:48],
        "name": name,
        "kind": 1,
        "startTimeUnixNano": str(times[0]),
        "endTimeUnixNano": str(times[1]),
        "attributes": _attributes(attributes),
        "status": {} if error is None else {"code": 2, "message": error},
    }
    scopes = [{"scope": {"name": names.SCOPE}, "spans": [span]}]
    return {"resourceSpans": [{"resource": {"attributes": _attributes(resource)}, "scopeSpans": scopes}]}


def _attributes(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in values.items()]


def _value(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, float):
        return {"doubleValue": value}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": str(value)}
