"""Adds a row for each stretch of steps that sampling passed over, from the totals that ranks send of them.

The totals name only a rank span's direct children. How these divide further, and what depends on what, is
taken from the sampled step that follows the stretch.
"""

from __future__ import annotations

from dataclasses import fields
from typing import TypeVar

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.analysis.contents import activity_of
from otel_torch._report.analysis.timeline import Timeline, in_blocks
from otel_torch._report.arrays import group_ids, group_max, group_min, group_sum, latest_before, ratio
from otel_torch._report.model import (
    COMMUNICATION_COLUMN,
    OTHER_COLUMN,
    PAUSE,
    WAITING_COLUMN,
    RankSteps,
    Run,
    Steps,
)
from otel_torch._report.spans import Array, as_list, whole_number

_Columns = TypeVar("_Columns", Steps, RankSteps)


def add_unsampled_steps(run: Run, from_the_start: bool) -> None:
    """`from_the_start` is false if steps before the first were left out on purpose."""
    spans, steps, part = run.spans, run.steps, run.rank_steps
    rows, model, is_tail = _summaries(run, from_the_start)
    if not len(rows):
        return
    # Steps that were kept for being slow cut a stretch into several summaries.
    stretch = group_ids(part.step[model], is_tail, part.rank[model])
    counts = spans.integers(names.UNSAMPLED_STEPS, rows).astype(float)
    count = group_sum(stretch, counts)
    mean = group_sum(stretch, np.maximum(spans.integers(names.UNSAMPLED_TOTAL_NS, rows), 0)) / count
    middle = (
        group_sum(stretch, np.maximum(spans.integers(names.UNSAMPLED_MEDIAN_NS, rows), 0) * counts) / count
    )
    children = np.zeros((len(count), len(run.activities)))
    np.add.at(children, stretch, _children(run, rows))
    model, is_tail = group_max(stretch, model), group_max(stretch, is_tail)

    added = _taken(part, model)
    added.times = np.concatenate(
        [
            _times(run, model[block], children[block] / count[block, None], mean[block])
            for block in in_blocks(run, added)
        ]
    )
    added.seen |= added.times > 0
    step = group_ids(added.step, is_tail)
    new = _taken(steps, group_max(step, added.step))
    # A step that only some ranks kept is in the others' totals, and has a row of its own too.
    fewest = count == group_min(step, count)[step]
    new.count = new.weight = group_min(step, count)
    duration, new.median = (
        group_max(step[fewest], times[fewest]).astype(np.int64) for times in (mean, middle)
    )
    lasted = np.minimum(duration * new.count, 2.0**62).astype(np.int64)
    new.start = np.where(group_max(step, is_tail), new.end, new.start - lasted)
    new.duration = duration
    new.exported[:], new.warm_up[:], new.typical[:], new.unseen_before[:] = False, False, True, 0
    added.step = step + len(steps)
    run.steps, run.rank_steps = _joined(steps, new), _joined(part, added)


def _summaries(run: Run, from_the_start: bool) -> tuple[Array, Array, Array]:
    """The spans with totals, their ranks' rows of the sampled steps to go by, and whether those precede."""
    spans, steps, part = run.spans, run.steps, run.rank_steps
    if not len(spans.rows_with(names.UNSAMPLED_STEPS)) or not steps.typical.any():
        return np.empty(0, int), np.empty(0, int), np.empty(0, bool)
    tails = spans.rows_of(Kind.UNSAMPLED)
    rows, step = np.append(part.span, tails), np.append(part.step, np.full(len(tails), len(steps)))
    wanted = (spans.integers(names.UNSAMPLED_STEPS, rows) > 0) & (from_the_start | (step > 0))
    rows, step = rows[wanted], step[wanted]
    sampled = np.flatnonzero(steps.typical[part.step])
    both = np.append(part.span[sampled], rows)
    process, own = np.split(group_ids(run.attempt_of(both), spans.rank[both]), [len(sampled)])
    following = latest_before(process, -part.step[sampled], own, -step)
    model = np.where(following >= 0, following, latest_before(process, part.step[sampled], own, step))
    return rows[model >= 0], sampled[model[model >= 0]], (following < 0)[model >= 0]


def _children(run: Run, rows: Array) -> Array:
    """[summary, activity]: the time in direct children. Collectives count as waiting."""
    columns = {activity: column for column, activity in enumerate(run.activities)}

    def column_of(item: object) -> int:
        kind, _, name = str(item).partition("/")
        return (
            WAITING_COLUMN if kind == Kind.COLLECTIVE else columns.get(activity_of(kind, name), OTHER_COLUMN)
        )

    listed, lengths = (
        run.spans.attribute(key, rows) for key in (names.UNSAMPLED_SPAN_NAMES, names.UNSAMPLED_SPAN_NS)
    )
    places = [[*map(column_of, as_list(value))] for value in listed.values]
    times = np.zeros((len(rows), len(columns)))
    for row in np.flatnonzero((listed.codes >= 0) & (lengths.codes >= 0)).tolist():
        for column, length in zip(places[listed.codes[row]], as_list(lengths.at(row)), strict=False):
            times[row, column] += max(0, whole_number(length) or 0)
    return times


def _times(run: Run, model: Array, children: Array, duration: Array) -> Array:
    """[rank step, activity] for an average unsampled step."""
    line, exported = Timeline(run, run.rank_steps, model), run.rank_steps.times[model]
    segments, outer, pauses = line.segments, line.outermost(), run.columns(PAUSE)
    in_calls = children[:, WAITING_COLUMN].copy()
    children[:, [OTHER_COLUMN, WAITING_COLUMN]] = 0
    children[:, OTHER_COLUMN] = np.maximum(duration - children.sum(axis=1) - in_calls, 0)

    def by_child(chosen: Array) -> Array:
        sums = np.zeros_like(children)
        np.add.at(sums, (segments.owner[chosen], outer[chosen]), segments.length[chosen])
        return sums

    works = ~np.isin(segments.column, [WAITING_COLUMN, COMMUNICATION_COLUMN, *pauses]) & ~np.isin(
        outer, pauses
    )
    work, moving = by_child(works), by_child(segments.column == COMMUNICATION_COLUMN)
    holds_waits = (moving > 0) | (by_child(segments.column == WAITING_COLUMN) > 0)
    holds_waits[:, OTHER_COLUMN] = False
    # In a child that holds collectives, what goes beyond the sampled step's work is taken for waiting.
    with_folded = work * np.maximum(1, ratio(exported, line.totals(), 1))
    wanted = np.where(holds_waits, np.clip(children - moving, 0, with_folded), children)
    times = line.totals(segments.length * works * ratio(wanted, work)[segments.owner, outer])
    times += np.where(work > 0, 0, wanted)
    blocked = np.maximum(duration - times.sum(axis=1), 0)
    times[:, COMMUNICATION_COLUMN] = np.minimum(blocked, exported[:, COMMUNICATION_COLUMN])
    times[:, WAITING_COLUMN] = blocked - times[:, COMMUNICATION_COLUMN]
    return times


def _taken(table: _Columns, rows: Array) -> _Columns:
    return type(table)(*(getattr(table, field.name)[rows] for field in fields(table)))


def _joined(first: _Columns, second: _Columns) -> _Columns:
    return type(first)(
        *(np.concatenate([getattr(first, f.name), getattr(second, f.name)]) for f in fields(first))
    )
