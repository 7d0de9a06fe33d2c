"""Finds a slowdown: steps that became slower, gradually or at once, and stayed so."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from otel_torch._report.analysis.suspects import Residual, Suspect, step_numbers, trace_ids
from otel_torch._report.arrays import group_max, group_min, median, quantile, ratio, row_quantiles
from otel_torch._report.model import COMMUNICATION_COLUMN, MS, Finding, Steps
from otel_torch._report.spans import Array

_LEAST_SHARE, _LEAST = 0.10, 5 * MS
_LEAST_BEFORE, _LEAST_AFTER = 4, 5
_STANDARD_ERRORS = 6
# A running median of this many steps leaves out recurring delays, and keeps a sudden change sharp.
_WINDOW = 5
_MOST_POINTS = 400
# A phase takes part if it grew by this share of the step's growth.
_PART = 0.15


class _Change(NamedTuple):
    """Places in a series of step times."""

    shape: str
    onset: int
    healthy: slice
    slow: slice
    head_start: float = 0  # growth that the healthy steps hold already, as a part of the growth after them


def claim_slowdown(residual: Residual) -> None:
    run, steps = residual.run, residual.run.steps
    series = np.flatnonzero(steps.typical & ~steps.warm_up)
    series = series[np.argsort(steps.start[series], kind="stable")]
    if not (change := _find_change(steps.median[series].astype(float))):
        return
    # Noise in the other phases blurs the onset, so it is found again in those that grew.
    change = _find_change(_growing_part(residual, series, change)) or change
    healthy, slow, since = series[change.healthy], series[change.slow], steps.start[series[change.onset]]
    before, after = median(steps.median[healthy]), median(steps.median[slow])
    if change.shape == "sudden":
        # In a sampled run, the first slow steps were kept for being slow, and are not in the series.
        kept = (steps.start > steps.start[healthy[-1]]) & (steps.duration > (before + after) / 2)
        since = steps.start[kept].min(initial=since)
    columns = [*residual.work_columns, COMMUNICATION_COLUMN]
    amounts, growth = np.zeros((len(run.rank_steps), len(columns))), np.zeros(len(columns))
    ranks: set[int] = set()
    for group in residual.groups:
        later = group.measured & (steps.start[group.steps] >= since)
        for place, column in enumerate(columns):
            work = residual.matrix(group, column)
            early, late = (row_quantiles(work[np.isin(group.steps, some)].T, 0.5) for some in (healthy, slow))
            grew = np.nan_to_num(late - early)
            if grew.max() < _PART * (after - before):
                continue
            # Where most ranks grew, the others did too, if by less.
            grown = grew >= (0 if median(grew) >= grew.max() / 3 else grew.max() / 2)
            base = early[grown] - change.head_start * grew[grown]
            if change.head_start and not grown.all():
                # It may have begun in warm-up. The ranks that did not grow show what it began from.
                base = np.clip(median(early[~grown]), base - _PART * grew[grown], base)
            rows = group.rows[np.ix_(later, grown)]
            added = np.fmax(_smoothed(work[np.ix_(later, grown)]) - base, 0)
            amounts[rows[rows >= 0], place] = added[rows >= 0]
            growth[place] = max(growth[place], median(grew[grown]))
            ranks.update(group.ranks[grown].tolist())
    if not len(rows := np.flatnonzero(amounts.any(axis=1))) or growth.sum() < _PART * (after - before):
        return
    grown_columns = [column for column, size in zip(columns, growth, strict=True) if size]
    details = {
        "shape": change.shape,
        "since_step": _number_at(steps, since),
        "before_ms": before / MS,
        "after_ms": after / MS,
        "phases": [run.activities[column].name for column in grown_columns],
    }
    examples = rows[np.argsort(-amounts[rows].sum(axis=1), kind="stable")]
    numbers = step_numbers(run, np.flatnonzero(steps.start[run.rank_steps.step] >= since))
    phase, blamed = (
        run.activities[columns[growth.argmax()]].name,
        sorted(ranks) if len(ranks) < len(run.ranks) else [],
    )
    finding = Finding("slowdown", blamed, phase, None, trace_ids(run, examples), numbers, details)
    residual.claim(Suspect(finding, rows, grown_columns, amounts[rows][:, growth > 0]))


def _growing_part(residual: Residual, series: Array, change: _Change) -> Array:
    """The step times, with each phase that did not grow held at its usual time."""
    steps, step = residual.run.steps, residual.run.rank_steps.step
    times = steps.median[series].astype(float)
    least = _PART * (median(times[change.slow]) - median(times[change.healthy]))
    for column in residual.work_columns:
        work = group_max(step, residual.times[:, column])[series]
        if median(work[change.slow]) - median(work[change.healthy]) < least:
            shared = group_min(step, residual.times[:, column])[series]
            times -= shared - median(shared)
    return times


def _number_at(steps: Steps, time: int) -> int:
    """Of the latest exported step that had begun, or else the first."""
    return int(steps.number[np.flatnonzero(steps.exported & (steps.start <= time)).max(initial=0)])


def _find_change(times: Array) -> _Change | None:
    count = len(times)
    if count < _LEAST_BEFORE + _LEAST_AFTER:
        return None
    width = -(-count // _MOST_POINTS)
    points = _smoothed(row_quantiles(times[: count // width * width].reshape(-1, width), 0.5)[:, None])[:, 0]
    # Each row is a shape that begins at another point. The one most like the series wins.
    ramps = np.maximum(np.arange(len(points)) - np.arange(len(points))[:, None], 0)
    gradual, sudden = _likeness(ramps, points), _likeness(ramps > 0, points)
    last = slice(-max(_LEAST_AFTER, count // 20), None)
    if sudden.max() >= gradual.max():
        middle = (median(points[: sudden.argmax() + 1]) + median(points[sudden.argmax() + 1 :])) / 2
        onset = int(np.cumsum(np.where(times > middle, -1, 1)).argmax()) + 1
        change = _Change("sudden", onset, slice(onset), slice(onset, None))
        if not _LEAST_BEFORE <= onset <= count - _LEAST_AFTER:
            return None
    else:
        onset = min(int(gradual.argmax()) * width, count - _LEAST_AFTER)
        # The running median flattens the first points.
        onset *= onset > _WINDOW // 2
        healthy = max(onset, _LEAST_BEFORE, count // 50)
        middle = (healthy - 1) // 2
        change = _Change("gradual", onset, slice(healthy), last, max(middle - onset, 0) / (count - middle))
    before, after = times[change.healthy], times[change.slow]
    noise = 1.05 * median(abs(np.diff(times)))  # the standard deviation, whatever the trend
    error = 1.25 * noise * (1 / len(before) + 1 / len(after)) ** 0.5
    least = max(_LEAST, _LEAST_SHARE * median(before), _STANDARD_ERRORS * error)
    is_slower = min(median(after), median(times[last])) - median(before) >= least
    return change if is_slower and quantile(after, 0.25) > quantile(before, 0.75) else None


def _likeness(shapes: Array, points: Array) -> Array:
    """In proportion to each row's correlation with the points."""
    centred = shapes - shapes.mean(axis=1, keepdims=True)
    return ratio(centred @ (points - points.mean()), np.linalg.norm(centred, axis=1))


def _smoothed(matrix: Array) -> Array:
    """A running median down each column."""
    if len(matrix) < _WINDOW:
        return matrix
    windows = sliding_window_view(np.pad(matrix, ((_WINDOW // 2,) * 2, (0, 0)), "reflect"), _WINDOW, axis=0)
    return row_quantiles(windows.reshape(-1, _WINDOW), 0.5).reshape(matrix.shape)
