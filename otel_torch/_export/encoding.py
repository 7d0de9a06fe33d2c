"""What the protobuf and JSON encoders share: caches of encoded parts, and cutting output to size.

Most of a span is the same at every step. So an encoder encodes each site once, and for a plain span adds only
ids, times and the span's own attributes. A span with events, links or a status, or whose layers of attributes
share a key, takes the general path through `all_attributes`. An encoder belongs to one thread.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opentelemetry.trace import StatusCode

from otel_torch import _names
from otel_torch._export.limits import Limits, shortened
from otel_torch._finished import Attributes, Batch, Site, Source, SpanData, Stream, Value
from otel_torch._pacing import Pacer

# Entries in a cache before it starts afresh. Span names built from step numbers must not grow memory.
_CACHE_SIZE = 4096
_LONGEST_CACHED_TEXT = 256
# Spans encoded between looks at the clock.
_SLICE = 32
_UNSET = StatusCode.UNSET
_OWN_KEYS = frozenset(
    {
        _names.KIND,
        _names.CLOCK,
        _names.DEVICE_NAME,
        _names.DEVICE_STREAM,
        _names.DEVICE_QUEUE_NS,
        _names.HOST_DURATION_NS,
    }
)


@dataclass(slots=True)
class Document:
    """One encoded `TracesData`, which is also an export request."""

    content: bytes
    spans: int
    source: Source
    precious: bool
    steps: list[int]


class Layout:
    """Encoded parts for the batches of one source that have the same attribute keys."""

    def __init__(self, source_attributes: bytes, keys: frozenset[str], clashes: bool) -> None:
        self.source_attributes = source_attributes
        self.keys = keys
        self.clashes = clashes
        # A site's encoded part, the keys in use, and how many more attributes its spans may have.
        # The part is None where its spans need the general path.
        self.sites: dict[Site, tuple[bytes | None, frozenset[str], int]] = {}


class Encoder:
    def __init__(self, limits: Limits, closing: bytes) -> None:
        """`closing` follows a span's last attribute."""
        self._closing = closing
        self._limits = limits
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self._pairs: dict[tuple[str, Value], bytes] = {}
        self._streams: dict[Stream, bytes] = {}
        self._resource: tuple[Source, bytes] | None = None
        self._host_clock = self._attributes({_names.CLOCK: "host"})

    def documents(self, batches: Iterable[Batch], size: int, pacer: Pacer) -> Iterator[Document]:
        """Encode batches into documents of about `size` bytes. Only a larger batch is ever divided."""
        pieces: list[bytes] = []
        steps: list[int] = []
        length = 0
        first: Batch | None = None
        for batch in batches:
            if first is not None and (length >= size or not _belong_together(first, batch)):
                yield self._document(first, pieces, steps)
                pieces, steps, length = [], [], 0
            if first is None or not pieces:
                first = batch
            if batch.step is not None:
                steps.append(batch.step)
            count = len(batch.spans)
            for start in range(0, count, _SLICE):
                if length >= 2 * size:
                    yield self._document(first, pieces, steps)
                    pieces, steps, length = [], steps[-1:], 0
                length += self._encode(batch, start, min(count, start + _SLICE), pieces)
                pacer.breathe()
        if first:
            yield self._document(first, pieces, steps)

    def _encode(self, batch: Batch, start: int, stop: int, pieces: list[bytes]) -> int:
        """Add a piece for each of these spans of the batch, and return their length."""
        layout = self._layouts.get((batch.source, *batch.attributes)) or self._new_layout(batch)
        shared = layout.source_attributes + self._attributes(batch.attributes) + self._closing
        opening, length = self._opening(batch.trace_id), 0
        for index in range(start, stop):
            span = batch.spans[index]
            piece = self._span(span, opening, batch.wall_offset, self._body(span, batch, layout, shared))
            pieces.append(piece)
            length += len(piece)
        return length

    def _body(self, span: SpanData, batch: Batch, layout: Layout, shared: bytes) -> bytes:
        """All of a span but its ids and times. `shared` holds the source's and the batch's attributes."""
        site, keys, room = layout.sites.get(span.site) or self._new_site(span.site, layout)
        own = span.attributes
        if (
            site is None
            or span.events
            or span.links
            or span.status is not _UNSET
            or (own and (len(own) > room or not keys.isdisjoint(own)))
        ):
            return self._general(span, batch)
        rest = self._host_clock if span.stream is None else self._device_clock(span, span.stream)
        return site + (rest + self._attributes(own) if own else rest) + shared

    def _document(self, first: Batch, pieces: list[bytes], steps: list[int]) -> Document:
        if self._resource is None or self._resource[0] is not first.source:
            self._resource = first.source, self._encode_resource(first.source.resource)
        return Document(
            self._wrap(self._resource[1], pieces), len(pieces), first.source, first.precious, steps
        )

    def _new_layout(self, batch: Batch) -> Layout:
        layers = (batch.source.attributes, batch.attributes, _OWN_KEYS)
        keys = frozenset().union(*layers)
        layout = Layout(self._attributes(batch.source.attributes), keys, len(keys) < sum(map(len, layers)))
        if len(self._layouts) >= 16:
            self._layouts.clear()
        self._layouts[(batch.source, *batch.attributes)] = layout
        return layout

    def _new_site(self, site: Site, layout: Layout) -> tuple[bytes | None, frozenset[str], int]:
        keys = layout.keys.union(site.attributes) if site.attributes else layout.keys
        room = self._limits.span_attributes - len(keys)
        part = None
        if room >= 0 and not layout.clashes and layout.keys.isdisjoint(site.attributes):
            part = self._encode_site(site, self._attributes({_names.KIND: site.kind, **site.attributes}))
        if len(layout.sites) >= _CACHE_SIZE:
            layout.sites.clear()
        entry = layout.sites[site] = part, keys, room
        return entry

    def _device_clock(self, span: SpanData, stream: Stream) -> bytes:
        if (fixed := self._streams.get(stream)) is None:
            fixed = self._streams[stream] = self._attributes(
                {_names.CLOCK: "cuda", _names.DEVICE_NAME: stream.device, _names.DEVICE_STREAM: stream.number}
            )
        queued = self._integer(_names.DEVICE_QUEUE_NS, span.start - span.host_start)
        return fixed + queued + self._integer(_names.HOST_DURATION_NS, span.host_end - span.host_start)

    def _attributes(self, attributes: Attributes) -> bytes:
        """Attributes of a span, ready to be joined to more."""
        encoded = b""
        for pair in attributes.items():
            key, value = pair
            if type(value) is int:
                encoded += self._integer(key, value)
            elif type(value) is str and len(value) <= _LONGEST_CACHED_TEXT:
                # Only text is cached by value: True, 1 and 1.0 are equal as keys.
                encoded += self._pairs.get(pair) or self._new_pair(key, value)
            else:
                encoded += self._attribute(key, shortened(value, self._limits.span_value_length))
        return encoded

    def _new_pair(self, key: str, value: str) -> bytes:
        if len(self._pairs) >= _CACHE_SIZE:
            self._pairs.clear()
        encoded = self._pairs[key, value] = self._attribute(key, value[: self._limits.span_value_length])
        return encoded

    def _opening(self, trace_id: int) -> bytes:
        """How each span of the trace begins."""
        raise NotImplementedError

    def _span(self, span: SpanData, opening: bytes, wall_offset: int, body: bytes) -> bytes:
        """A whole span: its body, with ids and times."""
        raise NotImplementedError

    def _general(self, span: SpanData, batch: Batch) -> bytes:
        """The body of any span at all."""
        raise NotImplementedError

    def _attribute(self, key: str, value: Value) -> bytes:
        raise NotImplementedError

    def _integer(self, key: str, value: int) -> bytes:
        """The same as `_attribute`, and faster."""
        raise NotImplementedError

    def _encode_site(self, site: Site, attributes: bytes) -> bytes:
        raise NotImplementedError

    def _encode_resource(self, attributes: Attributes) -> bytes:
        raise NotImplementedError

    def _wrap(self, resource: bytes, pieces: list[bytes]) -> bytes:
        raise NotImplementedError


def _belong_together(one: Batch, other: Batch) -> bool:
    return one.source is other.source and one.precious == other.precious
