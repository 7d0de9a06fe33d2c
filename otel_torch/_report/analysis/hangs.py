"""Explains a job that has stopped: which ranks wait for nobody, why, and who only waits for them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind, Outcome
from otel_torch._common.pending_calls import Group, PendingCall
from otel_torch._report.analysis.divergence import Divergence, find_divergence, find_early_end, place_of
from otel_torch._report.analysis.processes import timed_out
from otel_torch._report.analysis.standstill import Standstill, find_standstill
from otel_torch._report.analysis.suspects import MOST_TRACES
from otel_torch._report.model import EVALUATION, MS, OTHER, PAUSE, Finding, Run
from otel_torch._report.spans import Span

_FRAMES = (Kind.RANK, Kind.STEP, Kind.EVAL, Kind.OTHER, Kind.UNSAMPLED, Kind.DUMP)


def find_hangs(run: Run) -> Iterator[Finding]:
    for attempt in range(len(run.attempts)):
        if job := find_standstill(run, attempt):
            for finding in _explain(job):
                finding.details["earlier_attempt"] = attempt < len(run.attempts) - 1
                yield finding


def _explain(job: Standstill) -> Iterator[Finding]:
    graph = job.graph
    idle, device, silent = graph.culprits()
    frozen = sorted(job.frozen - graph.waiting)
    if frozen:
        yield _finding(job, "frozen", frozen)
    idle, silent = ([rank for rank in ranks if rank not in frozen] for ranks in (idle, silent))
    exited = [rank for rank in silent if job.outcome(rank) == Outcome.FINISHED]
    early = find_early_end(job, [*idle, *exited])
    if early:
        yield _out_of_step(job, "stuck" if early.ranks[0] in idle else "absent", early)
    explained = early.ranks if early else []
    yield from _stuck(job, [rank for rank in idle if rank not in explained])
    if device:
        yield _finding(job, "device", device, own_call=_describe(job, job.call(device[0])))
    unexplained = [rank for rank in silent if rank not in explained]
    if absent := _absent(job, unexplained, has_culprit=bool(frozen or idle or device or early)):
        yield _absentees(job, absent)

    culprits = {*frozen, *idle, *device, *silent}
    entered: set[int] = set()
    for ranks in graph.deadlocks(graph.waiting - culprits - graph.behind(culprits)):
        if any(graph.current[rank].awaited for rank in ranks):
            yield _out_of_step(job, "out_of_step", find_divergence(job, ranks))
        else:
            entered |= ranks
    if entered:
        yield _all_entered(job, entered)
    # Between phases, a rank that nobody needs may simply have less to do than those that hang.
    apart = [rank for rank in sorted(job.stalls) if rank not in graph.waiting and rank not in culprits]
    yield from _stuck(job, [rank for rank in apart if not graph.waiting or job.phase(rank) != OTHER])


def _stuck(job: Standstill, ranks: list[int]) -> Iterator[Finding]:
    by_phase: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        by_phase[job.phase(rank)].append(rank)
    yield from (_finding(job, "stuck", alike) for alike in by_phase.values())


def _out_of_step(job: Standstill, how: str, divergence: Divergence) -> Finding:
    kind, ranks, other, step, facts = divergence
    sides = [_side(job, ranks[0], ranks), _side(job, other, sorted(job.graph.waiting | {other}))]
    finding = _finding(
        job, how, ranks, divergence=kind, sides=sides, own_call=_describe(job, job.call(ranks[0])), **facts
    )
    finding.steps = finding.steps if step is None else [step]
    finding.code[1:1] = [frame for frame in job.code(other)[:1] if frame not in finding.code]
    return finding


def _side(job: Standstill, rank: int, candidates: list[int]) -> dict[str, Any]:
    def where(rank: int) -> tuple[object, ...]:
        return place_of(job, rank), _describe(job, job.call(rank))

    call, own = job.call(rank), where(rank)
    return {
        "ranks": [other for other in candidates if where(other) == own],
        "call": _describe(job, call),
        "size": call.size if call else None,
        "step": job.step(rank),
        "phase": job.phase(rank),
        "evaluating": bool(call and call.is_evaluating),
        "frame": next(iter(job.code(rank)), None),
    }


def _all_entered(job: Standstill, ranks: set[int]) -> Finding:
    """They are to blame, as a group, only if other ranks wait for them."""
    if job.graph.behind(ranks) - ranks:
        return _finding(job, "all_entered", sorted(ranks), own_call=_describe(job, job.call(min(ranks))))
    shown = min(ranks, key=lambda rank: (job.graph.current[rank].call.unsure, rank))
    return _finding(job, "all_entered", [], shown, waiting=ranks)


def _absent(job: Standstill, silent: list[int], has_culprit: bool) -> list[int]:
    """Ranks report their stalls at different moments, but all write their dumps at the same one."""
    if job.stalls:
        return [] if has_culprit else silent
    if len(silent) <= len(job.dumps):
        return silent
    # Most dumps were never gathered, so that a missing one says little.
    direct = set[int]().union(*(wait.awaited for wait in set(job.graph.current.values())))
    return [] if has_culprit else sorted(direct.intersection(silent)) or silent


def _absentees(job: Standstill, absent: list[int]) -> Finding:
    run, waiting = job.run, job.graph.behind(absent)
    nearest = job.graph.waits_for(absent)[0].ranks[0]
    last, offset = _last_work(job, absent[0]), run.attempts[job.attempt].offset
    stalls = [job.stalls[rank].span for rank in sorted(waiting) if rank in job.stalls]
    if (
        stalls
        and last is not None
        and last.step is None
        and job.outcome(absent[0]) in (None, Outcome.RUNNING)
    ):
        first = min(stalls, key=lambda span: span.start)
        quiet, lasted = (
            (first.end - offset(first.rank)) - (last.end - offset(last.rank)),
            first.end - first.start,
        )
        if quiet < lasted / 2:
            details = {
                "cause": EVALUATION,
                "still_in": last.name,
                "longest_ms": lasted / MS,
                "waiting_ranks": sorted(waiting),
                "waiting_in": _commonest_call(job, waiting),
            }
            return Finding(PAUSE, absent, Kind.EVAL, run.per_step_ms(lasted), [first.trace_id], [], details)
    last_span = last and {"name": last.name, "step": last.step}
    finding = _finding(job, "absent", absent, nearest, last_span=last_span, outcome=job.outcome(absent[0]))
    finding.phase = OTHER
    return finding


def _last_work(job: Standstill, rank: int) -> Span | None:
    spans = job.run.spans
    rows = np.flatnonzero(spans.rank == rank)
    rows = rows[(job.run.attempt_of(rows) == job.attempt) & ~spans.kind.take(rows).among(Kind.PROCESS)]
    if not len(rows):
        return None
    inner = rows[~spans.kind.take(rows).among(*_FRAMES)]
    rows = inner if len(inner) else rows
    return spans.get(rows[[spans.end[rows].argmax()]])[0]


def _finding(
    job: Standstill,
    how: str,
    ranks: list[int],
    shown: int | None = None,
    waiting: set[int] | None = None,
    **more: Any,
) -> Finding:
    """`shown` is the rank whose whereabouts it gives, by default the first."""
    shown = ranks[0] if shown is None else shown
    others = sorted(job.graph.behind(ranks) - set(ranks) if waiting is None else waiting)
    waits = [wait for wait in job.graph.waits_for(ranks) if wait.held_up]
    direct = [rank for wait in waits if not wait.awaited.isdisjoint(ranks) for rank in wait.held_up]
    stalls = [job.stalls[rank].span for rank in (shown, *others) if rank in job.stalls]
    code, step, span = job.code(shown), job.step(shown), job.span(shown)
    details = {
        "how": how,
        "source": "stalls" if stalls else "flight_recorder",
        "waiting_ranks": others,
        "waiting_in": _commonest_call(job, set(direct) - set(ranks) or others),
        "waits": [
            {"ranks": wait.held_up, "call": _describe(job, wait.call), "for_ranks": sorted(wait.awaited)}
            for wait in waits
        ],
        "stalled_ms": (stalls[0].end - stalls[0].start) / MS if stalls else None,
        "timed_out": sorted(rank for rank, process in job.processes.items() if timed_out(process)),
        "open_spans": span.texts(names.STALL_OPEN_SPANS) if span else [],
        "stalled_in": job.phase(shown),
        "after_step": job.last_step(shown) if step is None else None,
        "stack": job.stack(shown),
        "stacks": [*_stacks(job, ranks), *_stacks(job, others)],
        "frame": next(iter(code), None),
        **more,
    }
    traces = list(dict.fromkeys(stall.trace_id for stall in stalls))[:MOST_TRACES]
    steps = [] if step is None else [step]
    return Finding("hang", sorted(ranks), job.phase(shown), None, traces, steps, details, code)


def _stacks(job: Standstill, ranks: list[int]) -> list[dict[str, Any]]:
    """Each stack once, with its ranks, the commonest first."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        alike[job.stack(rank)].append(rank)
    stacks = sorted(filter(None, alike), key=lambda stack: -len(alike[stack]))
    return [{"ranks": alike[stack], "stack": stack} for stack in stacks]


def _commonest_call(job: Standstill, ranks: Iterable[int]) -> dict[str, Any] | None:
    calls = {rank: call for rank in sorted(ranks) if (call := job.call(rank))}
    sure = [call for call in calls.values() if not call.unsure] or list(calls.values())
    counts = Counter((call.queue, call.sequence) for call in sure)
    return _describe(job, max(sure, key=lambda call: counts[call.queue, call.sequence], default=None))


def _describe(job: Standstill, call: PendingCall | None) -> dict[str, Any] | None:
    if call is None:
        return None
    known = {"peer": call.peer, "description": job.groups.get(call.group, Group()).description or None}
    return {
        "group": call.group,
        "sequence": None if call.unsure else call.sequence,
        "op": call.op,
        **{key: value for key, value in known.items() if value is not None},
    }
