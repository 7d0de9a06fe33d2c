"""Keeps a bounded part of a run's spans: all of the latest steps, and a sample of the earlier ones.

The sample lets the analysis see a slowdown that takes hours. It goes by a hash of the step's number, so all
ranks keep the same steps in whatever order they are read, and no period of the job's can fall in with it.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from otel_torch._common.names import Kind
from otel_torch._report.arrays import group_ids, group_max
from otel_torch._report.live.carrying import with_readings_carried
from otel_torch._report.readers.columns import compacted
from otel_torch._report.readers.selection import first_copies
from otel_torch._report.spans import Array, Spans

MOST_SPANS = 160_000
# The latest steps are those of a minute, if that makes at least the usual number and they fit.
_LATEST_NS, _USUAL_STEPS, _FEWEST_STEPS = 60 * 10**9, 128, 20
_EARLIER_SHARE, _FEWEST_EARLIER = 0.25, 10
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Window:
    def __init__(self) -> None:
        self.table: pa.Table | None = None
        self._cutoff = 0  # traces that ended before this time are earlier ones
        self._earlier_share = 1.0  # of their steps that are kept

    def add(self, new: pa.Table) -> None:
        table = new if self.table is None else compacted(pa.concat_tables([self.table, new]))
        spans = Spans(table)
        kept = first_copies(spans.trace.codes, spans.rank, spans.span_id)
        kept &= ~_replaced_statuses(spans, len(table) - len(new)) & self._wanted(spans)
        # Evaluation and inference have no steps to count by.
        loose = np.flatnonzero(kept & ~spans.has_step & ~spans.kind.among(Kind.PROCESS, Kind.STALL))
        kept[loose[np.argsort(spans.end[loose], kind="stable")[:-MOST_SPANS]]] = False
        self.table = table if kept.all() else compacted(with_readings_carried(spans, kept).filter(kept))

    def _wanted(self, spans: Spans) -> Array:
        is_status = spans.kind.among(Kind.PROCESS)
        draw = _draws(spans.step)
        if len(tops := np.flatnonzero(spans.kind.among(Kind.RANK) & spans.has_step)):
            self._move_on(spans, tops, draw)
        is_latest = group_max(spans.trace.codes, spans.end)[spans.trace.codes] >= self._cutoff
        of_last_attempt = spans.attempt.codes == spans.attempt.codes[spans.end.argmax()]
        is_sampled = spans.has_step & (draw < self._earlier_share)
        return np.asarray(is_latest | np.where(is_status, of_last_attempt, is_sampled))

    def _move_on(self, spans: Spans, tops: Array, draw: Array) -> None:
        """One rank stands for all, since the others' files may not have been read yet."""
        rank = spans.rank[tops[spans.end[tops].argmax()]]
        own = tops[spans.rank[tops] == rank]
        own = own[np.argsort(spans.end[own], kind="stable")]
        in_a_step = (spans.has_step & (spans.rank == rank)).sum() / len(own) * spans.world_size[own[-1]]
        in_a_minute = (spans.end[own] > spans.end[own[-1]] - _LATEST_NS).sum()
        room = MOST_SPANS / in_a_step / (1 + _EARLIER_SHARE)
        count = int(max(_FEWEST_STEPS, min(max(in_a_minute, _USUAL_STEPS), room)))
        if len(own) > count:
            first = own[-count]
            self._cutoff = max(self._cutoff, int(spans.start[first] // 2 + spans.end[first] // 2))
        earlier = np.sort(draw[own[spans.end[own] < self._cutoff]])
        if len(earlier) > (most := max(_FEWEST_EARLIER, int(_EARLIER_SHARE * count))):
            self._earlier_share = min(self._earlier_share, float(earlier[most]))


def _draws(steps: Array) -> Array:
    """For each step number, a fixed draw from 0 up to 1."""
    mixed = (steps.astype(np.uint64) + np.uint64(1)) * _ODD_MULTIPLIER
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD_MULTIPLIER
    return np.asarray((mixed >> np.uint64(11)) / 2.0**53)


def _replaced_statuses(spans: Spans, first_new: int) -> Array:
    """A process's status is read again and again, and only the latest reading holds."""
    rows, replaced = spans.rows_of(Kind.PROCESS), np.zeros(len(spans), bool)
    process = group_ids(spans.attempt.codes[rows], spans.rank[rows])
    known = np.isin(spans.span_id[rows], spans.span_id[rows[rows >= first_new]])
    replaced[rows] = group_max(process, rows >= first_new)[process] & ~known
    return replaced
