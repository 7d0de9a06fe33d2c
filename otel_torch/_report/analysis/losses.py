"""Finds where the loss first became NaN or infinite."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Phase
from otel_torch._report.analysis.readings import process_of
from otel_torch._report.analysis.suspects import trace_ids
from otel_torch._report.arrays import group_ids, group_max
from otel_torch._report.model import Finding, Run

NOT_FINITE = "not_finite"
# A `GradScaler` that has skipped fewer updates than this in a row may still recover.
_MANY_SKIPS = 3


def find_not_finite(run: Run) -> Iterator[Finding]:
    part, spans, steps = run.rank_steps, run.spans, run.steps
    losses = spans.attribute(names.LOSS, part.span)
    is_bad = losses.map(_is_not_finite, False) & steps.exported[part.step]
    if not is_bad.any():
        return
    process, order = group_ids(process_of(run, np.arange(len(part)))), steps.start[part.step]
    is_finite = (losses.codes >= 0) & ~is_bad & steps.exported[part.step]
    recovers = order < group_max(process[is_finite], order[is_finite], process.max() + 1)[process]
    updates = spans.rows_with(names.OPTIMIZER_SKIPPED)
    was_skipped = np.isin(spans.trace_and_rank(part.span), spans.trace_and_rank(updates))
    lasts = np.bincount(process, is_bad & ~recovers)[process] >= _MANY_SKIPS
    is_bad &= ~was_skipped | (lasts & ~recovers)
    for attempt in np.unique(steps.attempt[part.step[is_bad]]).tolist():
        rows = np.flatnonzero(is_bad & (steps.attempt[part.step] == attempt))
        first = rows[part.step[rows] == part.step[rows].min()]
        details = {
            "value": str(float(losses.at(first[0]))),
            "step_count": len(np.unique(part.step[rows])),
            "followed": sorted({*part.rank[rows].tolist()} - {*part.rank[first].tolist()}),
            "recovered": bool(recovers[rows].all()),
            "earlier_attempt": attempt < len(run.attempts) - 1,
        }
        ranks, number = part.rank[first].tolist(), int(steps.number[part.step[first[0]]])
        yield Finding(NOT_FINITE, ranks, Phase.LOSS, None, trace_ids(run, first), [number], details)


def _is_not_finite(value: Any) -> bool:
    """Such values are exported as text."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return not math.isfinite(float(value))
    return False
