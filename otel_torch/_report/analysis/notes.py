"""Finds what a reader must know about the data before trusting the report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind, Outcome
from otel_torch._report.arrays import group_max, group_min
from otel_torch._report.model import MS, Note, Run
from otel_torch._report.spans import Array

# Collectives end this close together even on a busy machine, so a smaller offset may be none.
_SKEW = 5 * MS

_Facts = Iterator[tuple[str, dict[str, Any]]]


def find_notes(run: Run) -> Iterator[Note]:
    if run.host_clock:
        yield Note("host_clock", {})
    for index in range(len(run.attempts)):
        own = np.flatnonzero((run.steps.attempt == index) & run.steps.exported)
        for check in (_sampling, _missing_steps, _missing_ranks, _clocks, _side_streams, _errors):
            yield from (Note(kind, facts, index) for kind, facts in check(run, index, own))
    part = run.rank_steps
    # A step that failed never came to its collectives.
    unsure = np.flatnonzero(part.may_wait[~run.spans.failed[part.span]].any(axis=0))
    if len(run.ranks) > 1 and not run.host_clock and len(unsure):
        yield Note(
            "untimed_collectives", {"phases": [run.activities[column].name for column in unsure[::-1]]}
        )
    if left_out := run.spans.integers(
        names.LEFT_OUT_SPANS, part.span[run.steps.exported[part.step]], 0
    ).sum():
        yield Note("left_out", {"spans": int(left_out)})


def _has_failed(run: Run, index: int) -> bool:
    """Then a finding names the rank that was first. Spans would point at those that lived to send theirs."""
    return any(each.attempt == index and each.span.error is not None for each in run.processes)


def _ended_there(run: Run, index: int, ranks: Array, last_steps: Array) -> Array:
    """Whether each rank finished after that step, as one with fewer batches does under DDP's `join`."""
    ends = {
        each.span.rank: each.span.step
        for each in run.processes
        if each.attempt == index and each.outcome == Outcome.FINISHED and each.span.step is not None
    }
    # The fetch that finds the loader empty counts to the next step.
    latest = last_steps + run.attempts[index].stride
    return np.asarray(np.array([ends.get(rank, np.inf) for rank in ranks.tolist()]) <= latest)


def _steps_run(run: Run, index: int, own: Array) -> float:
    return float(
        max(run.steps.weight[run.steps.attempt == index].sum(), len(own) + run.steps.unseen_before[own].sum())
    )


def _sampling(run: Run, index: int, own: Array) -> _Facts:
    if (every := run.attempts[index].sample_every) > 1:
        facts = {"every": every, "seen": len(own), "run": _steps_run(run, index, own)}
        if (~run.steps.exported & (run.steps.attempt == index)).any():
            yield "sampled_with_totals", facts
        else:
            unusual = int((~run.steps.typical[own]).sum())
            yield (
                "sampled",
                {
                    **facts,
                    "unusual": unusual,
                    "none_typical": not (run.steps.typical & ~run.steps.warm_up)[own].any(),
                },
            )


def _missing_steps(run: Run, index: int, own: Array) -> _Facts:
    attempt, steps = run.attempts[index], run.steps
    if attempt.lost_first_steps:
        first = int(steps.number[own[0]])
        yield "first_steps_removed", {"first": first, "last_removed": first - attempt.stride}
    if len(gaps := own[steps.unseen_before[own] >= attempt.sample_every]):
        firsts, lasts = steps.number[gaps - 1] + attempt.stride, steps.number[gaps] - attempt.stride
        yield (
            "missing_steps",
            {
                "seen": len(own),
                "run": _steps_run(run, index, own),
                "gaps": list(zip(firsts.tolist(), lasts.tolist(), strict=True)),
                "removed": attempt.files_removed,
            },
        )


def _missing_ranks(run: Run, index: int, own: Array) -> _Facts:
    attempt, part = run.attempts[index], run.rank_steps
    if silent := set(range(attempt.world_size)) - attempt.machines.keys():
        yield "missing_ranks", {"ranks": silent, "world_size": attempt.world_size}
    # A rank may find a step slow that its peers do not, so only sampled steps must be whole.
    rows = np.flatnonzero(np.isin(part.step, own))
    kept = part.step[rows[run.spans.attribute(names.KEPT, part.span[rows]).codes >= 0]]
    if not len(rows := rows[~np.isin(part.step[rows], kept)]):
        return
    ranks = np.unique(part.rank[rows])
    last = group_max(part.rank[rows], part.step[rows])[ranks]
    early = (last < last.max()) & ~_ended_there(run, index, ranks, run.steps.number[last])
    if early.any() and not _has_failed(run, index):
        first, final = run.steps.number[[last[early].min(), last.max()]].tolist()
        yield "ranks_cut_short", {"ranks": ranks[early].tolist(), "first": first, "last": final}
    counts = np.bincount(part.step[rows])[: last.min()]
    if len(partial := np.flatnonzero((counts > 0) & (counts < len(ranks)))):
        yield "partial_steps", {"steps": run.steps.number[partial].tolist(), "removed": attempt.files_removed}


def _clocks(run: Run, index: int, own: Array) -> _Facts:
    attempt = run.attempts[index]
    machines = set(attempt.machines.values())
    machine, offset = max(sorted(attempt.offsets.items()), key=lambda item: abs(item[1]), default=("", 0))
    if abs(offset) >= _SKEW:
        yield "skew", {"machine": machine, "offset": offset}
    if len(machines) > 1 and len(own) and (unknown := machines - attempt.offsets.keys()):
        yield "unknown_offsets", {"machines": len(unknown)}


def _side_streams(run: Run, index: int, own: Array) -> _Facts:
    calls, spans, part = run.calls, run.spans, run.rank_steps
    if not part.side_streams[np.isin(part.step, own)].any():
        return
    chosen = (calls.transfer > 0) & (run.attempt_of(calls.span) == index)
    chosen &= spans.attribute(names.DEVICE_STREAM, calls.span).codes >= 0
    if not len(rows := calls.span[chosen]):
        return
    length = spans.end[rows] - spans.start[rows]
    came_last = length == group_min(calls.call[chosen], length)[calls.call[chosen]]
    shares = np.bincount(spans.rank[rows], came_last) / np.maximum(np.bincount(spans.rank[rows]), 1)
    is_habit = max(0.5, 1.5 / len(run.attempts[index].machines)) <= shares.max() > np.median(shares)
    yield "side_streams", {"last_rank": int(shares.argmax()) if is_habit else None, "share": shares.max()}


def _errors(run: Run, index: int, own: Array) -> _Facts:
    spans = run.spans
    rows = np.flatnonzero(spans.failed)
    rows = rows[(run.attempt_of(rows) == index) & ~spans.kind.take(rows).among(Kind.STALL, Kind.PROCESS)]
    if len(rows) and not _has_failed(run, index):
        (first,) = spans.get(
            rows[np.lexsort((-spans.start[rows], spans.end[rows] - run.offset_of(rows)))[:1]]
        )
        error = first.error or first.text(names.ERROR_TYPE)
        yield (
            "failed_spans",
            {"count": len(rows), "name": first.name, "step": first.step, "rank": first.rank, "error": error},
        )
