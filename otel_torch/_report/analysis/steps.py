"""Joins rank spans into steps, and works out how many steps ran between those that are here."""

from __future__ import annotations

import numpy as np

from otel_torch._common import names
from otel_torch._common.error_texts import is_from_communication
from otel_torch._report.arrays import (
    group_ids,
    group_max,
    group_min,
    latest_before,
    median,
    places_in_group,
)
from otel_torch._report.model import Attempt, RankSteps, Steps, clock_offsets
from otel_torch._report.spans import Array, Spans

# An exported step can be this many times as long as those that sampling passed over.
_LONGEST_SAMPLED = 1000


def find_steps(
    spans: Spans, attempts: list[Attempt], attempt_of_label: Array
) -> tuple[Steps, RankSteps, RankSteps]:
    """The steps, each rank's part of them, and the other passes. Their time is not yet broken down."""
    tops = _without_last_waits(spans, spans.rows_of(names.Kind.RANK))
    tops = tops[np.lexsort((spans.end[tops], spans.rank[tops], spans.start[tops]))]
    rows, others = tops[spans.has_step[tops]], tops[~spans.has_step[tops]]
    attempt = attempt_of_label[spans.attempt.codes[rows]]
    offset = clock_offsets(spans, attempts, attempt, rows)
    step = _step_indexes(spans, rows, attempt, offset)
    order = np.lexsort((spans.rank[rows], step))
    rows, attempt, offset, step = rows[order], attempt[order], offset[order], step[order]

    start, count = group_max(step, spans.start[rows] - offset), step.max(initial=-1) + 1
    duration = np.maximum(group_max(step, spans.end[rows] - offset) - start, 0)
    kept = group_max(step, spans.attribute(names.KEPT, rows).codes) >= 0
    steps = Steps(
        number=group_max(step, spans.step[rows]),
        attempt=group_max(step, attempt),
        start=start,
        duration=duration,
        exported=np.ones(count, bool),
        count=np.ones(count),
        median=duration,
        unseen_before=np.zeros(count),
        weight=np.ones(count),
        typical=~kept,
        warm_up=np.zeros(count, bool),
    )
    sampled = group_max(attempt, spans.integers(names.SAMPLE_EVERY, rows), len(attempts))
    unsampled = group_min(step, spans.integers(names.UNSAMPLED_STEPS, rows, 0))
    for index, each in enumerate(attempts):
        each.sample_every = max(1, int(sampled[index]))
        _count_unseen(each, steps, np.flatnonzero(steps.attempt == index), unsampled)

    rank_steps = _rank_steps(spans, attempts, rows, attempt, step)
    attempt = attempt_of_label[spans.attempt.codes[others]]
    # By its middle, since a pass starts at the very moment at which a step ends.
    middle = (
        spans.start[others] // 2 + spans.end[others] // 2 - clock_offsets(spans, attempts, attempt, others)
    )
    before = latest_before(steps.attempt, steps.start, attempt, middle)
    passes = _rank_steps(spans, attempts, others, attempt, before)
    if any(each.rank_count > 1 for each in attempts):
        _close_gaps(steps, rank_steps, passes)
        steps.duration = steps.median = np.maximum(group_max(step, rank_steps.end - offset) - start, 0)
    return steps, rank_steps, passes


def _without_last_waits(spans: Spans, tops: Array) -> Array:
    """A step in which a rank lost its peers was never finished, and its wait was no communication."""
    failed = tops[spans.failed[tops]]
    lost = [span.row for span in spans.get(failed) if is_from_communication(span.error)]
    return tops[~np.isin(tops, lost)]


def _step_indexes(spans: Spans, rows: Array, attempt: Array, offset: Array) -> Array:
    """Traces with one number are one step, unless they share a rank: then the number was used again."""
    number = group_ids(attempt, spans.step[rows])
    trace = group_ids(number, spans.trace.codes[rows])
    repetition = group_max(trace, places_in_group(group_ids(number, spans.rank[rows])))[trace]
    step = group_ids(number, repetition)
    order = np.lexsort((group_max(step, spans.start[rows] - offset), group_max(step, attempt)))
    return np.asarray(np.argsort(order)[step])


def _count_unseen(attempt: Attempt, steps: Steps, own: Array, unsampled: Array) -> None:
    """Numbers also jump on a resume, advance in strides or count tokens. Then no time passes."""
    advance = np.diff(steps.number[own].astype(float))
    gap = (steps.start[own[1:]] - steps.end[own[:-1]]).astype(float)
    usual = median(steps.duration[own[steps.typical[own]]]) or median(steps.duration[own])
    told, forward = unsampled[own[1:]], advance > 0
    if (known := forward & (told > 0)).any():
        stride = median(advance[known] / (told[known] + 1))
    elif attempt.sample_every > 1:
        stride = median(advance[forward]) / attempt.sample_every
    elif (adjacent := forward & (gap < usual / 2)).any():
        stride = median(advance[adjacent])
    else:
        stride = advance[forward].min() if forward.any() else 1
    attempt.stride = max(1, round(stride))
    count = np.maximum(np.round(advance / attempt.stride) - 1, 0)
    shortest = usual / (_LONGEST_SAMPLED if attempt.sample_every > 1 else 8)
    steps.unseen_before[own[1:]] = np.where((gap > count * shortest) | (told > 0), count, 0)


def _close_gaps(steps: Steps, rank_steps: RankSteps, passes: RankSteps) -> None:
    """Steps that are marked by hand leave time between them, and the other ranks wait for that too."""
    step = np.append(rank_steps.step, np.full(len(passes), -2))
    rank, start = np.append(rank_steps.rank, passes.rank), np.append(rank_steps.start, passes.start)
    order = np.lexsort((start, rank))
    this, following = order[:-1], order[1:]
    follows = (rank[this] == rank[following]) & (step[this] >= 0) & (step[following] == step[this] + 1)
    this, following = this[follows], following[follows]
    one, other = step[this], step[following]
    direct = (steps.attempt[one] == steps.attempt[other]) & (steps.number[one] < steps.number[other])
    direct &= steps.unseen_before[other] == 0
    rank_steps.end[this[direct]] = np.maximum(rank_steps.end[this[direct]], start[following[direct]])


def _rank_steps(spans: Spans, attempts: list[Attempt], rows: Array, attempt: Array, step: Array) -> RankSteps:
    rank, count = spans.rank[rows], len(rows)
    stage = np.zeros(count, np.int32)
    for index, each in enumerate(attempts):
        if each.stages:
            stage[attempt == index] = [each.stages.get(one, 0) for one in rank[attempt == index].tolist()]
    return RankSteps(
        span=rows,
        step=step,
        rank=rank,
        stage=stage,
        start=spans.start[rows],
        end=spans.end[rows],
        times=np.zeros((count, 0)),
        seen=np.zeros((count, 0), bool),
        may_wait=np.zeros((count, 0), bool),
        transfers=np.zeros(count),
        between_calls=np.zeros(count),
        side_streams=np.zeros(count, bool),
    )
