"""Divides a rank's time into work by phase, pauses, waiting and communication.

It goes by times, not by parents: a parent may be another library's span, or may never have arrived.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from operator import itemgetter

from otel_torch import _names
from otel_torch._analysis.collectives import is_point_to_point
from otel_torch._analysis.model import OTHER, Pause, Share
from otel_torch._analysis.numbers import covered, union
from otel_torch._analysis.spans import Span
from otel_torch._names import Kind, Phase, Timing

Interval = tuple[int, int]
PauseInterval = tuple[int, int, Pause]
# Start, minus the end so that the outer sorts first, owner, and whether it gives way inside a firm one.
_Layer = tuple[int, int, str | Pause | None, bool]

SETUP = "setup"
_BACKWARD = frozenset({Phase.BACKWARD})
_ORDER = itemgetter(0, 1)


def pause_of(span: Span) -> PauseInterval:
    cause = span.text(_names.PAUSE_CAUSE) or (SETUP if span.kind == Kind.SETUP else span.name)
    return span.start, span.end, Pause(cause, span.name, span.text(_names.PAUSE_DETAIL))


def divide(share: Share, transfers: Mapping[Span, int], pauses: Iterable[PauseInterval], alone: bool) -> None:
    """Fill in the share. `pauses` are those that overlap it from other traces."""
    layers: list[_Layer] = [(start, -end, pause, False) for start, end, pause in pauses]
    phases, collectives, folded, marks = [], [], [], []
    for span in share.piece.spans.values():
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
        blocked = _blocked(share, collectives, phases, sorted(marks))
        layers += [(start, -end, None, False) for start, end in blocked]
        moving = union([(max(c.start, c.end - transfers.get(c, c.end)), c.end) for c in collectives])
        share.transfers = sum([end - start for start, end in moving])
    elif not alone:
        share.unsure = _BACKWARD

    times = _self_times(layers, share.span.start, share.span.end)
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
    below = []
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


def _blocked(share: Share, collectives: list[Span], phases: list[Span], marks: list[int]) -> list[Interval]:
    """When the rank did nothing but wait for a collective. `marks` are moments at which it was active."""
    phases.sort(key=lambda span: span.start)
    starts = [span.start for span in phases]
    placed = [(span, _phase_at(span.start, phases, starts)) for span in collectives]
    # Tensor parallelism reduces in both directions, and waits at once.
    in_forward = {_reduced_group(span) for span, phase in placed if phase and phase.name == Phase.FORWARD}
    buckets: dict[Span, list[Span]] = {}
    blocked = []
    for span, phase in placed:
        if phase and phase.name == Phase.BACKWARD and _reduced_group(span) not in (None, *in_forward):
            buckets.setdefault(phase, []).append(span)
            continue
        if span.attributes.get(_names.TIMING) == Timing.LAUNCH_ONLY:
            share.unsure |= {phase.name if phase else OTHER}
            continue
        # A call that blocks has one quiet stretch. One that does not is waited for in its last.
        following = bisect_right(marks, span.start)
        first = (span.start, min(span.end, marks[following]) if following < len(marks) else span.end)
        last = _last_quiet(span.start, span.end, marks)
        if is_point_to_point(span) and _phase_at(last[0], phases, starts) not in (phase, None):
            last = first  # It merely finished during the next microbatch.
        blocked.append(first if first[1] - first[0] > last[1] - last[0] else last)
    for backward, spans in buckets.items():
        # Gradient buckets travel while backward computes; it waits only after launching the last.
        launched, done = max([span.start for span in spans]), max([span.end for span in spans])
        if spans[-1].attributes.get(_names.TIMING) == Timing.LAUNCH_ONLY:
            done = backward.end
        blocked.append((launched, min(done, backward.end)))
        if done > backward.end:
            blocked.append(_last_quiet(backward.end, done, marks))
    return union(blocked)


def _reduced_group(span: Span) -> str | None:
    return span.text(_names.COLLECTIVE_GROUP) if span.name == "all_reduce" else None


def _last_quiet(start: int, end: int, marks: list[int]) -> Interval:
    return max(start, marks[max(bisect_left(marks, end) - 1, 0)]), end


def _phase_at(time: int, phases: list[Span], starts: list[int]) -> Span | None:
    index = bisect_right(starts, time) - 1
    return phases[index] if index >= 0 and time < phases[index].end else None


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
