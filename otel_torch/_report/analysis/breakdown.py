"""Divides each rank's time into work by phase, pauses, waiting and communication."""

from __future__ import annotations

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind, Phase
from otel_torch._report.analysis.timeline import Timeline, in_blocks
from otel_torch._report.arrays import group_ids, group_sum, ratio
from otel_torch._report.model import (
    COMMUNICATION_COLUMN,
    OTHER,
    OTHER_COLUMN,
    WAITING_COLUMN,
    WORK,
    RankSteps,
    Run,
)
from otel_torch._report.spans import Array


def break_down(run: Run, part: RankSteps) -> None:
    shape = len(part), len(run.activities)
    part.times, part.seen, part.may_wait = np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool)
    part.seen[:, OTHER_COLUMN] = True
    has_peers = np.array([each.rank_count > 1 for each in run.attempts])
    for block in in_blocks(run, part):
        line = Timeline(run, part, block)
        segments, times = line.segments, line.totals()
        _unfold(run, line, times)
        part.times[block] = times
        part.transfers[block] = group_sum(segments.owner, segments.length * segments.moving, len(block))
        part.between_calls[block] = _between_calls(line)
        part.side_streams[block[line.launches.owner[line.beside]]] = True

        phases = run.spans.kind.take(line.rows).among(Kind.PHASE)
        part.seen[block[line.owner[phases]], line.column[phases]] = True
        part.seen[block] |= times > 0
        part.may_wait[block[line.unseen_waits[0]], line.unseen_waits[1]] = True
        silent = np.bincount(line.launches.owner, minlength=len(block)) == 0
        silent &= has_peers[run.attempt_of(part.span[block])]
        part.may_wait[np.ix_(block[silent], run.columns(WORK, Phase.BACKWARD, OTHER))] = True


def _between_calls(line: Timeline) -> Array:
    segments = line.segments
    blocked = np.isin(segments.column, (WAITING_COLUMN, COMMUNICATION_COLUMN))
    # Slivers of other work do not part a gap from the call before or after it.
    counts = (segments.column != OTHER_COLUMN) & (
        blocked | (segments.length > line.launches.slack.min(initial=0))
    )
    places = np.flatnonzero(counts)
    following = np.searchsorted(places, np.arange(len(counts)))
    owner, is_call = np.append(segments.owner[places], -1), np.append(blocked[places], False)
    between = segments.column == OTHER_COLUMN
    for neighbour in (following - 1, following):
        between &= is_call[neighbour] & (owner[neighbour] == segments.owner)
    return group_sum(segments.owner, segments.length * between, len(line.begin))


def _unfold(run: Run, line: Timeline, times: Array) -> None:
    """Moves the busy time of each phase that stands for many calls out of the activity around it."""
    spans, segments = run.spans, line.segments
    folded = np.flatnonzero(line.folded & spans.kind.take(line.rows).among(Kind.PHASE))
    if not len(folded) or not len(segments.start):
        return
    owner, waiters = line.owner[folded], line.call_members[line.waits.launch]
    ids = group_ids(
        np.append(owner, line.owner[waiters]),
        np.append(spans.span_id[line.rows[folded]], spans.parent_id[line.rows[waiters]]),
    )
    # The waits for one backward's buckets begin together, so only the longest counts.
    waits = np.lexsort((-line.waits.end, line.waits.start))
    waits = waits[np.append(True, np.diff(line.waits.start[waits]) > 0)[: len(waits)]]
    lengths = (line.waits.end - line.waits.start)[waits]
    blocked = group_sum(ids[len(folded) :][waits], lengths, len(ids))[ids[: len(folded)]]
    busy = np.maximum(spans.integers(names.BUSY_NS, line.rows[folded], 0) - blocked, 0)
    around = segments.column[np.searchsorted(segments.start, line.start[folded], "right") - 1]
    around = np.where(np.isin(around, run.columns(WORK)), around, OTHER_COLUMN)
    cell = group_ids(owner, around)
    moved = busy * np.minimum(1, ratio(times[owner, around], group_sum(cell, busy)[cell]))
    np.subtract.at(times, (owner, around), moved)
    np.add.at(times, (owner, line.column[folded]), moved)
    np.maximum(times, 0, out=times)
