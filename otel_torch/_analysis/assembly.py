"""Builds a run from its spans: attempts, steps joined across ranks and traces, and each rank's time."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise

from otel_torch import _names
from otel_torch._analysis.attempts import by_attempt
from otel_torch._analysis.breakdown import PauseInterval, divide, pause_of
from otel_torch._analysis.collectives import Calls
from otel_torch._analysis.model import Attempt, Run, Share, Step
from otel_torch._analysis.numbers import median
from otel_torch._analysis.spans import Piece, Span, SpanStore
from otel_torch._analysis.stalls import find_stalls, stall_pauses
from otel_torch._analysis.weights import mark_warm_up, weigh
from otel_torch._names import Kind


def assemble(store: SpanStore, run_id: str) -> Run:
    attempts = [_attempt(name, pieces, store.steps) for name, pieces in by_attempt(store, run_id)]
    if store.steps is not None:
        attempts = [attempt for attempt in attempts if attempt.steps or attempt.stalls]
    attempts.sort(key=lambda attempt: attempt.start)
    steps = [step for attempt in attempts for step in attempt.steps]
    measured = [step for step in steps if not step.warm_up]
    typical = [step for step in measured if step.typical] or measured
    steps_run = sum(attempt.steps_run for attempt in attempts)
    return Run(
        run_id,
        attempts,
        steps,
        sorted({rank for attempt in attempts for rank in attempt.machines}),
        measured,
        median(step.duration for step in typical),
        (max(step.end for step in steps) - steps[0].start) / steps_run if steps else 0,
        steps_run,
    )


def _attempt(name: str, pieces: list[Piece], window: range | None) -> Attempt:
    machines = {piece.rank: piece.process.machine for piece in pieces}
    attempt = Attempt(name, pieces, max(piece.process.world_size for piece in pieces), machines)
    calls = Calls(attempt)
    attempt.offsets, attempt.stages = calls.clock_offsets(), calls.stages()
    attempt.last_arrivals = calls.last_arrivals()

    shares, loose = [], []
    for piece in pieces:
        spans = [span for span in piece.spans.values() if span.kind == Kind.RANK]
        shares += [Share(piece, span, span.end, attempt.stages.get(piece.rank, 0)) for span in spans]
        if not spans:
            loose.append(piece)
    attempt.steps = _steps(attempt, [share for share in shares if share.span.step is not None])
    attempt.passes = [share for share in shares if share.span.step is None]
    attempt.stalls = find_stalls(pieces)
    if window is not None:
        loose = _keep_within_steps(attempt, loose)
        shares = [*attempt.passes, *(share for step in attempt.steps for share in step.shares.values())]
    offsets = {rank: attempt.offset(rank) for rank in machines}
    attempt.start = min((piece.start - offsets[piece.rank] for piece in attempt.pieces), default=0)
    attempt.end = max((piece.end - offsets[piece.rank] for piece in attempt.pieces), default=0)

    _divide_all(attempt, shares, loose, calls.transfer_times())
    for step in attempt.steps:
        times = [(s.span.start - offsets[r], s.end - offsets[r]) for r, s in step.shares.items()]
        step.start = max([start for start, _ in times])
        step.duration = max([end for _, end in times]) - step.start
    weigh(attempt)
    mark_warm_up(attempt, window)
    return attempt


def _steps(attempt: Attempt, shares: list[Share]) -> list[Step]:
    """Traces with one number are one step, unless they share a rank: then the number was used again."""
    traces: dict[tuple[str, int], dict[int, Share]] = defaultdict(dict)
    for share in sorted(shares, key=lambda share: share.span.start - attempt.offset(share.piece.rank)):
        traces[share.piece.trace_id, share.span.step or 0][share.piece.rank] = share
    steps = []
    open_steps: dict[int, list[Step]] = defaultdict(list)
    for (_, number), part in traces.items():
        same = open_steps[number]
        if step := next((step for step in same if step.shares.keys().isdisjoint(part)), None):
            step.shares.update(part)
        else:
            steps.append(Step(number, attempt, part))
            # Split traces of one step begin together, so only the latest few can lack this one.
            same[:] = [*same[-3:], steps[-1]]
    return steps


def _keep_within_steps(attempt: Attempt, loose: list[Piece]) -> list[Piece]:
    """Spans without a step number pass a filter on steps, so they are filtered here by time."""
    spans = [(r, share.span) for step in attempt.steps for r, share in step.shares.items()]
    spans += [(stall.piece.rank, stall.span) for stall in attempt.stalls if stall.span.step is not None]
    first = min((span.start - attempt.offset(rank) for rank, span in spans), default=0)
    last = max((span.end - attempt.offset(rank) for rank, span in spans), default=0)

    def within(piece: Piece) -> bool:
        offset = attempt.offset(piece.rank)
        return piece.start - offset <= last and piece.end - offset > first

    attempt.pieces = list(filter(within, attempt.pieces))
    attempt.passes = [share for share in attempt.passes if within(share.piece)]
    attempt.stalls = [stall for stall in attempt.stalls if within(stall.piece)]
    return list(filter(within, loose))


def _divide_all(
    attempt: Attempt, shares: list[Share], loose: list[Piece], transfers: Mapping[Span, int]
) -> None:
    pauses: dict[int, list[PauseInterval]] = defaultdict(list, stall_pauses(attempt))
    for piece in loose:
        spans = piece.spans.values()
        pauses[piece.rank] += [pause_of(span) for span in spans if span.kind in (Kind.PAUSE, Kind.SETUP)]
    by_rank = {rank: _Intervals(intervals) for rank, intervals in pauses.items() if intervals}
    alone = len(attempt.machines) == 1 and attempt.world_size == 1
    if not alone:
        _close_gaps(shares, loose)
    for share in shares:
        intervals = by_rank.get(share.piece.rank)
        divide(share, transfers, intervals.overlapping(share) if intervals else (), alone)
    attempt.sample_every = max([1, *(share.span.number(_names.SAMPLE_EVERY) or 1 for share in shares)])


def _close_gaps(shares: list[Share], loose: list[Piece]) -> None:
    """Steps that are marked by hand leave time between them, and the other ranks wait for that too."""
    by_rank: dict[int, list[Share]] = defaultdict(list)
    for share in sorted(shares, key=lambda share: share.span.start):
        by_rank[share.piece.rank].append(share)
    spans: dict[int, list[Span]] = defaultdict(list)
    for piece in loose:
        spans[piece.rank] += piece.spans.values()
    for rank, own in by_rank.items():
        others = sorted(spans[rank], key=lambda span: span.start)
        starts = [span.start for span in others]
        for share, following in pairwise(own):
            number, start = share.span.step, following.span.start
            if start > share.end and number is not None and following.span.step == number + 1:
                share.afterwards = others[bisect_left(starts, share.end) : bisect_left(starts, start)]
                share.end = start


class _Intervals:
    def __init__(self, intervals: Iterable[PauseInterval]) -> None:
        self._intervals = sorted(intervals)
        self._reach = list(accumulate((end for _, end, _ in self._intervals), max))

    def overlapping(self, share: Share) -> list[PauseInterval]:
        first, last = bisect_left(self._reach, share.span.start), bisect_left(self._intervals, (share.end,))
        return [interval for interval in self._intervals[first:last] if interval[1] > share.span.start]
