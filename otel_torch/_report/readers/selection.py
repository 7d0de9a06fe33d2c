"""Decides which of the spans that were read belong in the table."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from otel_torch._common.names import Kind
from otel_torch._report.arrays import group_ids, group_max, group_min, latest_before
from otel_torch._report.spans import Array, Spans

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def first_copies(trace: Array, rank: Array, span_id: Array) -> Array:
    """False for a span that was sent again."""
    hashes = trace.astype(np.uint64)
    for part in (rank.view(np.uint32), span_id):
        hashes *= _ODD_MULTIPLIER
        hashes ^= part
    hashes.sort()
    # Few runs have any copies, and sorting one array in place shows that cheaply.
    if not (hashes[1:] == hashes[:-1]).any():
        return np.ones(len(trace), bool)
    first = np.zeros(len(trace), bool)
    first[np.unique(group_ids(trace, rank, span_id), return_index=True)[1]] = True
    return first


def name_the_unnamed(named: Array, process: Array, trace: Array, rank: Array, start: Array) -> Array:
    """Under an application's provider, only topmost spans name their run and attempt.

    The others go with their topmost span or, if that never ended, with what the rank sent last before.
    """
    piece = group_ids(trace, rank)
    own = group_max(piece, np.where(named, process, -1))[piece]
    earlier = latest_before(rank[named], start[named], rank, start)
    return np.where(own >= 0, own, np.where(earlier >= 0, process[named][earlier], process))


def within_steps(table: pa.Table, steps: range) -> pa.Table:
    """Traces without a step number are chosen by their time. Each rank goes by its own clock."""
    spans = Spans(table)
    # How the job ended is told whichever steps are looked at.
    is_status = spans.kind.among(Kind.PROCESS)
    inside = ~is_status & spans.has_step & (spans.step >= steps.start) & (spans.step < steps.stop)
    if not inside.any():
        return table.slice(0, 0)
    first = group_min(
        spans.rank[inside], spans.start[inside], spans.rank.max() + 1, spans.start[inside].min()
    )
    last = group_max(spans.rank[inside], spans.end[inside], spans.rank.max() + 1, spans.end[inside].max())
    piece = group_ids(spans.trace.codes, spans.rank)
    overlaps = group_min(piece, spans.start)[piece] < last[spans.rank]
    overlaps &= group_max(piece, spans.end)[piece] > first[spans.rank]
    return table.filter(inside | is_status | (~spans.has_step & overlaps))
