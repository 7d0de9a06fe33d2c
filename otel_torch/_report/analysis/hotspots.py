"""Finds where all ranks alike spend much time that is not training: waiting for data, or anywhere else."""

from __future__ import annotations

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind, Phase
from otel_torch._report.analysis.suspects import MOST_TRACES, Residual, Suspect, trace_ids
from otel_torch._report.arrays import group_ids, group_quantile, group_sum, uncovered_lengths
from otel_torch._report.model import MS, OTHER, PHASES, WORK, Finding, Run
from otel_torch._report.spans import Array

_LEAST_SHARE = 0.25
# In a step of a few milliseconds, Python's own overhead is a large share.
_LEAST_FOR_DATA, _LEAST = 2 * MS, 5 * MS
_MANY_FETCHES = 50
_LEAST_SHARE_OF_RUN = 0.1


def is_input_bound(residual: Residual) -> bool:
    data = [] if residual.run.host_clock else residual.run.columns(WORK, Phase.DATA)
    least = max(_LEAST_FOR_DATA, _LEAST_SHARE * residual.mean_step())
    return any(_mean(residual.run, _data_waits(residual, column)) >= least for column in data)


def claim_input_bound(residual: Residual) -> None:
    (column,) = residual.run.columns(WORK, Phase.DATA)
    _claim(residual, "input_bound", column, _data_waits(residual, column))


def claim_shared_source(residual: Residual) -> None:
    """One pipeline that feeds all ranks serves them in turn. The rank that is served last is no straggler."""
    run, part = residual.run, residual.run.rank_steps
    if run.host_clock or not len(run.spans.rows_with(names.SHARED_SOURCE)):
        return
    for column in run.columns(WORK, Phase.DATA):
        waits = group_sum(part.step, residual.times[:, column]) / np.bincount(part.step)
        if _mean(run, waits) >= max(_LEAST_FOR_DATA, _LEAST_SHARE * residual.mean_step()):
            _claim(residual, "input_bound", column, waits)


def claim_hotspots(residual: Residual) -> None:
    run = residual.run
    if not _sees_training(run):
        return
    for column in residual.work_columns:
        if run.activities[column].name not in PHASES:
            level = group_quantile(run.rank_steps.step, residual.times[:, column], 0.25)
            if _mean(run, level) >= max(_LEAST, _LEAST_SHARE * residual.mean_step()):
                _claim(residual, "hotspot", column, level)


def _sees_training(run: Run) -> bool:
    """If not, as in a compiled function, the time outside the phases may be the training itself."""
    seen = {activity.name for activity in run.activities if activity.kind == WORK}
    return not run.host_clock and (Phase.GRAPH in seen or {Phase.FORWARD, Phase.BACKWARD} <= seen)


def _data_waits(residual: Residual, column: int) -> Array:
    """For each step, what a middling rank waits, in the stage that waits longest."""
    part, waits = residual.run.rank_steps, np.zeros(len(residual.run.steps))
    peers = group_ids(part.step, part.stage)
    np.maximum.at(waits, part.step, group_quantile(peers, residual.times[:, column], 0.5)[peers])
    return waits


def _mean(run: Run, by_step: Array) -> float:
    weight = run.steps.weight * ~run.steps.warm_up
    return float(by_step @ weight / max(weight.sum() + run.unrepresented_steps, 1))


def _claim(residual: Residual, kind: str, column: int, level: Array) -> None:
    """Mending it takes the activity away whole, since what is left of it is no rank's own fault."""
    run, part, mean = residual.run, residual.run.rank_steps, _mean(residual.run, level)
    rows = np.arange(len(part))
    distance = np.where(run.steps.warm_up, np.inf, abs(level - mean))[part.step]
    details = {"time_ms": mean / MS, "share": min(1, mean / max(residual.mean_step(), 1))}
    traces = trace_ids(run, np.argsort(distance, kind="stable"))
    finding = Finding(kind, [], run.activities[column].name, None, traces, [], details)
    residual.claim(Suspect(finding, rows, [column], residual.times[:, [column]], lasting=True))


def find_discarded_fetches(run: Run) -> list[Finding]:
    """A job that resumes may fetch and drop all the batches that it has seen, before its first step."""
    spans, steps, total, count, examples = run.spans, run.steps, 0.0, 0.0, list[str]()
    rows = np.flatnonzero(spans.kind.among(Kind.PHASE) & spans.name.among(Phase.DATA))
    evaluating = run.passes.span[run.evaluates]
    rows = rows[~np.isin(spans.trace.codes[rows], spans.trace.codes[evaluating])]
    attempt_of, calls = run.attempt_of(rows), np.maximum(spans.integers(names.CALLS, rows), 1)
    for index, attempt in enumerate(run.attempts):
        if attempt.lost_first_steps or not len(
            own := np.flatnonzero((steps.attempt == index) & steps.exported)
        ):
            continue
        mine, first = attempt_of == index, own[0]
        early = mine & (spans.end[rows] - run.offset_of(rows) <= steps.end[first])
        early &= ~spans.has_step[rows] | ((spans.step[rows] == steps.number[first]) & steps.warm_up[first])
        ranks = len(np.unique(spans.rank[rows[mine]]))
        usual = calls[mine & ~early].sum() / max(len(own) - 1, 1) / max(ranks, 1)
        fetches = group_sum(spans.rank[rows[early]], calls[early]).max(initial=0) - usual
        if fetches >= max(_MANY_FETCHES, 5 * usual):
            busy = spans.integers(names.BUSY_NS, rows[early])
            lengths = np.where(busy >= 0, busy, spans.end[rows[early]] - spans.start[rows[early]])
            total, count = total + group_sum(spans.rank[rows[early]], lengths).max(), count + fetches
            examples.append(spans.trace.at(rows[early][lengths.argmax()]))
    if total <= _LEAST_SHARE_OF_RUN * sum(attempt.end - attempt.start for attempt in run.attempts):
        return []
    details = {"discarded_fetches": round(count), "total_ms": total / MS}
    return [Finding("hotspot", [], Phase.DATA, run.per_step_ms(total), examples[:MOST_TRACES], [], details)]


def find_hotspot_between_steps(run: Run, between_steps: float) -> list[Finding]:
    """A lone process's time between marked steps is in no step. `between_steps` is its total."""
    spans, steps = run.spans, run.steps
    duration = sum(attempt.end - attempt.start for attempt in run.attempts)
    if run.host_clock or between_steps < max(_LEAST_SHARE * duration, _LEAST * run.steps_run, 1):
        return []
    rows = run.contents.loose[spans.kind.take(run.contents.loose).among(Kind.USER, Kind.PHASE)]
    rows = rows[(spans.start[rows] >= steps.start.min()) & (spans.end[rows] <= steps.end.max())]
    rows = rows[np.argsort(-spans.end[rows], kind="stable")]
    by_name = group_sum(spans.name.codes[rows], uncovered_lengths(spans.start[rows], spans.end[rows]))
    named = by_name.max(initial=0) > between_steps / 2
    time = min(by_name.max(), between_steps) if named else between_steps
    phase = spans.name.values[by_name.argmax()] if named else OTHER
    details = {"time_ms": run.per_step_ms(time), "share": time / duration, "between_steps": True}
    return [Finding("hotspot", [], phase, run.per_step_ms(time), [run.trace_id(0)], [], details)]
