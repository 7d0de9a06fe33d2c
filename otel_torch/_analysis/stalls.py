"""Turns stall spans into episodes, and tells those that ended from those that did not."""

from __future__ import annotations

from collections import defaultdict

from otel_torch import _names
from otel_torch._analysis.breakdown import PauseInterval, pause_of
from otel_torch._analysis.model import MS, OTHER, Attempt, Pause, Stall
from otel_torch._analysis.spans import Piece, Span
from otel_torch._names import Kind, Phase

STALL = "stall"

_PHASES = {Phase.DATA, Phase.FORWARD, Phase.LOSS, Phase.GRAPH, Phase.BACKWARD, Phase.OPTIMIZER}
_PROGRESS = {Kind.PHASE, Kind.COLLECTIVE, Kind.USER, Kind.SETUP, Kind.RPC, Kind.RANK}


def find_stalls(pieces: list[Piece]) -> list[Stall]:
    reports = [(p, span) for p in pieces for span in p.spans.values() if span.kind == Kind.STALL]
    by_rank: dict[int, list[Stall]] = defaultdict(list)
    for piece, span in sorted(reports, key=lambda report: report[1].end):
        known = by_rank[piece.rank]
        # A repeated report starts where the first did, but for adjustments of the wall clock.
        if known and span.start < (known[-1].span.start + known[-1].span.end) // 2:
            known.pop()
        known.append(Stall(piece, span, None))
    spans: dict[int, list[Span]] = defaultdict(list)
    for piece in pieces:
        if piece.rank in by_rank:
            spans[piece.rank] += piece.spans.values()
    stalls = [stall for known in by_rank.values() for stall in known]
    for stall in stalls:
        stall.resumed = _resumed(stall.span, spans[stall.piece.rank])
    return stalls


def _resumed(stall: Span, spans: list[Span]) -> int | None:
    """Spans also end when a timeout or an interrupt ends the job, and that is no recovery."""
    later = [span for span in spans if span.end > stall.end and span.kind != Kind.STALL]
    if any(span.error is not None and span.start < stall.end for span in later):
        went_on = any(s.kind == Kind.RANK and s.step is not None and s.start > stall.end for s in later)
    else:
        went_on = any(span.kind in _PROGRESS and not _closed_at_exit(span, stall) for span in later)
    if not went_on:
        return None
    return min(span.start if span.start > stall.end else span.end for span in later)


def _closed_at_exit(span: Span, stall: Span) -> bool:
    """Shutdown ends the open step, and gives up on collectives that are still pending."""
    return span.start < stall.end and (span.kind == Kind.RANK or _names.TIMING in span.attributes)


def is_waiting(stall: Stall) -> bool:
    return stall.span.attributes.get(_names.STALL_COLLECTIVE_PENDING) is True


def stuck_phase(stall: Stall) -> str:
    """The innermost phase that was open, else the innermost span of the user's, else `other`."""
    names = stall.span.texts(_names.STALL_OPEN_SPANS)
    frame = ("step", "eval", OTHER, "rank", f"rank {stall.piece.rank}")
    inner = [name for name in names if name in _PHASES] or [name for name in names if name not in frame]
    return inner[-1] if inner else OTHER


def stall_pauses(attempt: Attempt) -> dict[int, list[PauseInterval]]:
    """By rank, the stalls that ended by themselves and that no checkpoint or compilation explains."""
    pauses: dict[int, list[PauseInterval]] = defaultdict(list)
    for stall in attempt.stalls:
        if stall.resumed is not None and not is_waiting(stall):
            pause = explanation(attempt, stall) or Pause(STALL, stuck_phase(stall))
            pauses[stall.piece.rank].append((stall.span.start, stall.resumed, pause))
    return pauses


def explanation(attempt: Attempt, stall: Stall) -> Pause | None:
    """The pause that was under way when the stall was reported."""
    for piece in attempt.pieces:
        if piece.rank == stall.piece.rank:
            for span in piece.spans.values():
                if span.kind in (Kind.PAUSE, Kind.SETUP) and span.start < stall.span.end - MS < span.end:
                    return pause_of(span)[2]
    return None
