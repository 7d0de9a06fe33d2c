"""Splits the run's wall time by cause, so that the parts add up to the whole."""

from __future__ import annotations

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Cause, Kind
from otel_torch._report.analysis.pauses import waits_for_workers
from otel_torch._report.analysis.restarts import Restart
from otel_torch._report.arrays import group_max, group_sum, is_covered
from otel_torch._report.model import EVALUATION, PAUSE, SETUP, STALL, Run
from otel_torch._report.spans import Array

TRAINING, STARTUP, RESTART, REPEATED = "training", "startup", "restart", "repeated_steps"
BETWEEN_STEPS, SHUTDOWN = "between_steps", "shutdown"
CAUSES = (
    *(STARTUP, TRAINING, EVALUATION, Cause.CHECKPOINT, Cause.COMPILE, Cause.GC, Cause.LOADER_START),
    *(STALL, RESTART, REPEATED, BETWEEN_STEPS, SHUTDOWN),
)
_PAUSES = (Cause.LOADER_START, Cause.GC, Cause.COMPILE, Cause.CHECKPOINT)

_Layer = tuple[str, Array, Array]  # a cause, and the starts and ends of its intervals


def split_wall_time(run: Run, restarts: list[Restart]) -> dict[str, float]:
    """From the first span's start to the last one's end. A pause of any rank counts as the job's."""
    steps, first = run.steps, run.attempts[0]
    begin, finish = min(each.start for each in run.attempts), max(each.end for each in run.attempts)
    # Steps that were removed are no start-up, and unsampled ones may precede every span.
    begin = int(steps.start.min() if first.lost_first_steps else steps.start.min(initial=begin))
    ends = steps.last_end
    gaps = np.flatnonzero(steps.unseen_before)
    warm_up = np.flatnonzero(steps.warm_up)
    evaluation = _aligned(run, EVALUATION, run.passes.span[run.evaluates])
    # Later layers cover earlier ones.
    layers: list[_Layer] = [
        (STARTUP, np.array([begin]), np.array([finish])),
        (BETWEEN_STEPS, np.sort(steps.start)[:1], np.sort(ends)[-1:]),
        (SHUTDOWN, np.sort(ends)[-1:], np.full(min(1, len(steps)), finish)),
        (RESTART, np.array([r.stopped for r in restarts], int), np.array([r.resumed for r in restarts], int)),
        (TRAINING, np.append(ends[gaps - 1], steps.start), np.append(steps.start[gaps], ends)),
        evaluation,
        (TRAINING, steps.start[steps.exported], ends[steps.exported]),
        (STARTUP, steps.start[warm_up], np.maximum(steps.start[warm_up], ends[warm_up] - int(run.step_time))),
        *_stalls_and_pauses(run, evaluation),
    ]
    cuts = np.unique(
        np.clip(np.concatenate([edges for layer in layers for edges in layer[1:]]), begin, finish)
    )
    owner = np.zeros(len(cuts) - 1, int)
    for cause, starts, stops in layers:
        owner[is_covered(starts, stops, cuts[:-1])] = CAUSES.index(cause)
    times = dict(zip(CAUSES, group_sum(owner, np.diff(cuts), len(CAUSES)).tolist(), strict=True))

    def move_from_training(cause: str, time: float) -> None:
        times[cause] += (time := min(time, times[TRAINING]))
        times[TRAINING] -= time

    for column in run.columns(PAUSE, *_PAUSES):
        paused = group_max(run.rank_steps.step, run.rank_steps.times[:, column])
        move_from_training(run.activities[column].name, float(paused @ (steps.weight - steps.exported)))
    move_from_training(Cause.LOADER_START, _waits_for_workers(run))
    move_from_training(REPEATED, sum(each.repeated for each in restarts) * run.step_time)
    return times


def _waits_for_workers(run: Run) -> float:
    part, steps = run.rank_steps, run.steps
    starts_loader = part.times[:, run.columns(PAUSE, Cause.LOADER_START)].any(axis=1)
    rows = np.flatnonzero(starts_loader & ~steps.warm_up[part.step])
    waits = sum(waits_for_workers(run, rows).values(), np.zeros(len(rows)))
    return float(group_max(part.step[rows], waits, len(steps)) @ steps.weight)


def _stalls_and_pauses(run: Run, evaluation: _Layer) -> list[_Layer]:
    offsets = np.array(
        [run.attempts[stall.attempt].offset(stall.span.rank) for stall in run.stalls], np.int64
    )
    starts = np.array([stall.span.start for stall in run.stalls], np.int64) - offsets
    ends = np.array([stall.resumed or stall.span.end for stall in run.stalls], np.int64) - offsets
    # Waiting for an evaluation or for set-up to end is no stall of the job's.
    _, *evaluating = evaluation
    setup = np.array([stall.pause is not None and stall.pause.cause == SETUP for stall in run.stalls], bool)
    waiting = np.array([stall.is_waiting for stall in run.stalls], bool)
    counts = ~setup & ~(waiting & is_covered(evaluating[0], evaluating[1], starts // 2 + ends // 2))
    pauses = run.spans.rows_of(Kind.PAUSE)
    causes = run.spans.attribute(names.PAUSE_CAUSE, pauses)
    # Collecting garbage and starting a loader before the first step are part of start-up.
    early = run.spans.end[pauses] - run.offset_of(pauses) <= run.steps.start.min(initial=2**63 - 1)
    causes.codes[early & causes.among(Cause.GC, Cause.LOADER_START)] = -1
    return [
        (STALL, starts[counts], ends[counts]),
        *(_aligned(run, c, pauses[causes.among(c)]) for c in _PAUSES),
    ]


def _aligned(run: Run, cause: str, rows: Array) -> _Layer:
    return cause, run.spans.start[rows] - run.offset_of(rows), run.spans.end[rows] - run.offset_of(rows)
