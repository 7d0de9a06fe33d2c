"""Says which ranks of a deadlock left the common path, how, and in which step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from otel_torch._common.pending_calls import PendingCall
from otel_torch._report.analysis.habits import calls_left_out, find_drift, find_skipped_batch, progress
from otel_torch._report.analysis.short_epochs import find_short_epoch
from otel_torch._report.analysis.standstill import Standstill
from otel_torch._report.analysis.wait_graph import EQUAL_SIZES

OUT_OF_DATA = "out_of_data"
LEFT_LOOP = "left_loop"
EXTRA = "extra_collective"
SKIPPED = "skipped_collective"
SKIPPED_BATCH = "skipped_batch"
BRANCH = "other_branch"
SIZES = "different_sizes"
CYCLE = "cycle"


class Divergence(NamedTuple):
    kind: str
    ranks: list[int]
    other: int  # a rank of the other side
    step: int | None
    facts: dict[str, Any]


def find_divergence(job: Standstill, cycle: set[int]) -> Divergence:
    """The ranks of `cycle` wait only for one another."""
    sides = _sides(cycle, lambda rank: place_of(job, rank))
    if len(sides) < 2:
        # From one line, ranks may still call their groups in different orders.
        sides = _sides(cycle, lambda rank: _call(job, rank).group)
    if len(sides) < 2:
        first = min(cycle)
        other = min(job.graph.current[first].awaited & cycle - {first}, default=first)
        return Divergence(CYCLE, sorted(cycle), other, job.step(first), {})
    leaders = sorted(sides, key=lambda rank: -len(sides[rank]))
    # Where one group's ranks disagree, those of its sibling groups may show which call is the right one.
    in_one_group = len({_call(job, rank).group for rank in leaders}) == 1
    crowd = Counter(place_of(job, rank) for rank in job.graph.waiting if in_one_group)

    def oddness(rank: int) -> tuple[int, bool, bool, int]:
        is_unusual = calls_left_out(job, rank) != 0
        return -len(sides[rank]), _call(job, rank).is_evaluating, is_unusual, -crowd[place_of(job, rank)]

    by_oddness = sorted(leaders, key=lambda rank: (oddness(rank), progress(job, rank)))
    other, odd = by_oddness[0], by_oddness[-1]
    group = _call(job, odd).group
    if group == _call(job, other).group and (drift := _drift(job, odd, other, group)):
        return drift._replace(ranks=sides[drift.ranks[0]])
    for ahead in leaders:
        if short := _out_of_data(job, sorted(cycle), ahead):
            return short
    for behind, ahead in ((odd, other), (other, odd)):
        if skipped := _skipped_batch(job, behind, ahead):
            return skipped
    if _call(job, other).is_evaluating and not _call(job, odd).is_evaluating:
        odd, other = other, odd
    ranks = sides[odd]
    if oddness(odd) == oddness(other) and progress(job, odd) == progress(job, other):
        # Nothing tells which side is right, so both are named.
        ranks = [*ranks, *(rank for rank in sorted(cycle) if rank not in ranks)]
    if _call(job, odd).is_evaluating and not _call(job, other).is_evaluating:
        return Divergence(EXTRA, ranks, other, job.last_step(odd), {"in_evaluation": True})
    kind = _kind(job, odd, other)
    step = job.step(other if kind == SKIPPED else odd)
    return Divergence(kind, ranks, other, job.step(odd) if step is None else step, {})


def find_early_end(job: Standstill, idle: list[int]) -> Divergence | None:
    """Whether ranks that are in no call have merely run out of calls sooner than one that waits for them."""
    if (wait := next((wait for wait in job.graph.waits_for(idle) if wait.held_up), None)) is None:
        return None
    waiter, awaited = wait.held_up[0], min(wait.awaited.intersection(idle), default=idle[0])
    return (
        _drift(job, awaited, waiter, wait.call.group)
        or _out_of_data(job, idle, waiter)
        or _skipped_batch(job, awaited, waiter)
    )


def _sides(ranks: set[int], key: Callable[[int], Hashable]) -> dict[int, list[int]]:
    """The ranks with each key, by the lowest of them."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        alike[key(rank)].append(rank)
    return {side[0]: side for side in alike.values()}


def _skipped_batch(job: Standstill, rank: int, other: int) -> Divergence | None:
    step = find_skipped_batch(job, rank, other)
    return None if step is None else Divergence(SKIPPED_BATCH, [rank], other, step, {})


def _out_of_data(job: Standstill, ranks: list[int], other: int) -> Divergence | None:
    if (short := find_short_epoch([job.span(rank) for rank in ranks], job.span(other))) is None:
        return None
    kind = OUT_OF_DATA if short.is_exhausted else LEFT_LOOP
    return Divergence(kind, short.ranks, other, job.step(other), {"short_epoch": short._asdict()})


def _call(job: Standstill, rank: int) -> PendingCall:
    return job.call(rank) or PendingCall("")


def place_of(job: Standstill, rank: int) -> Hashable:
    """Equal for ranks at the same place in the program, though their groups may be siblings."""
    call = _call(job, rank)
    if call.is_message:
        return call.op, call.function, call.line
    size = call.size if call.op in EQUAL_SIZES else None
    return call.op, call.sequence, size, job.step(rank), job.phase(rank), call.function, call.line


def _kind(job: Standstill, odd: int, other: int) -> str:
    own, theirs = _call(job, odd), _call(job, other)
    if (ours := progress(job, odd)) != (others := progress(job, other)):
        return SKIPPED if ours > others else EXTRA
    if calls_left_out(job, odd):
        return SKIPPED
    is_same_place = all(
        getattr(own, key) == getattr(theirs, key) for key in ("op", "group", "function", "line")
    )
    return SIZES if is_same_place and own.size != theirs.size else BRANCH


def _drift(job: Standstill, one: int, other: int, group: str) -> Divergence | None:
    if (drift := find_drift(job, one, other, group)) is None:
        return None
    odd, rest = (drift.more, drift.fewer) if drift.is_extra else (drift.fewer, drift.more)
    return Divergence(EXTRA if drift.is_extra else SKIPPED, [odd], rest, drift.step, {"earlier": True})
