"""What the protobuf and JSON encoders share: caches of encoded parts, and cutting the output to size.

An encoded span is its ids and times, its *body* (name, kind, attributes, events, links and status), and the
attributes that it shares with its batch. Most of a body is the same at every step, so it is encoded once for
each template. A span with events, links or a status, or whose attributes repeat a key or pass a limit, is
encoded in full. An encoder belongs to one thread.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from opentelemetry.trace import StatusCode

from otel_torch._common import names
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import (
    Attributes,
    Batch,
    FinishedSpan,
    ProcessResource,
    SpanTemplate,
    Stream,
    Value,
)
from otel_torch._export.encoding.limits import Limits, exported_value

# Entries in a cache before it is emptied. Span names built from step numbers must not grow memory.
_CACHE_SIZE = 4096
_LONGEST_CACHED_TEXT = 256
# Spans that are encoded between two checks of the time and of the document's size.
_SLICE = 32
_UNSET = StatusCode.UNSET
_KIND_AND_CLOCK_KEYS = frozenset(
    {
        names.KIND,
        names.CLOCK,
        names.DEVICE_NAME,
        names.DEVICE_STREAM,
        names.DEVICE_QUEUE_NS,
        names.HOST_DURATION_NS,
    }
)


@dataclass(slots=True)
class Document:
    """One encoded `TracesData`, which is also an export request."""

    content: bytes
    spans: int
    source: ProcessResource
    precious: bool
    steps: list[int]


class _CachedTemplate(NamedTuple):
    encoded: bytes  # name, kind, and the template's and the process's attributes
    keys: frozenset[str]  # that a span's own attributes must not repeat
    room: int  # how many attributes of its own a span may have; negative if `encoded` cannot be used


class Encoder(ABC):
    def __init__(self, limits: Limits, attributes_end: bytes) -> None:
        """`attributes_end` follows a span's last attribute."""
        self._limits = limits
        self._attributes_end = attributes_end
        self._source: ProcessResource | None = None
        self._resource = b""
        # The keys of the attributes of all batches of this source so far. There are only a few.
        self._batch_keys: set[str] = set()
        self._templates: dict[SpanTemplate, _CachedTemplate] = {}
        # For spans on the host's clock with no attributes of their own, which most are.
        self._plain_bodies: dict[SpanTemplate, bytes] = {}
        self._streams: dict[Stream, bytes] = {}
        self._texts: dict[tuple[str, Value], bytes] = {}
        self._host_clock = self._attributes({names.CLOCK: "host"})

    def documents(self, batches: Iterable[Batch], size: int, pacer: Pacer) -> Iterator[Document]:
        """Encode batches into documents of about `size` bytes. Only a larger batch is ever divided."""
        for (source, precious), group in groupby(batches, attrgetter("source", "precious")):
            self._set_source(source)
            pieces: list[bytes] = []  # one for each span
            steps: list[int] = []
            length = unpaced = 0
            for batch in group:
                limit = size
                for spans in (batch.spans,) if len(batch.spans) <= _SLICE else _slices(batch.spans):
                    if length >= limit:
                        yield Document(self._document(pieces), len(pieces), source, precious, steps)
                        pieces, steps, length = [], [], 0
                    limit = 2 * size
                    length += self._append_spans(pieces, spans, batch)
                    if batch.step is not None and batch.step not in steps[-1:]:
                        steps.append(batch.step)
                    if (unpaced := unpaced + len(spans)) >= _SLICE:
                        unpaced = 0
                        pacer.maybe_yield()
            yield Document(self._document(pieces), len(pieces), source, precious, steps)

    def _set_source(self, source: ProcessResource) -> None:
        if source is not self._source:
            self._source, self._resource = source, self._encode_resource(source.resource)
            self._batch_keys.clear()
            self._forget_templates()

    def _append_spans(self, pieces: list[bytes], spans: Sequence[FinishedSpan], batch: Batch) -> int:
        """Add a piece for each of these spans of the batch, and return their length."""
        shared = self._attributes_end
        if batch.attributes:
            if not self._batch_keys.issuperset(batch.attributes):
                self._batch_keys.update(batch.attributes)
                self._forget_templates()
            shared = self._attributes(batch.attributes) + shared
        trace_id, wall_offset, length = self._trace_id(batch.trace_id), batch.wall_offset, 0
        for span in spans:
            if span.events or span.links or span.status is not _UNSET:
                body = self._full_body(span, batch)
            elif span.attributes or span.stream or not (plain := self._plain_bodies.get(span.template)):
                body = self._body(span, batch, shared)
            else:
                body = plain + shared
            pieces.append(piece := self._span(span, trace_id, wall_offset, body))
            length += len(piece)
        return length

    def _body(self, span: FinishedSpan, batch: Batch, shared: bytes) -> bytes:
        """The body of a span with no events, links or status. `shared` is the batch's attributes."""
        body, keys, room = self._templates.get(span.template) or self._cache_template(span.template, batch)
        own = span.attributes
        if room < 0 or (own and (len(own) > room or not keys.isdisjoint(own))):
            return self._full_body(span, batch)
        clock = self._host_clock if span.stream is None else self._device_clock(span, span.stream)
        return b"".join((body, clock, self._attributes(own) if own else b"", shared))

    def _cache_template(self, template: SpanTemplate, batch: Batch) -> _CachedTemplate:
        process = batch.source.attributes
        layers = (process, self._batch_keys, _KIND_AND_CLOCK_KEYS, template.attributes)
        keys = frozenset().union(*layers)
        repeats_a_key = len(keys) < sum(map(len, layers))
        room = -1 if repeats_a_key else self._limits.span_attributes - len(keys)
        attributes = self._attributes({names.KIND: template.kind, **template.attributes, **process})
        if len(self._templates) >= _CACHE_SIZE:
            self._forget_templates()
        cached = self._templates[template] = _CachedTemplate(
            self._encode_template(template, attributes), keys, room
        )
        if room >= 0:
            self._plain_bodies[template] = cached.encoded + self._host_clock
        return cached

    def _forget_templates(self) -> None:
        self._templates.clear()
        self._plain_bodies.clear()

    def _device_clock(self, span: FinishedSpan, stream: Stream) -> bytes:
        """The attributes of a span that was timed on a device."""
        if (device := self._streams.get(stream)) is None:
            device = self._streams[stream] = self._attributes(
                {names.CLOCK: "cuda", names.DEVICE_NAME: stream.device, names.DEVICE_STREAM: stream.number}
            )
        return device + self._host_times(span.start - span.host_start, span.host_end - span.host_start)

    def _attributes(self, attributes: Attributes) -> bytes:
        """Attributes of a span, ready to be joined to more."""
        encoded = b""
        for pair in attributes.items():
            key, value = pair
            if type(value) is int:
                encoded += self._integer(key, value)
            elif type(value) is str and len(value) <= _LONGEST_CACHED_TEXT:
                # Only text is cached by value: True, 1 and 1.0 are equal as keys.
                encoded += self._texts.get(pair) or self._cache_text(key, value)
            else:
                encoded += self._attribute(key, exported_value(value, self._limits.span_value_length))
        return encoded

    def _cache_text(self, key: str, value: str) -> bytes:
        if len(self._texts) >= _CACHE_SIZE:
            self._texts.clear()
        encoded = self._texts[key, value] = self._attribute(key, value[: self._limits.span_value_length])
        return encoded

    @abstractmethod
    def _document(self, spans: list[bytes]) -> bytes:
        """A whole document, from `self._resource` and what `_span` returned."""

    @abstractmethod
    def _encode_resource(self, attributes: Attributes) -> bytes: ...

    @abstractmethod
    def _trace_id(self, trace_id: int) -> bytes: ...

    @abstractmethod
    def _span(self, span: FinishedSpan, trace_id: bytes, wall_offset: int, body: bytes) -> bytes:
        """A whole span: its ids and times, and the given body."""

    @abstractmethod
    def _full_body(self, span: FinishedSpan, batch: Batch) -> bytes:
        """The body of any span, with the batch's attributes. It uses no cache."""

    @abstractmethod
    def _encode_template(self, template: SpanTemplate, attributes: bytes) -> bytes:
        """The start of a body. More attributes may follow."""

    @abstractmethod
    def _attribute(self, key: str, value: Value) -> bytes: ...

    @abstractmethod
    def _integer(self, key: str, value: int) -> bytes:
        """The same as `_attribute`, and faster."""

    @abstractmethod
    def _host_times(self, queued: int, duration: int) -> bytes:
        """The attributes `DEVICE_QUEUE_NS` and `HOST_DURATION_NS`, which nearly every span of a GPU has."""


def _slices(spans: Sequence[FinishedSpan]) -> Iterator[Sequence[FinishedSpan]]:
    return (spans[start : start + _SLICE] for start in range(0, len(spans), _SLICE))
