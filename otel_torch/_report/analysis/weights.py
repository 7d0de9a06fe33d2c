"""Decides which steps speak for the run. Warm-up does not, nor does a step exported for being slow."""

from __future__ import annotations

import numpy as np

from otel_torch._common.names import Cause
from otel_torch._report.arrays import group_sum, median, row_quantiles
from otel_torch._report.model import PAUSE, Run, Steps
from otel_torch._report.spans import Array

# From this many times the usual length, the tracer exports a step whatever the sampling.
_SLOW = 2
# Sampled steps that are usually this much longer than the rest are those that log or save.
_UNLIKE_THE_REST = 1.2
# The first step allocates and compiles; in the second, DDP rebuilds its buckets.
_WARM_UP = 2
_LONGEST_WARM_UP = 10


def mark_warm_up(run: Run, window: range | None) -> None:
    """An attempt's true first steps, and those after them for as long as they compile."""
    steps, part = run.steps, run.rank_steps
    compiles = group_sum(part.step, part.times[:, run.columns(PAUSE, Cause.COMPILE)].sum(axis=1)) > 0
    for index, attempt in enumerate(run.attempts):
        if not len(own := np.flatnonzero((steps.attempt == index) & steps.exported)):
            continue
        first = int(steps.number[own[0]])
        if window and window.start > 0 and first < window.start + attempt.sample_every * attempt.stride:
            continue
        attempt.lost_first_steps = attempt.files_removed and first > attempt.stride
        if attempt.lost_first_steps:
            continue
        earlier = steps.count[(steps.attempt == index) & (steps.start < steps.start[own[0]])].sum()
        age = earlier + np.arange(len(own)) + np.cumsum(steps.unseen_before[own])
        for place in range(min(_LONGEST_WARM_UP, len(own) // 2)):
            if age[place] >= _LONGEST_WARM_UP or (age[place] >= _WARM_UP and not compiles[own[place]]):
                break
            steps.warm_up[own[place]] = True


def weigh(run: Run) -> None:
    """Lets ordinary steps stand for those of which nothing is known, and finds a typical step's time."""
    steps, gap_times = run.steps, []
    for index in range(len(run.attempts)):
        own, summed = (
            np.flatnonzero((steps.attempt == index) & (steps.exported == e)) for e in (True, False)
        )
        unknown = steps.unseen_before[own].sum()
        if len(summed):
            steps.typical[own] = False
            between = summed[
                (steps.start[summed] > steps.start[own[0]]) & (steps.start[summed] < steps.start[own[-1]])
            ]
            unknown = max(0, unknown - steps.count[between].sum())
        elif unknown:
            gap_times.append(_judge_by_gaps(steps, own))
        everything = np.append(own, summed)
        if len(ordinary := everything[steps.typical[everything] & ~steps.warm_up[everything]]):
            steps.weight[ordinary] *= 1 + unknown / steps.weight[ordinary].sum()
        else:
            run.unrepresented_steps += unknown
    typical = steps.typical & ~steps.warm_up
    if not typical.any() and gap_times:
        run.step_time = median(np.concatenate(gap_times))
    else:
        typical = typical if typical.any() else ~steps.warm_up
        run.step_time = median(steps.median[typical], steps.weight[typical])


def _judge_by_gaps(steps: Steps, own: Array) -> Array:
    """Without totals of the unseen steps, only the gaps tell their length. Returns that for each gap.

    A slow step that sampling would have taken anyway has no mark, and if a loop saves with the sampling's
    period, all sampled steps are such.
    """
    gaps = np.flatnonzero(steps.unseen_before[own])
    length = (steps.start[own[gaps]] - steps.end[own[gaps - 1]]) / steps.unseen_before[own[gaps]]
    nearby = np.searchsorted(gaps, np.arange(len(own)))[:, None] + np.arange(-2, 3)
    slowness = steps.duration[own] / np.maximum(
        row_quantiles(length[np.clip(nearby, 0, len(gaps) - 1)], 0.5), 1
    )
    steps.typical[own] &= slowness < _SLOW
    if median(slowness[steps.typical[own] & ~steps.warm_up[own]]) > _UNLIKE_THE_REST:
        steps.typical[own] &= slowness < _UNLIKE_THE_REST
    return np.asarray(length)
