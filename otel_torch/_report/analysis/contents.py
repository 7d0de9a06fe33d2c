"""Works out which spans lie in each rank span, and which activity each counts as."""

from __future__ import annotations

from collections import Counter

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.arrays import expand, group_sum, latest_before
from otel_torch._report.model import (
    FIRST_ACTIVITIES,
    OTHER,
    OTHER_COLUMN,
    PAUSE,
    PHASES,
    SETUP,
    STALL,
    WHOLE_STEP,
    WORK,
    Activity,
    Contents,
    RankSteps,
)
from otel_torch._report.spans import Array, Spans, as_list

# Names that hold a counter would make a column for every step.
_MOST_ACTIVITIES = 40
_WORK = (Kind.PHASE, Kind.USER, Kind.RPC, Kind.GENERATION)
_INSIDE = (*_WORK, Kind.PAUSE, Kind.SETUP, Kind.COLLECTIVE, Kind.MODULE)
_BLOCK = 2**20


def activity_of(kind: str, name: str) -> Activity:
    """`name` is a pause's cause, or any other span's name."""
    if kind in (Kind.PAUSE, Kind.SETUP):
        return Activity(PAUSE, SETUP if kind == Kind.SETUP else name)
    return Activity(WORK, name if kind in _WORK else OTHER)


def find_contents(spans: Spans, parts: list[RankSteps], host_clock: bool) -> tuple[list[Activity], Contents]:
    """It goes by traces and times, not by parents: a parent may be another library's span, or be lost."""
    tops, ends = np.concatenate([part.span for part in parts]), np.concatenate([part.end for part in parts])
    tops, ends = np.sort(tops), ends[np.argsort(tops)]
    rows = spans.rows_of(*_INSIDE).astype(np.int32)
    owner = _owners_by_trace(spans, tops, rows)
    loose, rows, owner = rows[owner < 0], rows[owner >= 0], owner[owner >= 0]
    more_owners, more_rows = _owners_by_time(spans, tops, ends, loose)
    owner, rows = np.append(owner, more_owners.astype(np.int32)), np.append(rows, more_rows)
    offsets = np.append(0, np.cumsum(np.bincount(owner, minlength=len(tops))))
    rows = rows[np.argsort(owner, kind="stable")]
    activities, column = _activities(spans, rows, host_clock)
    return activities, Contents(tops, offsets, rows, loose, column)


def _owners_by_trace(spans: Spans, tops: Array, rows: Array) -> Array:
    """For each row, the index of the rank span that has its trace and rank; -1 for none."""
    key = spans.trace_and_rank
    owner = np.full(len(rows), -1, np.int32)
    order = np.argsort(key(tops), kind="stable")
    known = key(tops)[order]
    for first in range(0, len(rows) if len(tops) else 0, _BLOCK):
        wanted = key(rows[first : first + _BLOCK])
        place = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        owner[first : first + _BLOCK] = np.where(known[place] == wanted, order[place], -1)
    return owner


def _owners_by_time(spans: Spans, tops: Array, ends: Array, loose: Array) -> tuple[Array, Array]:
    """A pause holds up all that it overlaps. Another span counts only in the time after a marked step."""
    if not len(loose) or not len(tops):
        return np.empty(0, np.int32), np.empty(0, np.int32)
    order = np.lexsort((spans.start[tops], spans.rank[tops]))
    rank, start = spans.rank[tops[order]], spans.start[tops[order]]
    first = latest_before(rank, start, spans.rank[loose], spans.start[loose])
    last = latest_before(rank, start, spans.rank[loose], spans.end[loose])
    is_pause = spans.kind.take(loose).among(Kind.PAUSE, Kind.SETUP)
    stop = np.where(is_pause, last, first) + 1
    first = np.minimum(np.where(first >= 0, first, np.searchsorted(rank, spans.rank[loose])), stop)
    index, place = expand(first, stop)
    owner, rows = order[place], loose[index]
    inside = (spans.start[rows] < ends[owner]) & (
        is_pause[index] | (spans.start[rows] >= spans.end[tops[owner]])
    )
    return owner[inside], rows[inside]


def _activities(spans: Spans, inside: Array, host_clock: bool) -> tuple[list[Activity], Array]:
    totals: Counter[Activity] = Counter()
    is_work = spans.kind.among(*_WORK)
    for first in range(0, len(inside), _BLOCK):
        rows = inside[first : first + _BLOCK]
        rows = rows[is_work[rows]]
        sums = group_sum(spans.name.codes[rows], spans.end[rows] - spans.start[rows] + 1)
        totals.update({Activity(WORK, spans.name.values[code]): sums[code] for code in np.flatnonzero(sums)})
    pause_rows = spans.rows_of(Kind.PAUSE, Kind.SETUP)
    causes = spans.attribute(names.PAUSE_CAUSE, pause_rows)
    pauses = [
        activity_of(spans.kind.at(row), str(causes.at(place) or spans.name.at(row)))
        for place, row in enumerate(pause_rows.tolist())
    ]
    for pause, length in zip(pauses, (spans.end[pause_rows] - spans.start[pause_rows]).tolist(), strict=True):
        totals[pause] += length
    for listed in spans.attribute(names.UNSAMPLED_SPAN_NAMES, pause_rows[:0]).values:
        totals.update(activity_of(*str(item).partition("/")[::2]) for item in as_list(listed))

    largest = sorted(totals, key=lambda activity: (activity.name not in PHASES, -totals[activity], activity))
    needed = {Activity(PAUSE, STALL), *([Activity(WORK, WHOLE_STEP)] if host_clock else [])}
    activities = [*FIRST_ACTIVITIES, *sorted({*largest[:_MOST_ACTIVITIES], *needed} - {*FIRST_ACTIVITIES})]
    columns = {activity: column for column, activity in enumerate(activities)}
    by_name = np.array(
        [columns.get(Activity(WORK, name), OTHER_COLUMN) for name in spans.name.values], np.int8
    )
    column = np.where(is_work, by_name[spans.name.codes], np.int8(-1))
    column[pause_rows] = [columns.get(pause, OTHER_COLUMN) for pause in pauses]
    return activities, column
