"""Cuts rank steps into segments, each of one activity.

Many rank steps are laid end to end on one axis, so that each search or sort serves them all.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind, Phase
from otel_torch._report.analysis.blocking import Launches, Phases, Waits, find_waits, trim
from otel_torch._report.arrays import expand, group_max, innermost, is_covered
from otel_torch._report.model import (
    COMMUNICATION_COLUMN,
    JITTER,
    OTHER_COLUMN,
    PAUSE,
    STALL,
    WAITING_COLUMN,
    Activity,
    RankSteps,
    Run,
)
from otel_torch._report.spans import Array

# Between rank steps on the axis, so that no slack reaches from one into the next.
_GAP = 4 * JITTER


@dataclass
class Segments:
    owner: Array  # which rank step
    start: Array
    length: Array
    column: Array  # the activity
    member: Array  # the index of the span among the timeline's members; -1 for none
    moving: Array  # whether a transfer is under way


class Timeline:
    """`begin` and `finish` are each rank step's positions. Its members are the spans that lie in it."""

    def __init__(self, run: Run, part: RankSteps, chosen: Array) -> None:
        self._run, spans, contents = run, run.spans, run.contents
        self._tops, self._origin = part.span[chosen], part.start[chosen]
        length = (part.end[chosen] - self._origin).astype(float)
        self.begin = np.cumsum(length + _GAP) - length
        self.finish = self.begin + length

        place = np.searchsorted(contents.tops, self._tops)
        self.owner, index = expand(contents.offsets[place], contents.offsets[place + 1])
        self.rows = contents.rows[index]
        self.start = self._position(self.owner, spans.start[self.rows])
        self.end = self._position(self.owner, spans.end[self.rows])
        self.column, self._kind = contents.column[self.rows], spans.kind.take(self.rows)
        # A span for many calls covers the gaps between them too, so its times say nothing.
        self.folded = spans.attribute(names.BUSY_NS, self.rows).codes >= 0

        phase_members = self._members(Kind.PHASE)
        name = spans.name.take(self.rows[phase_members])
        phases = Phases(
            self.start[phase_members],
            self.end[phase_members],
            name.among(Phase.FORWARD),
            name.among(Phase.BACKWARD),
        )
        self.call_members = self._members(Kind.COLLECTIVE)
        self.launches = self._launches(phase_members[phases.is_forward | phases.is_backward])
        trim(self.launches, phases)
        active = self._members(Kind.PHASE, Kind.USER, Kind.RPC, Kind.MODULE, Kind.GENERATION)
        marks = np.concatenate(
            [self.begin, self.finish, self.start[active], self.end[active], self.launches.start]
        )
        self.waits, self.beside, unseen = find_waits(self.launches, phases, np.sort(marks))
        # The rank steps and activities in which a wait may hide.
        phase_column = np.append(self.column[phase_members], OTHER_COLUMN)[
            phases.at(self.launches.start[unseen])
        ]
        self.unseen_waits = self.launches.owner[unseen], phase_column
        self.segments = self._segments(self.waits)

    def totals(self, values: Array | None = None) -> Array:
        """[rank step, activity]: the sum of the segments' lengths, or of these values."""
        shape, segments = (len(self.begin), len(self._run.activities)), self.segments
        cell = segments.owner * shape[1] + segments.column
        sums = np.bincount(cell, segments.length if values is None else values, shape[0] * shape[1])
        return sums.astype(float, copy=False).reshape(shape)

    def outermost(self) -> Array:
        """For each segment, the activity of the rank span's direct child that it lies in."""
        layers = np.flatnonzero((self.column >= 0) & ~self.folded)
        layers = layers[np.lexsort((-self.end[layers], self.start[layers]))]
        outer = layers[self.end[layers] > np.append(-np.inf, np.maximum.accumulate(self.end[layers])[:-1])]
        found = innermost(self.start[outer], self.end[outer], self.segments.start)
        return np.asarray(np.append(self.column[outer], OTHER_COLUMN)[found])

    def _position(self, owner: Array, times: Array) -> Array:
        begin = self.begin[owner]
        return np.asarray(np.clip(begin + (times - self._origin[owner]), begin, self.finish[owner]))

    def _members(self, *kinds: str) -> Array:
        return np.flatnonzero(self._kind.among(*kinds) & ~self.folded)

    def _launches(self, computing: Array) -> Launches:
        spans, calls, members = self._run.spans, self._run.calls, self.call_members
        rows, owner = self.rows[members], self.owner[members]
        call_row, name = np.searchsorted(calls.span, rows), spans.name.take(rows)
        stream = spans.attribute(names.DEVICE_STREAM, rows).codes
        streams = spans.attribute(names.DEVICE_STREAM, self.rows[computing]).codes
        own_stream = group_max(self.owner[computing], streams, len(self.begin), -1)
        own_stream = np.where(
            own_stream >= 0, own_stream, spans.attribute(names.DEVICE_STREAM, self._tops).codes
        )
        known = (stream >= 0) & (own_stream[owner] >= 0)
        length = (self.finish - self.begin)[owner]
        overrun = np.maximum(spans.end[rows] - self._origin[owner] - length, 0)
        return Launches(
            call_row=call_row,
            owner=owner,
            start=self.start[members],
            end=self.end[members],
            outlasts_step=overrun > JITTER,
            transfer=np.maximum(calls.transfer[call_row] - overrun, 0),
            timed=calls.timed[call_row],
            name=name.codes,
            group=calls.group[call_row],
            is_all_reduce=name.among("all_reduce"),
            is_send=name.among("send"),
            has_peer=(calls.peer[call_row] >= 0) | name.among("send", "recv"),
            on_own_stream=known & (stream == own_stream[owner]),
            on_side_stream=known & (stream != own_stream[owner]),
            slack=np.maximum(JITTER, length / 100),
        )

    def _segments(self, waits: Waits) -> Segments:
        """Each moment goes to what began last among the open phases, pauses and waits.

        A span of the user's counts only where none of those is open, and a stall counts above all.
        """
        calls, stalls = self.launches, self._stalls()
        painted = self.column >= 0
        moving = np.maximum(calls.end - calls.transfer, calls.start), calls.end
        edges = (
            self.start[painted],
            self.end[painted],
            waits.start,
            waits.end,
            calls.start,
            *moving,
            *stalls[:2],
        )
        cuts = np.unique(np.concatenate([self.begin, self.finish, *edges]))
        owner = np.searchsorted(self.begin, cuts[:-1], "right") - 1
        inside = cuts[:-1] < self.finish[owner]
        owner, start, length = owner[inside], cuts[:-1][inside], np.diff(cuts)[inside]

        soft = self._members(Kind.USER, Kind.RPC, Kind.GENERATION)
        member = np.append(soft, -1)[innermost(self.start[soft], self.end[soft], start)]
        firm = np.append(self._members(Kind.PHASE), self._members(Kind.PAUSE, Kind.SETUP))
        found = innermost(
            np.append(self.start[firm], waits.start), np.append(self.end[firm], waits.end), start
        )
        blocked = found >= len(firm)
        member = np.where(found >= 0, np.append(firm, -1)[np.minimum(found, len(firm))], member)
        column = np.append(self.column, OTHER_COLUMN)[member]
        is_moving = is_covered(*moving, start)
        column[blocked] = np.where(is_moving[blocked], COMMUNICATION_COLUMN, WAITING_COLUMN)
        if len(stalls[0]):
            found = innermost(stalls[0], stalls[1], start)
            column, member = np.where(found >= 0, stalls[2][found], column), np.where(found >= 0, -1, member)
        return Segments(owner, start, length, column, member, is_moving)

    def _stalls(self) -> tuple[Array, Array, Array]:
        """The start, end and activity of the stalls that ended, but for those of ranks that only waited."""
        run, found = self._run, [(np.empty(0), np.empty(0), np.empty(0, int))]
        for stall in run.stalls:
            if stall.resumed is not None and not stall.is_waiting:
                own = np.flatnonzero(
                    (run.spans.rank[self._tops] == stall.span.rank) & (self._origin < stall.resumed)
                )
                start, end = (
                    self._position(own, np.array(time)) for time in (stall.span.start, stall.resumed)
                )
                activity = Activity(PAUSE, stall.pause.cause if stall.pause else STALL)
                column = run.activities.index(
                    activity if activity in run.activities else Activity(PAUSE, STALL)
                )
                found.append((start[end > start], end[end > start], np.full((end > start).sum(), column)))
        starts, ends, columns = map(np.concatenate, zip(*found, strict=True))
        return starts, ends, columns


def in_blocks(run: Run, part: RankSteps, most_spans: int = 100_000) -> list[Array]:
    """Splits the rows so that a timeline of each block takes little memory."""
    reached = np.cumsum(span_counts(run, part)) // most_spans
    return np.split(np.arange(len(part)), np.flatnonzero(np.diff(reached)) + 1) if len(part) else []


def span_counts(run: Run, part: RankSteps) -> Array:
    return np.asarray(np.diff(run.contents.offsets)[np.searchsorted(run.contents.tops, part.span)] + 1)
