"""Finds time away from training: evaluation, checkpoints and the like, and stalls that ended."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Cause, Kind, Phase
from otel_torch._report.analysis.stacks import code_in
from otel_torch._report.analysis.stalls import pause_of, whereabouts
from otel_torch._report.analysis.suspects import MOST_TRACES, Residual, Suspect
from otel_torch._report.arrays import group_ids, group_max, group_sum, median, uncovered_lengths
from otel_torch._report.model import EVALUATION, MS, OTHER, PAUSE, STALL, WORK, Finding, Pause, Run, Stall
from otel_torch._report.spans import Array

_MOST_EXAMPLES = 200


class _Spells(NamedTuple):
    """Columns with a row for each rank step or pass that holds a pause."""

    span: Array
    step: Array  # that it lies in, or follows
    rank: Array
    time: Array


def claim_pauses(residual: Residual) -> None:
    """What precedes the first step is start-up, and so are the pauses of warm-up."""
    run, part, passes = residual.run, residual.run.rank_steps, residual.run.passes
    for column in run.columns(PAUSE):
        if (cause := run.activities[column].name) == STALL:
            continue
        rows = np.flatnonzero((part.times[:, column] > 0) & ~run.steps.warm_up[part.step])
        columns, amounts = [column], part.times[rows, column : column + 1]
        if cause == Cause.LOADER_START:
            for other, waits in waits_for_workers(run, rows).items():
                columns, amounts = [*columns, other], np.column_stack([amounts, waits])
        _claim(
            residual,
            cause,
            Suspect(Finding(PAUSE, [], cause), rows, columns, amounts),
            passes.times[:, column],
        )
    nothing = Suspect(Finding(PAUSE, [], Kind.EVAL), np.empty(0, int), [0], np.empty((0, 1)))
    _claim(residual, EVALUATION, nothing, passes.times[:, run.columns(WORK)].sum(axis=1) * run.evaluates)


def waits_for_workers(run: Run, rows: Array) -> dict[int, Array]:
    """By column, what steps that start a loader wait for the old workers to end and for the first batch."""
    times, columns = run.rank_steps.times, [] if run.host_clock else run.columns(WORK, OTHER, Phase.DATA)
    return {column: np.maximum(times[rows, column] - median(times[:, column]), 0) for column in columns}


def _claim(residual: Residual, cause: str, suspect: Suspect, in_passes: Array) -> None:
    run, part, passes, finding = residual.run, residual.run.rank_steps, residual.run.passes, suspect.finding
    later = np.flatnonzero((in_passes > 0) & (passes.step >= 0))
    inside = _Spells(
        part.span[suspect.rows], part.step[suspect.rows], part.rank[suspect.rows], suspect.amounts.sum(axis=1)
    )
    outside = _Spells(passes.span[later], passes.step[later], passes.rank[later], in_passes[later])
    spells = _Spells(*map(np.concatenate, zip(inside, outside, strict=True)))
    if not len(spells.time):
        return
    step, rank, time = _by_step_and_rank(spells)
    steps, paused = np.unique(step), time >= group_max(step, time)[step] / 2
    everyone = np.array([len(attempt.machines) for attempt in run.attempts])[run.steps.attempt[steps]]
    waited_for = bool((np.bincount(step, paused)[steps] < everyone).mean() > 0.5)
    # Evaluating on every rank is the job's own work, and holds nobody up.
    if cause == EVALUATION and not waited_for:
        return
    worst = spells.span[np.argsort(-spells.time, kind="stable")[:_MOST_EXAMPLES]]
    pause = _commonest(run, cause, worst) or Pause(cause, finding.phase)
    finding.ranks, finding.phase = np.unique(rank[paused]).tolist(), pause.name
    finding.trace_ids = list(dict.fromkeys(map(run.spans.trace.at, worst)))[:MOST_TRACES]
    finding.steps = np.unique(run.steps.number[steps[run.steps.exported[steps]]]).tolist()
    finding.details = {
        "cause": cause,
        "detail": pause.detail,
        "longest_ms": time.max() / MS,
        "waited_for": waited_for,
    }
    suspect.outside_steps = float(group_max(*_by_step_and_rank(outside)[::2]).sum())
    residual.claim(suspect)


def _by_step_and_rank(spells: _Spells) -> tuple[Array, Array, Array]:
    cell = group_ids(spells.step, spells.rank)
    return group_max(cell, spells.step), group_max(cell, spells.rank), group_sum(cell, spells.time)


def _commonest(run: Run, cause: str, tops: Array) -> Pause | None:
    """Among the pauses in these rank spans, the name and detail that take the most time."""
    contents, times = run.contents, Counter[Pause]()
    places = np.searchsorted(contents.tops, tops)
    rows = np.concatenate(
        [contents.rows[contents.offsets[place] : contents.offsets[place + 1]] for place in places]
    )
    for span in run.spans.get(rows[np.isin(contents.column[rows], run.columns(PAUSE, cause) or [-2])]):
        times[pause_of(span)] += span.end - span.start
    return max(sorted(times), key=times.__getitem__, default=None)


def find_ended_stalls(run: Run, told: set[str]) -> list[Finding]:
    """Told whatever they cost, and in warm-up too: each has put a warning in the job's log.

    `told` are the causes of pauses that have a finding already.
    """
    findings = []
    for index, attempt in enumerate(run.attempts):
        ended = [stall for stall in run.stalls if stall.attempt == index and stall.resumed is not None]
        stuck = [stall for stall in ended if not stall.is_waiting]
        # If no rank was stuck and no pause explains it, the collective itself was slow.
        stalls = [s for s in stuck if not (s.pause and s.pause.cause in told)] if stuck or told else ended
        offsets = np.array([attempt.offset(stall.span.rank) for stall in stalls], np.int64)
        starts = np.array([stall.span.start for stall in stalls], np.int64) - offsets
        costs = uncovered_lengths(starts, np.array([stall.resumed for stall in stalls], np.int64) - offsets)
        by_place: dict[Pause, dict[Stall, float]] = defaultdict(dict)
        for stall, cost in zip(stalls, costs, strict=True):
            place = Pause(*stall.pause[:2]) if stall.pause else Pause(STALL, stall.phase)
            by_place[place if stuck else Pause(STALL, ended[0].phase)][stall] = cost
        findings += [_stall_finding(run, pause, alike) for pause, alike in by_place.items()]
    return findings


def _stall_finding(run: Run, pause: Pause, costs: dict[Stall, float]) -> Finding:
    first = next(iter(costs))
    ranks = sorted({stall.span.rank for stall in costs})
    details = {
        "cause": pause.cause,
        "longest_ms": max((stall.resumed or 0) - stall.span.start for stall in costs) / MS,
        "waiting_ranks": ranks if first.is_waiting else [],
        **whereabouts(first),
    }
    traces = list(dict.fromkeys(stall.span.trace_id for stall in costs))[:MOST_TRACES]
    steps = sorted({stall.span.step for stall in costs if stall.span.step is not None})
    cost = run.per_step_ms(sum(costs.values()))
    code = code_in(first.span.text(names.STACKTRACE))
    return Finding(PAUSE, [] if first.is_waiting else ranks, pause.name, cost, traces, steps, details, code)
