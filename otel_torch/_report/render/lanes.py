"""Lays a rank's spans out in lanes, within each of which they nest. Both timelines need that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.spans import Span

_ROOTS = (Kind.STEP, Kind.EVAL, Kind.OTHER)


class Placed(NamedTuple):
    span: Span
    track: str  # such as "host", "cuda:0 stream 7" or "host, collectives"
    lane: int  # above 0 only where spans of a track overlap without nesting
    depth: int


def lay_out(spans: Iterable[Span]) -> Iterator[Placed]:
    """In order of start. Roots are left out: each only repeats the span of its lowest rank."""
    tracks: dict[str, list[list[Span]]] = {}
    for span in sorted(spans, key=lambda span: (span.start, -span.end, span.kind != Kind.RANK)):
        if span.kind in _ROOTS:
            continue
        track = "host"
        if names.DEVICE_NAME in span.attributes:
            track = f"{span.text(names.DEVICE_NAME)} stream {span.text(names.DEVICE_STREAM)}"
        if span.kind == Kind.COLLECTIVE:
            track += ", collectives"
        lanes = tracks.setdefault(track, [])
        for lane, open_spans in enumerate(lanes):
            while open_spans and open_spans[-1].end <= span.start:
                open_spans.pop()
            # One collective may lie within another's time, but it is never a part of it.
            if not open_spans or (span.end <= open_spans[-1].end and span.kind != Kind.COLLECTIVE):
                yield Placed(span, track, lane, len(open_spans))
                open_spans.append(span)
                break
        else:
            yield Placed(span, track, len(lanes), 0)
            lanes.append([span])
