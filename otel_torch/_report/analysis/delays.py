"""Finds delays that come now and then: on some ranks, by turns, or on most ranks at once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from otel_torch._common.names import Phase
from otel_torch._report.analysis.causes import likely_causes
from otel_torch._report.analysis.evidence import Delays, Sifting
from otel_torch._report.analysis.suspects import Residual, Suspect, step_numbers, trace_ids
from otel_torch._report.arrays import median, row_quantiles
from otel_torch._report.model import COMMUNICATION_COLUMN, MS, WORK, Finding, Run
from otel_torch._report.spans import Array

# The scheduler alone takes a core away for several milliseconds.
_LEAST_SHARE, _LEAST = 0.10, 8 * MS
# A delay that came only once or twice must be beyond anything that a scheduler does.
_SINGLE_STEPS, _SINGLE_LEAST = 2, 500 * MS
_MOST_SINGLES = 2
# Delays whose sizes differ by this factor, with none between, have different causes.
_APART = 4


class _Source(NamedTuple):
    """Where to look for delays."""

    column: int
    shared_by: (
        int | None
    )  # the index of the peer group whose ranks are delayed at once; None for single ranks


def claim_single_delays(residual: Residual, only_outliers: bool) -> None:
    """With `only_outliers`, just those far larger than the rest, which another finding might swallow."""
    run = residual.run
    least = max(_SINGLE_LEAST, _SINGLE_STEPS * run.step_time)
    sources = _sources(residual, residual.work_columns)
    # A stall in a collective has a finding of its own.
    if not any(stall.resumed is not None for stall in run.stalls):
        sources += [_Source(COMMUNICATION_COLUMN, index) for index in range(len(residual.groups))]
    faults = []
    for source in sources:
        delays, _ = _find(residual, source, least / _APART)
        delays = delays[~delays.warm_up]
        large = delays[: _first_break(delays)] if only_outliers else delays
        large = large[large.size >= least]
        stands_out = len(large) in (len(delays), _first_break(delays)) or not only_outliers
        if stands_out and 0 < len(np.unique(run.rank_steps.step[large.row])) <= _MOST_SINGLES:
            faults.append((source, large))
    _claim(residual, faults)


def claim_recurring_delays(residual: Residual, input_bound: bool) -> None:
    """In an input-bound job data comes in bursts, so there only a rank's delay against its peers counts."""
    run, siftings = residual.run, []
    data = run.columns(WORK, Phase.DATA) if input_bound else []
    for source in _sources(residual, residual.work_columns):
        if source.shared_by is None or source.column not in data:
            delays, next_size = _find(residual, source, max(_LEAST, _LEAST_SHARE * run.step_time))
            ranks = sum(len(group.ranks) for group in residual.groups) if source.shared_by is None else 1
            siftings.append(
                (source, Sifting(delays[delays.peers > (source.column in data)], next_size, ranks))
            )
    background = np.sort(np.concatenate([[], *(sifting.unexplained() for _, sifting in siftings)]))[::-1]
    _claim(residual, [(source, sifting.faults(background)) for source, sifting in siftings])


def _sources(residual: Residual, columns: list[int]) -> list[_Source]:
    groups = [index for index, group in enumerate(residual.groups) if len(group.ranks) > 1]
    return [_Source(column, shared_by) for column in columns for shared_by in (None, *groups)]


def _find(residual: Residual, source: _Source, least: float) -> tuple[Delays, float]:
    """The delays of at least this size, and the size of the largest that is smaller."""
    run, part = residual.run, residual.run.rank_steps
    found, next_size = [(np.empty(0), np.empty(0, int), np.empty(0, int))], 0.0
    for group in residual.groups if source.shared_by is None else [residual.groups[source.shared_by]]:
        work, rows = residual.matrix(group, source.column), group.rows
        usual, level = residual.usual(group, work), row_quantiles(work, 0.5)
        has_peers = (rows >= 0).sum(axis=1) > 1
        if source.shared_by is None:
            # A rank without peers in this step is compared with other steps.
            sizes, peers = work - np.where(has_peers, level, usual)[:, None], len(group.ranks)
        else:
            counts = group.measured & (has_peers | (source.column == COMMUNICATION_COLUMN))
            sizes, rows, peers = (
                np.where(counts, level - usual, 0)[:, None],
                rows.max(axis=1, keepdims=True),
                1,
            )
        found.append((sizes[sizes >= least], rows[sizes >= least], np.full((sizes >= least).sum(), peers)))
        next_size = max(next_size, sizes[(sizes < least) & group.measured[:, None]].max(initial=0))
    size, row, peers_of = map(np.concatenate, zip(*found, strict=True))
    step, rank = part.step[row], part.rank[row] * (source.shared_by is None)
    delays = Delays(
        size, row, run.steps.number[step], rank, part.stage[row], peers_of, run.steps.warm_up[step]
    )
    return delays[np.argsort(-size, kind="stable")], next_size


