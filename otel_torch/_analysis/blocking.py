"""When a rank did nothing but wait for a collective. A span only says when the call was in flight."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping

from otel_torch import _names
from otel_torch._analysis.model import OTHER, Share
from otel_torch._analysis.numbers import Interval, union
from otel_torch._analysis.spans import Span
from otel_torch._names import Phase, Timing


def blocked_intervals(
    share: Share, collectives: list[Span], phases: list[Span], marks: list[int], transfers: Mapping[Span, int]
) -> list[Interval]:
    """`marks` are the moments at which the rank is known to have been active, in order."""
    phases.sort(key=lambda span: span.start)
    starts = [span.start for span in phases]

    def phase_at(time: int) -> Span | None:
        index = bisect_right(starts, time) - 1
        return phases[index] if index >= 0 and time < phases[index].end else None

    placed = [(span, phase_at(span.start)) for span in collectives]
    # Tensor parallelism reduces in both directions, and waits at once.
    in_forward = {_group(span) for span, phase in placed if _reduces_in(Phase.FORWARD, span, phase)}
    own_stream = (phases[0] if phases else share.span).attributes.get(_names.DEVICE_STREAM)
    beside: dict[object, list[Span]] = {}
    buckets: dict[Span | None, list[Span]] = {}
    blocked: list[Interval] = []
    for span, phase in placed:
        if own_stream is not None and span.attributes.get(_names.DEVICE_STREAM, own_stream) != own_stream:
            if not _is_point_to_point(span):
                beside.setdefault((_group(span), span.name), []).append(span)
                continue
        elif _reduces_in(Phase.BACKWARD, span, phase) and _group(span) not in in_forward:
            buckets.setdefault(phase, []).append(span)
            continue
        if _is_untimed(span):
            share.unsure |= {phase.name if phase else OTHER}
            continue
        # A call that blocks has one quiet stretch. One that does not is waited for in its last.
        following = bisect_right(marks, span.start)
        first = (span.start, min(span.end, marks[following]) if following < len(marks) else span.end)
        last = _last_quiet(span.start, span.end, marks)
        if _is_point_to_point(span) and phase_at(last[0]) not in (phase, None):
            last = first  # It merely finished during the next microbatch.
        blocked.append(first if first[1] - first[0] > last[1] - last[0] else last)
    for backward, spans in buckets.items():
        blocked += _after_last_bucket(backward or share.span, spans, marks)
    for spans in beside.values():
        share.side_streams = True
        blocked += _leads_given_up(spans, transfers)
    return union(blocked)


def _after_last_bucket(backward: Span, buckets: list[Span], marks: list[int]) -> Iterator[Interval]:
    """Gradient buckets travel while backward computes. It waits only once it has launched the last."""
    launched = max([span.start for span in buckets])
    done = backward.end if _is_untimed(buckets[-1]) else max([span.end for span in buckets])
    yield launched, min(done, backward.end)
    if done > backward.end:
        yield _last_quiet(backward.end, done, marks)


def _leads_given_up(calls: list[Span], transfers: Mapping[Span, int]) -> Iterator[Interval]:
    """Like calls on a stream of their own, where nothing shows whether compute went on meanwhile.

    A call outlasts its transfer by the rank's lead over the last to arrive. A rank can keep a lead through
    many calls without ever blocking, so only the lead that it loses counts as waiting.
    """
    calls.sort(key=lambda span: span.start)
    met = [span.end - transfers.get(span, 0) for span in calls]
    leads = [time - span.start for time, span in zip(met, calls, strict=True)]
    for time, lead, next_lead in zip(met, leads, [*leads[1:], 0], strict=True):
        yield time - (lead - next_lead), time
    # Nothing is left to hide the last transfer.
    yield met[-1], calls[-1].end


def _last_quiet(start: int, end: int, marks: list[int]) -> Interval:
    return max(start, marks[max(bisect_left(marks, end) - 1, 0)]), end


def _reduces_in(name: str, span: Span, phase: Span | None) -> bool:
    return phase is not None and phase.name == name and span.name == "all_reduce"


def _group(span: Span) -> str:
    return span.text(_names.COLLECTIVE_GROUP)


def _is_untimed(span: Span) -> bool:
    return span.attributes.get(_names.TIMING) == Timing.LAUNCH_ONLY


def _is_point_to_point(span: Span) -> bool:
    return span.name in ("send", "recv")
