"""Readings of memory and hardware. A figure is sent when it changes, so each holds until the next."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from otel_torch._report.arrays import latest_before
from otel_torch._report.model import Run
from otel_torch._report.spans import MAX_RANKS, Array, Labels


def as_number(value: Any) -> float:
    """NaN for anything but a finite number. A store may have turned one into text."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return math.nan


def process_of(run: Run, rows: Array) -> Array:
    """For rows of `Run.rank_steps`, the attempt and the rank as one number."""
    part = run.rank_steps
    return np.asarray(run.steps.attempt[part.step[rows]].astype(np.int64) * MAX_RANKS + part.rank[rows])


def sent_with(run: Run, name: str) -> Array:
    """The rows of `Run.rank_steps` that carry the figure, by process and then by time."""
    part = run.rank_steps
    if not len(run.spans.rows_with(name)):
        return np.empty(0, int)
    rows = np.flatnonzero((run.spans.attribute(name, part.span).codes >= 0) & run.steps.exported[part.step])
    return np.asarray(rows[np.lexsort((part.end[rows], process_of(run, rows)))])


def held_at(run: Run, name: str, rows: Array) -> Labels:
    """The figure as it stood in each of these rank steps."""
    part, sent = run.rank_steps, sent_with(run, name)
    latest = latest_before(process_of(run, sent), part.end[sent], process_of(run, rows), part.end[rows])
    codes, values = run.spans.attribute(name, part.span[sent])
    return Labels(np.append(codes, -1)[latest], values)


def numbers_at(run: Run, name: str, rows: Array) -> Array:
    """As `held_at`, with NaN where it is not known."""
    return held_at(run, name, rows).map(as_number, math.nan)


def mean_at(run: Run, name: str, rows: Array) -> float | None:
    known = (numbers := numbers_at(run, name, rows))[~np.isnan(numbers)]
    return float(known.mean()) if len(known) else None


def last_rows(run: Run) -> dict[tuple[int, int], int]:
    """By attempt and rank, the last exported rank step."""
    rows = np.flatnonzero(run.steps.exported[run.rank_steps.step])
    rows = rows[np.argsort(-run.rank_steps.end[rows], kind="stable")]
    processes, firsts = np.unique(process_of(run, rows), return_index=True)
    return {
        divmod(p, MAX_RANKS): row for p, row in zip(processes.tolist(), rows[firsts].tolist(), strict=True)
    }
