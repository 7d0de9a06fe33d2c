"""The figures behind the findings: time by rank, and the slowest steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_torch._common.names import Phase
from otel_torch._report.arrays import group_max, group_sum, row_quantiles
from otel_torch._report.model import (
    COMMUNICATION_COLUMN,
    MS,
    OTHER,
    PAUSE,
    PHASES,
    WAITING_COLUMN,
    WORK,
    Activity,
    Run,
)
from otel_torch._report.spans import Array

_ALWAYS_SHOWN = (Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
_SLOWEST = 5
# Enough rank steps to know what is usual, whatever the run's size.
_SAMPLE = 20_000


@dataclass
class RankTimes:
    """Means for a step, after warm-up."""

    rank: int
    machine: str
    phases_ms: dict[str, float | None]  # work alone; None for a phase that was never seen
    working_ms: float
    paused_ms: float
    waiting_ms: float
    communication_ms: float
    hidden_communication_ms: float


@dataclass
class SlowStep:
    step: int
    duration_ms: float
    trace_id: str
    ranks: list[int]  # empty if there is no single cause
    activity: Activity | None
    excess_ms: float


def phase_columns(run: Run) -> dict[str, int | None]:
    """The phases in the order in which they are shown. None for a usual one that was never seen."""
    seen = run.rank_steps.seen.sum(axis=0)
    columns = {run.activities[column].name: column for column in run.columns(WORK) if seen[column]}
    standard = [phase for phase in PHASES if phase in columns or phase in _ALWAYS_SHOWN]
    return {
        phase: columns.get(phase) for phase in (*standard, *sorted({*columns} - {*standard, OTHER}), OTHER)
    }


def rank_times(run: Run) -> list[RankTimes]:
    part, phases = run.rank_steps, phase_columns(run)
    weight = (run.steps.weight * ~run.steps.warm_up)[part.step]
    total = group_sum(part.rank, weight)
    ranks = np.flatnonzero(total)

    def means(values: Array) -> Array:
        return np.asarray(group_sum(part.rank, values * weight)[ranks] / total[ranks] / MS)

    times, seen = (np.stack([means(column) for column in each.T], axis=1) for each in (part.times, part.seen))
    hidden = np.maximum(means(part.transfers) - times[:, COMMUNICATION_COLUMN], 0)
    working, paused = (times[:, run.columns(kind)].sum(axis=1) for kind in (WORK, PAUSE))
    latest = group_max(part.rank, np.arange(len(part)))
    return [
        RankTimes(
            rank,
            run.spans.machine.at(part.span[latest[rank]]),
            {
                name: float(times[row, c]) if c is not None and seen[row, c] else None
                for name, c in phases.items()
            },
            float(working[row]),
            float(paused[row]),
            float(times[row, WAITING_COLUMN]),
            float(times[row, COMMUNICATION_COLUMN]),
            float(hidden[row]),
        )
        for row, rank in enumerate(ranks.tolist())
    ]


def slowest_steps(run: Run) -> list[SlowStep]:
    steps, part = run.steps, run.rank_steps
    typical = steps.typical & ~steps.warm_up
    sample = np.flatnonzero((typical if typical.any() else ~steps.warm_up)[part.step])
    if len(sample) > _SAMPLE:
        sample = np.random.default_rng(0).choice(sample, _SAMPLE, replace=False)
    usual = np.zeros((part.stage.max(initial=0) + 1, len(run.activities)))
    for stage in np.unique(part.stage[sample]):
        usual[stage] = row_quantiles(part.times[sample[part.stage[sample] == stage]].T, 0.5)
    candidates = np.flatnonzero(steps.exported & ~steps.warm_up)
    slowest = candidates[np.argsort(-steps.duration[candidates], kind="stable")[:_SLOWEST]]
    return [_slow_step(run, step, usual) for step in slowest.tolist()]


def _slow_step(run: Run, step: int, usual: Array) -> SlowStep:
    part, rows, duration = run.rank_steps, run.rows_of_step(step), run.steps.duration[step]
    excess = part.times[rows] - usual[part.stage[rows]]
    excess[:, WAITING_COLUMN] = 0
    if run.host_clock:
        excess[:, [*run.columns(WORK), COMMUNICATION_COLUMN]] = 0
    worst, column = np.unravel_index(excess.argmax(), excess.shape)
    most = float(excess[worst, column])
    found = SlowStep(
        int(run.steps.number[step]), float(duration / MS), run.trace_id(rows[worst]), [], None, most / MS
    )
    if most > max(0.05 * run.step_time, (duration - run.step_time) / 4):
        found.ranks, found.activity = (
            part.rank[rows[excess[:, column] >= most / 2]].tolist(),
            run.activities[column],
        )
    return found
