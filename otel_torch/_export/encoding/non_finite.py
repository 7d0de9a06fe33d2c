"""Turns NaN and infinite attribute values into text. One such double makes a trace unviewable in Grafana."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from otel_torch._common.spans import Attributes, Value

if TYPE_CHECKING:
    from opentelemetry.proto.common.v1.common_pb2 import AnyValue
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

# OTLP's JSON spells them so, and `float()` reads them.
_WORDS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def finite_or_text(value: Value) -> Value:
    """An array must hold one type, so a single such item turns all of its items into text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else _as_text(value)
    if isinstance(value, tuple) and value and isinstance(value[0], float):
        return value if all(map(math.isfinite, value)) else tuple(map(_as_text, value))
    return value


def all_finite_or_text(attributes: Attributes) -> dict[str, Value]:
    return {key: finite_or_text(value) for key, value in attributes.items()}


def replace_non_finite(data: TracesData) -> None:
    """Do the same in a request that was saved by an earlier release, or by another program."""
    for part in data.resource_spans:
        lists = [part.resource.attributes]
        for scope in part.scope_spans:
            lists.append(scope.scope.attributes)
            for span in scope.spans:
                lists.append(span.attributes)
                lists += (event.attributes for event in span.events)
                lists += (link.attributes for link in span.links)
        for attributes in lists:
            for attribute in attributes:
                _replace_in(attribute.value)


def _replace_in(value: AnyValue) -> None:
    kind = value.WhichOneof("value")
    if kind == "double_value" and not math.isfinite(value.double_value):
        value.string_value = _as_text(value.double_value)
    elif kind == "kvlist_value":
        for attribute in value.kvlist_value.values:
            _replace_in(attribute.value)
    elif kind == "array_value":
        items = value.array_value.values
        as_text = not all(math.isfinite(item.double_value) for item in items)
        for item in items:
            if as_text and item.HasField("double_value"):
                item.string_value = _as_text(item.double_value)
            else:
                _replace_in(item)


def _as_text(number: float) -> str:
    text = repr(float(number))
    return _WORDS.get(text, text)
