"""Turns stall spans into episodes, and tells those that ended from those that did not."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.analysis.stacks import code_in
from otel_torch._report.model import OTHER, PHASES, SETUP, Pause, Stall
from otel_torch._report.spans import Array, Span, Spans

_PROGRESS = (Kind.PHASE, Kind.COLLECTIVE, Kind.USER, Kind.SETUP, Kind.RPC, Kind.RANK, Kind.GENERATION)


def find_stalls(spans: Spans, attempt_of_label: Array) -> list[Stall]:
    episodes: dict[tuple[int, int], list[Span]] = defaultdict(list)
    for span in sorted(spans.get(spans.rows_of(Kind.STALL)), key=lambda span: (span.rank, span.end)):
        known = episodes[int(attempt_of_label[spans.attempt.codes[span.row]]), span.rank]
        # A repeated report starts where the first did, but for adjustments of the wall clock.
        if known and span.start < (known[-1].start + known[-1].end) // 2:
            known.pop()
        known.append(span)
    if not episodes:
        return []
    earliest = min(span.start for known in episodes.values() for span in known)
    rows = np.flatnonzero((spans.end > earliest) & ~spans.kind.among(Kind.STALL, Kind.PROCESS))
    rows = rows[np.argsort(spans.rank[rows], kind="stable")]
    ranks, stalls = spans.rank[rows], []
    for (attempt, rank), known in episodes.items():
        own = rows[slice(*np.searchsorted(ranks, np.array([rank, rank + 1], ranks.dtype)))]
        own = own[attempt_of_label[spans.attempt.codes[own]] == attempt]
        for span in known:
            is_waiting = span.attributes.get(names.STALL_COLLECTIVE_PENDING) is True
            resumed, pause = _resumed(spans, span, own), _pause_under_way(spans, span, own)
            stalls.append(Stall(span, attempt, stuck_phase(span), is_waiting, resumed, pause))
    return stalls


def pause_of(span: Span) -> Pause:
    cause = span.text(names.PAUSE_CAUSE) or (SETUP if span.kind == Kind.SETUP else span.name)
    return Pause(cause, span.name, span.text(names.PAUSE_DETAIL))


def whereabouts(stall: Stall) -> dict[str, Any]:
    """For a finding's details: the phase, the stack, and the innermost frame of the user's own code."""
    stack = stall.span.text(names.STACKTRACE)
    return {"stalled_in": stall.phase, "stack": stack, "frame": next(iter(code_in(stack)), None)}


def _resumed(spans: Spans, stall: Span, own: Array) -> int | None:
    """Spans also end when a timeout or an interrupt ends the job, and that is no recovery."""
    later = own[spans.end[own] > stall.end]
    kind, start, was_open = spans.kind.take(later), spans.start[later], spans.start[later] < stall.end
    if (spans.failed[later] & was_open).any():
        went_on = kind.among(Kind.RANK) & spans.has_step[later] & (start > stall.end)
    else:
        # Shutdown ends the open step, and gives up on collectives that are still pending.
        closed_at_exit = was_open & (
            kind.among(Kind.RANK) | (spans.attribute(names.TIMING, later).codes >= 0)
        )
        went_on = kind.among(*_PROGRESS) & ~closed_at_exit
    return int(np.where(start > stall.end, start, spans.end[later]).min()) if went_on.any() else None


def _pause_under_way(spans: Spans, stall: Span, own: Array) -> Pause | None:
    """One that fills most of the stall. A slow import sets off many short garbage collections."""
    pauses = own[spans.kind.take(own).among(Kind.PAUSE, Kind.SETUP)]
    shared = np.minimum(spans.end[pauses], stall.end) - np.maximum(spans.start[pauses], stall.start)
    found = pauses[2 * shared > stall.end - stall.start]
    return pause_of(spans.get(found[[spans.start[found].argmax()]])[0]) if len(found) else None


def stuck_phase(stall: Span, besides: str = "") -> str:
    """The innermost phase that was open, else the innermost span of the user's, else none."""
    opened = stall.texts(names.STALL_OPEN_SPANS)
    frame = (Kind.STEP, Kind.EVAL, Kind.OTHER, Kind.RANK, f"rank {stall.rank}", besides)
    inner = [name for name in opened if name in PHASES] or [name for name in opened if name not in frame]
    return inner[-1] if inner else OTHER
