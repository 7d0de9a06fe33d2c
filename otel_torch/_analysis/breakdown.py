"""Divides a rank's time into work by phase, pauses, waiting and communication.

It goes by times, not by parents: a parent may be another library's span, or may never have arrived.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import itemgetter

from otel_torch import _names
from otel_torch._analysis.blocking import blocked_intervals
from otel_torch._analysis.model import OTHER, Pause, Share
from otel_torch._analysis.numbers import Interval, covered, union
from otel_torch._analysis.spans import Span
from otel_torch._names import Kind, Phase

PauseInterval = tuple[int, int, Pause]
# Start, minus the end so that the outer sorts first, owner, and whether it gives way inside a firm one.
_Layer = tuple[int, int, str | Pause | None, bool]

SETUP = "setup"
# Where waiting hides when no collective shows it.
_WAITING_PLACES = frozenset({Phase.BACKWARD, OTHER})
_ORDER = itemgetter(0, 1)


def pause_of(span: Span) -> PauseInterval:
    cause = span.text(_names.PAUSE_CAUSE) or (SETUP if span.kind == Kind.SETUP else span.name)
    return span.start, span.end, Pause(cause, span.name, span.text(_names.PAUSE_DETAIL))


def divide(share: Share, transfers: Mapping[Span, int], pauses: Iterable[PauseInterval], alone: bool) -> None:
    """Fill in the share. `pauses` are those that overlap it from other traces."""
    layers: list[_Layer] = [(start, -end, pause, False) for start, end, pause in pauses]
    phases, collectives, folded = [], [], []
    marks: list[int] = []
    for span in (*share.piece.spans.values(), *share.afterwards):
        kind = span.kind
        if span.attributes and _names.BUSY_NS in span.attributes:
            folded.append(span)
        elif kind == Kind.PHASE:
            phases.append(span)
            layers.append((span.start, -span.end, span.name, False))
            marks += span.start, span.end
        elif kind == Kind.COLLECTIVE:
            collectives.append(span)
            marks.append(span.start)
        elif kind == Kind.PAUSE or kind == Kind.SETUP:
            layers.append((span.start, -span.end, pause_of(span)[2], False))
        elif kind == Kind.USER or kind == Kind.RPC:
            layers.append((span.start, -span.end, span.name, True))
            marks += span.start, span.end
        elif kind == Kind.MODULE:
            marks += span.start, span.end

    blocked: list[Interval] = []
    moving: list[Interval] = []
    if collectives:
        blocked = blocked_intervals(share, collectives, phases, sorted(marks), transfers)
        layers += [(start, -end, None, False) for start, end in blocked]
        moving = union([(span.end - transfers.get(span, 0), span.end) for span in collectives])
        share.transfers = sum([end - start for start, end in moving])
    elif not alone:
        share.unsure = _WAITING_PLACES

    times = _self_times(layers, share.span.start, share.end)
    if held := times.pop(None, 0):
        share.communication = min(held, _overlap(blocked, moving))
        share.waiting = held - share.communication
    for owner, time in times.items():
        if isinstance(owner, str):
            share.work[owner] = time
        elif owner and time:
            share.pauses[owner] = time
    for span in folded:
        if span.kind == Kind.PHASE:
            _unfold(share, span, blocked)


def _self_times(layers: list[_Layer], begin: int, finish: int) -> dict[str | Pause | None, int]:
    """Each moment goes to the layer that began last among those open."""
    times: dict[str | Pause | None, int] = {OTHER: 0}
    layers.sort(key=_ORDER)
    layers.append((finish, -finish, OTHER, True))
    below: list[tuple[int, str | Pause | None, bool]] = []
    until, gives_way, now = finish + 1, True, begin
    owner: str | Pause | None = OTHER
    for start, minus_end, new_owner, new_gives_way in layers:
        start = min(start, finish)
        while until <= start:
            if until > now:
                times[owner] += until - now
                now = until
            until, owner, gives_way = below.pop()
        if start > now:
            times[owner] += start - now
            now = start
        if gives_way or not new_gives_way:
            below.append((until, owner, gives_way))
            until, owner, gives_way = -minus_end, new_owner, new_gives_way
            times.setdefault(owner, 0)
    return times


def _overlap(first: list[Interval], second: list[Interval]) -> int:
    both = first + second
    return sum([end - start for start, end in both]) - covered(both)


def _unfold(share: Share, span: Span, blocked: list[Interval]) -> None:
    """A span for many calls covers the gaps between them too, so only its busy time is its own."""
    spans = share.piece.spans
    children = union((child.start, child.end) for child in spans.values() if child.parent_id == span.span_id)
    busy = (span.number(_names.BUSY_NS) or 0) - _overlap(children, blocked)
    parent = spans.get(span.parent_id)
    around = parent.name if parent and parent.name in share.work else OTHER
    moved = max(0, min(busy, share.work[around]))
    share.work[around] -= moved
    share.work[span.name] = share.work.get(span.name, 0) + moved
