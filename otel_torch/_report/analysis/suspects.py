"""A suspect is a finding, with the time that mending it would take out of each rank step.

Suspects are taken one after another out of the same residual times, so no time belongs to two of them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from otel_torch._report.arrays import group_ids, group_quantile, median, row_quantiles
from otel_torch._report.model import (
    COMMUNICATION_COLUMN,
    OTHER_COLUMN,
    WAITING_COLUMN,
    WHOLE_STEP,
    WORK,
    Finding,
    Run,
)
from otel_torch._report.spans import Array

MOST_TRACES = 5
LEAST_SHARE = 0.02


@dataclass(eq=False)
class Suspect:
    finding: Finding
    rows: Array  # of `Run.rank_steps`, each once
    columns: list[int]
    amounts: Array  # [row, column]; negative where mending moves work to the rank
    lasting: bool = False  # whether it is in every step, and so in a typical one
    evens_microbatches: bool = False
    least_share: float = LEAST_SHARE  # of a typical step, for its cost to be worth telling
    outside_steps: float = 0  # time that it takes between steps, which no replay sees


class PeerGroup(NamedTuple):
    """The ranks of one pipeline stage, or all of a job's."""

    stage: int
    steps: Array  # in order of time
    ranks: Array
    rows: Array  # [step, rank]; -1 where a rank is missing
    measured: Array  # for each step, whether it is after warm-up
    typical: Array  # and also speaks for the run


class Residual:
    """The times that no suspect has claimed yet."""

    def __init__(self, run: Run) -> None:
        self.run, self.times = run, run.rank_steps.times.copy()
        self.suspects: list[Suspect] = []
        self.groups = [_peer_group(run, int(stage)) for stage in np.unique(run.rank_steps.stage)]
        self.work_columns, may_wait = run.columns(WORK), run.rank_steps.may_wait
        if run.host_clock:
            # The host waits for the device wherever it happens to synchronise, so only whole steps compare.
            whole = run.columns(WORK, WHOLE_STEP)
            merged = [*self.work_columns, WAITING_COLUMN, COMMUNICATION_COLUMN]
            total = self.times[:, merged].sum(axis=1, keepdims=True)
            self.times[:, merged], self.times[:, whole] = 0, total
            self.work_columns, may_wait = whole, np.ones_like(may_wait)
        for column in self.work_columns:
            if may_wait[:, column].any():
                self._take_out_unseen_waits(column, may_wait[:, column])

    def matrix(self, group: PeerGroup, column: int) -> Array:
        """[step, rank], with NaN where a rank is missing."""
        return np.where(group.rows >= 0, self.times[group.rows, column], np.nan)

    def usual(self, group: PeerGroup, work: Array) -> float:
        """What a healthy rank takes in a typical step."""
        chosen = group.typical if group.typical.any() else group.measured
        return median(row_quantiles(work[chosen], 0.25), self.run.steps.weight[group.steps[chosen]])

    def mean_step(self) -> float:
        steps = self.run.steps
        weight = steps.weight * ~steps.warm_up
        total = (steps.duration * weight).sum() + self.run.unrepresented_steps * self.run.step_time
        return float(total / max(weight.sum() + self.run.unrepresented_steps, 1))

    def claim(self, suspect: Suspect) -> None:
        cells = suspect.rows[:, None], np.array(suspect.columns)
        after_warm_up = ~self.run.steps.warm_up[self.run.rank_steps.step[suspect.rows], None]
        suspect.amounts = np.where(
            after_warm_up, np.minimum(suspect.amounts, self.times[cells]), suspect.amounts
        )
        self.times[cells] -= suspect.amounts
        self.suspects.append(suspect)

    def _take_out_unseen_waits(self, column: int, may_wait: Array) -> None:
        """Ranks that wait finish together.

        So only as much of a rank's excess counts as made its step end later, and also, unless it came after
        the meeting, last longer.
        """
        part = self.run.rank_steps
        peers, work = group_ids(part.step, part.stage), self.times[:, column]
        end, length = part.end - self.run.offset_of(part.span), part.times.sum(axis=1)
        late = (end - group_quantile(peers, end, 0.5)[peers]) * self.run.steps.exported[part.step]
        if column != OTHER_COLUMN:
            late = np.minimum(late, length - group_quantile(peers, length, 0.5)[peers])
        most = group_quantile(peers, work, 0.25)[peers] + np.maximum(late, 0)
        self.times[:, column] = np.where(may_wait, np.minimum(work, most), work)


def _peer_group(run: Run, stage: int) -> PeerGroup:
    part, steps = run.rank_steps, run.steps
    own = np.flatnonzero(part.stage == stage)
    indexes, ranks = np.unique(part.step[own]), np.unique(part.rank[own])
    rows = np.full((len(indexes), len(ranks)), -1, np.int32)
    rows[np.searchsorted(indexes, part.step[own]), np.searchsorted(ranks, part.rank[own])] = own
    order = np.lexsort((steps.start[indexes], steps.attempt[indexes]))
    measured = ~steps.warm_up[indexes[order]]
    return PeerGroup(
        stage, indexes[order], ranks, rows[order], measured, measured & steps.typical[indexes[order]]
    )


def trace_ids(run: Run, rows: Array) -> list[str]:
    """Of the first few of these rank steps."""
    codes = run.spans.trace.codes[run.rank_steps.span[rows]]
    firsts = np.sort(np.unique(codes, return_index=True)[1])[:MOST_TRACES]
    return [run.spans.trace.values[code] for code in codes[firsts]]


def step_numbers(run: Run, rows: Array) -> list[int]:
    steps = run.rank_steps.step[rows]
    return [int(number) for number in np.unique(run.steps.number[steps[run.steps.exported[steps]]])]
