"""Replays steps with other times than the recorded ones.

Each rank works through its step in order, launching collectives and waiting for them. A collective is done
once all its ranks have launched it and the transfer has run. Waiting is never an input: it comes about as it
did in the job, so the replay needs to know nothing of pipelines or any other parallelism.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from otel_torch._common import names
from otel_torch._report.analysis.timeline import Timeline
from otel_torch._report.arrays import (
    expand,
    group_ids,
    group_max,
    group_min,
    group_quantile,
    group_sum,
    ratio,
)
from otel_torch._report.model import COMMUNICATION_COLUMN, COMPUTE, JITTER, WAITING_COLUMN, WORK, Run
from otel_torch._report.spans import Array


class Scenario(NamedTuple):
    times: Array  # [rank step, activity]; waiting is ignored
    even_microbatches: bool = False
    usual_transfers: bool = False  # none takes longer than the median of its kind


class _Round(NamedTuple):
    """Waits whose calls depend only on earlier rounds."""

    waits: Array  # nodes
    launches: Array  # the nodes that launch their calls, grouped by call
    firsts: Array  # where each call's launches begin
    call: Array  # for each wait, which of those calls


class Replay:
    """A node is a moment of a rank step: its beginning, a launch, the end of a wait, or its finish."""

    def __init__(self, run: Run, rows: Array) -> None:
        """`rows` are the rank steps of whole steps, in order."""
        part, self._run = run.rank_steps, run
        line = Timeline(run, part, rows)
        self._recorded = part.times[rows]
        self._step = group_ids(part.step[rows])
        positions = self._place_nodes(line, self._step[line.launches.owner])
        self._gather_pieces(line, positions, part.stage[rows])
        self._rounds = self._order_waits(positions)

        # A rank that finishes one step late begins the next one late. Where the step before is not here, a
        # step follows a copy of itself. A rank that is never seen to wait has its waits among its work.
        key = part.step[rows].astype(np.int64) << 32 | part.rank[rows]
        before = np.minimum(np.searchsorted(key, key - (1 << 32)), len(key) - 1)
        follows = (key[before] == key - (1 << 32)) & (abs(part.start[rows] - part.end[rows[before]]) < JITTER)
        self._before = np.where(follows & run.steps.exported[part.step[rows]], before, np.arange(len(rows)))
        self._synchronised = np.bincount(self._owner[self._is_wait], minlength=len(rows)) > 0

    def durations(self, scenarios: list[Scenario]) -> Array:
        """[step, scenario]"""
        worked = np.cumsum(np.stack([self._work_before_nodes(each) for each in scenarios], axis=1), axis=0)
        transfers = np.stack([self._transfers(each) for each in scenarios], axis=1)
        firsts = np.flatnonzero(np.append(True, np.diff(self._step) > 0))
        finish = self._finish_times(np.zeros((len(self._step), len(scenarios))), worked, transfers)
        lead = np.maximum.reduceat(finish, firsts)[self._step] - finish
        begin = -lead[self._before] * self._synchronised[:, None]
        finish = self._finish_times(begin, worked, transfers)
        return np.asarray(np.maximum.reduceat(finish, firsts) - np.maximum.reduceat(begin, firsts))

    def _finish_times(self, begin: Array, worked: Array, transfers: Array) -> Array:
        # A node's time is the work done up to it, plus the lag that its latest wait left.
        lag, latest = np.empty_like(worked), self._latest_wait
        lag[self._begins] = begin - worked[self._begins]
        for waits, launches, firsts, call in self._rounds:
            lag[waits] = lag[latest[waits - 1]]
            if len(launches):
                met = np.maximum.reduceat(lag[latest[launches]] + worked[launches], firsts)
                lag[waits] = np.maximum(lag[waits], met[call] + transfers[waits] - worked[waits])
        return np.asarray(lag[latest[self._finishes]] + worked[self._finishes])

    def _place_nodes(self, line: Timeline, step: Array) -> Array:
        """Returns each node's position on the timeline's axis."""
        launches, waits, calls, spans = line.launches, line.waits, self._run.calls, self._run.spans
        binding = waits.depends & ~calls.left_early[launches.call_row[waits.launch]]
        awaited, count = waits.launch[binding], len(line.begin)
        owner = np.concatenate([np.arange(count), launches.owner[awaited], launches.owner, np.arange(count)])
        position = np.concatenate([line.begin, waits.end[binding], launches.start, line.finish])
        launch = np.concatenate([np.full(count, -1), awaited, np.arange(len(step)), np.full(count, -1)])
        # At one moment, waits end before the next call is launched, but never before their own.
        begin, wait, launching, instant_wait, finish = range(5)
        wait_role = np.where(waits.end[binding] > launches.start[awaited], wait, instant_wait)
        role = np.concatenate(
            [np.full(count, begin), wait_role, np.full(len(step), launching), np.full(count, finish)]
        )
        until_done = np.zeros(len(role), bool)
        until_done[count : count + len(awaited)] = waits.until_done[binding]

        order = np.lexsort((role, position, owner))
        role, launch, until_done, self._owner = role[order], launch[order], until_done[order], owner[order]
        self._begins, self._finishes = np.flatnonzero(role == begin), np.flatnonzero(role == finish)
        self._is_wait, self._is_launch = (role == wait) | (role == instant_wait), role == launching
        self._latest_wait = np.maximum.accumulate(
            np.where(self._is_wait | (role == begin), np.arange(len(role)), 0)
        )
        self._call = np.append(group_ids(step, calls.call[launches.call_row]), -1)[launch]

        rows = calls.span[launches.call_row]
        sizes = (
            spans.attribute(key, rows).codes for key in (names.COLLECTIVE_BYTES, names.COLLECTIVE_GROUP_SIZE)
        )
        kind = group_ids(launches.name, *sizes)
        usual = np.minimum(launches.transfer, group_quantile(kind, launches.transfer, 0.5)[kind])
        self._transfer, self._usual_transfer = (
            np.append(t, 0)[launch] * until_done for t in (launches.transfer, usual)
        )
        return np.asarray(position[order])

    def _order_waits(self, positions: Array) -> list[_Round]:
        nodes = np.arange(len(self._call))
        launches = nodes[self._is_launch][np.argsort(self._call[self._is_launch], kind="stable")]
        unlaunched = np.bincount(self._call[launches])
        offsets = np.append(0, np.cumsum(unlaunched))
        stops = np.append(nodes[~self._is_launch], len(nodes))
        next_stop = stops[np.searchsorted(stops, nodes, "right")]
        rounds, passed, pending = list[_Round](), self._begins, nodes[:0]
        while True:
            np.subtract.at(unlaunched, self._call[expand(passed + 1, next_stop[passed])[1]], 1)
            pending = np.append(pending, next_stop[passed][self._is_wait[next_stop[passed]]])
            if not len(pending):
                return rounds
            if (ready := unlaunched[self._call[pending]] == 0).any():
                calls, call = np.unique(self._call[pending[ready]], return_inverse=True)
                which, places = expand(offsets[calls], offsets[calls + 1])
                rounds.append(
                    _Round(
                        pending[ready], launches[places], np.searchsorted(which, np.arange(len(calls))), call
                    )
                )
            else:
                # Calls that wait for one another in a circle cannot all have blocked. The earliest did not.
                owner = self._owner[pending]
                moment = positions[pending] - positions[self._begins[owner]]
                ready = moment == group_min(self._step[owner], moment)[self._step[owner]]
                rounds.append(_Round(pending[ready], nodes[:0], nodes[:0], nodes[:0]))
            passed, pending = pending[ready], pending[~ready]

    def _gather_pieces(self, line: Timeline, positions: Array, stage: Array) -> None:
        """A piece is the time that one span's own work takes between two nodes."""
        segments, columns = line.segments, len(self._run.activities)
        working = ~np.isin(segments.column, (WAITING_COLUMN, COMMUNICATION_COLUMN))
        node = np.searchsorted(positions, segments.start[working], "right")
        piece = group_ids(node, segments.column[working], segments.member[working])
        self._length = group_sum(piece, segments.length[working])
        self._node, column, member = (
            group_max(piece, values) for values in (node, segments.column[working], segments.member[working])
        )
        owner = self._owner[self._node]
        self._cell = owner * columns + column
        # Time is taken first from the pieces that are longer than the same piece of other rank steps.
        alike = group_ids(stage[owner], column, self._node - self._begins[owner])
        self._excess = np.maximum(self._length - group_quantile(alike, self._length, 0.25)[alike], 0)
        span = group_ids(self._cell, member)
        spans_in_cell = np.bincount(group_max(span, self._cell))[self._cell]
        self._even_part = self._length / group_sum(span, self._length)[span] / spans_in_cell
        self._is_compute = np.isin(column, self._run.columns(WORK, *COMPUTE))

    def _work_before_nodes(self, scenario: Scenario) -> Array:
        """For each node, the work since the node before it."""
        times = np.maximum(scenario.times, 0)
        times[:, [WAITING_COLUMN, COMMUNICATION_COLUMN]] = 0
        wanted, cell = times.ravel(), self._cell
        total, excess = group_sum(cell, self._length, len(wanted)), group_sum(cell, self._excess, len(wanted))
        from_excess = np.clip(total - wanted, 0, excess)
        length = self._length - self._excess * ratio(from_excess, excess)[cell]
        length *= ratio(wanted, total - from_excess)[cell]
        if scenario.even_microbatches:
            length = np.where(self._is_compute, self._even_part * wanted[cell], length)
        work = group_sum(self._node, length, len(self._owner))
        # An activity that the recorded step lacks comes last.
        work[self._finishes] += (wanted * (total == 0)).reshape(times.shape).sum(axis=1)
        return work

    def _transfers(self, scenario: Scenario) -> Array:
        wanted, recorded = scenario.times[:, COMMUNICATION_COLUMN], self._recorded[:, COMMUNICATION_COLUMN]
        transfer = self._transfer * np.clip(ratio(wanted, recorded, 1), 0, 1)[self._owner]
        return np.asarray(
            np.minimum(transfer, self._usual_transfer) if scenario.usual_transfers else transfer
        )
