"""The standard variables that limit a span's attributes, events and links."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from otel_torch._common.faults import warn_once
from otel_torch._common.spans import Attributes, Batch, FinishedSpan, Value, all_attributes
from otel_torch._export.encoding.non_finite import finite_or_text

_DEFAULT_COUNT = 128


class Bounded(NamedTuple):
    attributes: Attributes
    dropped: int


class LimitedSpan(NamedTuple):
    """The parts of a span that limits apply to."""

    attributes: Bounded
    events: list[tuple[str, int, Bounded]]  # name, Unix time
    dropped_events: int
    links: list[tuple[int, int, Bounded]]  # trace id, span id
    dropped_links: int


@dataclass(frozen=True)
class Limits:
    span_attributes: int = _DEFAULT_COUNT
    event_attributes: int = _DEFAULT_COUNT
    link_attributes: int = _DEFAULT_COUNT
    events: int = _DEFAULT_COUNT
    links: int = _DEFAULT_COUNT
    span_value_length: int = sys.maxsize
    value_length: int = sys.maxsize  # in events and links

    @classmethod
    def from_environment(cls) -> Limits:
        attributes = _read("OTEL_ATTRIBUTE_COUNT_LIMIT", _DEFAULT_COUNT)
        length = _read("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", sys.maxsize)
        return cls(
            _read("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", attributes),
            _read("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", attributes),
            _read("OTEL_LINK_ATTRIBUTE_COUNT_LIMIT", attributes),
            _read("OTEL_SPAN_EVENT_COUNT_LIMIT", _DEFAULT_COUNT),
            _read("OTEL_SPAN_LINK_COUNT_LIMIT", _DEFAULT_COUNT),
            _read("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", length),
            length,
        )

    def apply(self, span: FinishedSpan, batch: Batch) -> LimitedSpan:
        """Keep the newest events and links, as the SDK does, but the first attributes: those are ours."""
        dropped_events = max(len(span.events) - self.events, 0)
        dropped_links = max(len(span.links) - self.links, 0)
        return LimitedSpan(
            _bounded(all_attributes(span, batch), self.span_attributes, self.span_value_length),
            [
                (name, time + batch.wall_offset, _bounded(given, self.event_attributes, self.value_length))
                for name, time, given in span.events[dropped_events:]
            ],
            dropped_events,
            [
                (trace_id, span_id, _bounded(given, self.link_attributes, self.value_length))
                for trace_id, span_id, given in span.links[dropped_links:]
            ],
            dropped_links,
        )


def exported_value(value: Value, length: int) -> Value:
    """The value as it is sent: NaN and infinities as text, and text cut to `length`."""
    value = finite_or_text(value)
    if isinstance(value, str):
        return value[:length]
    if isinstance(value, tuple) and value and isinstance(value[0], str):
        return tuple(item[:length] for item in value)
    return value


def _bounded(attributes: Attributes, count: int, length: int) -> Bounded:
    kept = {key: exported_value(value, length) for key, value in islice(attributes.items(), count)}
    return Bounded(kept, len(attributes) - len(kept))


def _read(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text.isdecimal():
        return int(text)
    if text:
        warn_once("%s accepts a whole number from 0, not %r; ignoring it", variable, text)
    return default