def _first_break(delays: Delays) -> int:
    """How many of the largest come before a wide gap in their sizes."""
    return (
        int(np.append(delays.size[:-1] >= _APART * delays.size[1:], True).argmax()) + 1 if len(delays) else 0
    )


class _Fault(NamedTuple):
    rows: Array
    amounts: dict[int, Array]  # by column
    shared: bool


def _claim(residual: Residual, found: list[tuple[_Source, Delays]]) -> None:
    run, faults = residual.run, list[_Fault]()
    for source, delays in found:
        while not delays.warm_up.all():
            measured = delays[~delays.warm_up]
            rest = measured.size[_first_break(measured) :]
            larger = delays.size > (rest[0] * _APART / 2 if len(rest) else 0)
            _merge(run, faults, _fault(run, source, delays[larger]))
            delays = delays[~larger]
    for fault in faults:
        amounts = np.stack(list(fault.amounts.values()), axis=1)
        residual.claim(Suspect(_finding(run, fault), fault.rows, list(fault.amounts), amounts))


def _fault(run: Run, source: _Source, delays: Delays) -> _Fault:
    if source.shared_by is None:
        return _Fault(delays.row, {source.column: delays.size}, False)
    part, by_step = run.rank_steps, np.zeros(len(run.steps))
    by_step[part.step[delays.row]] = delays.size
    rows = np.flatnonzero((by_step[part.step] > 0) & (part.stage == delays.stage[0]))
    return _Fault(rows, {source.column: by_step[part.step[rows]]}, True)


def _merge(run: Run, faults: list[_Fault], new: _Fault) -> None:
    """Delays in the same steps are one fault if all stages have them, or a rank does in both directions."""
    directions = set(run.columns(WORK, Phase.FORWARD, Phase.BACKWARD))
    for place, known in enumerate(faults):
        same_column, columns = known.amounts.keys() == new.amounts.keys(), [*{**known.amounts, **new.amounts}]
        if known.shared != new.shared or not ((same_column and new.shared) or {*columns} == directions):
            continue
        ones, others = (run.rank_steps.step[f.rows] if new.shared else f.rows for f in (known, new))
        if 2 * len(np.intersect1d(ones, others)) > len(np.union1d(ones, others)):
            rows = np.union1d(known.rows, new.rows)
            amounts = {column: np.zeros(len(rows)) for column in columns}
            for fault in (known, new):
                for column, sizes in fault.amounts.items():
                    amounts[column][np.searchsorted(rows, fault.rows)] += sizes
            faults[place] = _Fault(rows, amounts, new.shared)
            return
    faults.append(new)


def _finding(run: Run, fault: _Fault) -> Finding:
    part = run.rank_steps
    sizes, measured = np.sum(list(fault.amounts.values()), axis=0), ~run.steps.warm_up[part.step[fault.rows]]
    examples = fault.rows[measured][np.argsort(-sizes[measured], kind="stable")]
    column = max(fault.amounts, key=lambda column: fault.amounts[column].sum())
    phase, steps = run.activities[column].name, step_numbers(run, fault.rows)
    details: dict[str, Any] = {
        "pattern": "shared",
        "delay_ms": median(sizes[measured]) / MS,
        "phases": [run.activities[column].name for column in fault.amounts],
    }
    rank = part.rank[fault.rows]
    ranks, counts = np.unique(rank, return_counts=True)
    # Ranks that are late in the same steps share one delay; it does not move among them.
    moving = counts.min() < 0.75 * len(np.unique(part.step[fault.rows]))
    if fault.shared or (len(ranks) == len(run.ranks) > 1 and not moving):
        return Finding("slow_steps", [], phase, None, trace_ids(run, examples), steps, details)
    by_rank = np.split(fault.rows[np.argsort(rank, kind="stable")], np.cumsum(counts)[:-1])
    details |= {
        "pattern": "moving" if moving else "intermittent",
        "steps_by_rank": {
            str(one): step_numbers(run, rows) for one, rows in zip(ranks, by_rank, strict=True)
        },
        **likely_causes(run, phase, examples, median(fault.amounts[column][measured])),
    }
    recurs = len(run.ranks) > 1 and len(np.unique(part.step[examples])) > _MOST_SINGLES
    kind = "straggler" if recurs else "slow_steps"
    return Finding(kind, ranks.tolist(), phase, None, trace_ids(run, examples), steps, details)
