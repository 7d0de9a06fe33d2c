"""Pairs each collective across ranks, and learns from the pairs: clock offsets and transfer times."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np

from otel_torch._common import names
from otel_torch._report.analysis.wait_graph import MEETINGS
from otel_torch._report.arrays import group_ids, group_max, group_min, group_quantile
from otel_torch._report.model import JITTER, Attempt, Calls, clock_offsets
from otel_torch._report.spans import Array, Spans

# One odd pair of ends must not move a clock.
_LEAST_PAIRS = 3


def match_calls(spans: Spans, attempts: list[Attempt], attempt_of_label: Array) -> Calls:
    """Also fills in each attempt's clock offsets."""
    rows = spans.rows_of(names.Kind.COLLECTIVE).astype(np.int32)
    attempt, name = attempt_of_label[spans.attempt.codes[rows]], spans.name.take(rows)
    group = spans.attribute(names.COLLECTIVE_GROUP, rows).codes
    peer = np.clip(spans.integers(names.COLLECTIVE_PEER, rows), -1, 2**31 - 1).astype(np.int32)
    call = _call_ids(spans, rows, attempt, group, peer)
    timed = ~spans.attribute(names.TIMING, rows).among(names.Timing.LAUNCH_ONLY)
    matched = timed & (np.bincount(call, timed)[call] > 1)
    # No rank can leave these before all have entered, so they end at nearly the same moment everywhere.
    meeting = name.map(lambda text: text.startswith(MEETINGS), False)

    if len(spans.machine.values) > 1:
        telling = matched & (meeting | (peer >= 0)) & ~spans.failed[rows]
        _find_offsets(spans, attempts, rows[telling], attempt[telling], call[telling])

    # The last rank to arrive waits for nobody, so the shortest span is the transfer.
    lengths = spans.end[rows[matched]] - spans.start[rows[matched]]
    transfer = np.where(matched, group_min(call[matched], lengths, len(rows))[call], 0)
    left_early = np.zeros(len(rows), bool)
    if len(some := np.flatnonzero(matched & ~meeting)):
        offset = clock_offsets(spans, attempts, attempt[some], rows[some])
        start, end = spans.start[rows[some]] - offset, spans.end[rows[some]] - offset
        arrived = group_max(call[some], start)[call[some]]
        left_early[some] = end < arrived - JITTER
        # Sends and receives that are launched as one batch end together, so even the last to arrive
        # can be held up by another peer.
        after_arrival = group_min(call[some], end)[call[some]] - arrived
        held_up = (peer[some] >= 0) & (after_arrival > 0) & (after_arrival < transfer[some] - 2 * JITTER)
        transfer[some[held_up]] = after_arrival[held_up]
    return Calls(rows, call, group, peer, timed, transfer, left_early)


def _call_ids(spans: Spans, rows: Array, attempt: Array, group: Array, peer: Array) -> Array:
    name, rank = spans.name.take(rows), spans.rank[rows]
    sequence = spans.integers(names.COLLECTIVE_SEQUENCE, rows)
    # A call without a number matches no other.
    sequence[sequence < 0] = -1 - np.flatnonzero(sequence < 0)
    sends = name.map(lambda text: "send" in text, False)
    sender, receiver = np.where(sends, rank, peer), np.where(sends, peer, rank)
    what = np.where(peer < 0, name.codes, sender), np.where(peer < 0, -1, receiver)
    return group_ids(attempt, group, *what, sequence).astype(np.int32)


def _find_offsets(spans: Spans, attempts: list[Attempt], rows: Array, attempt: Array, call: Array) -> None:
    machines = sorted(spans.machine.values)
    machine = spans.machine.take(rows).map({name: place for place, name in enumerate(machines)}.get, 0)
    # Noticing an end only ever makes it later, so the earliest on each machine is the truest.
    on_machine = group_ids(call, machine)
    end = group_min(on_machine, spans.end[rows])
    attempt, call, machine = (group_max(on_machine, column) for column in (attempt, call, machine))
    first = np.searchsorted(call, call)
    pair = group_ids(attempt, machine[first], machine)
    counts, medians = np.bincount(pair), group_quantile(pair, end - end[first], 0.5)
    ahead: list[dict[str, dict[str, int]]] = [defaultdict(dict) for _ in attempts]
    for index, member in enumerate(np.unique(pair, return_index=True)[1]):
        one, other = machines[machine[first[member]]], machines[machine[member]]
        if one != other and counts[index] >= _LEAST_PAIRS:
            ahead[attempt[member]][one][other] = int(medians[index])
            ahead[attempt[member]][other][one] = -int(medians[index])
    for each, differences in zip(attempts, ahead, strict=True):
        each.offsets = _sums_along_paths(differences, each.machines.values())


def _sums_along_paths(edges: dict[str, dict[str, int]], origins: Iterable[str]) -> dict[str, int]:
    """For each node, the sum along the shortest path from the first origin that reaches it."""
    sums: dict[str, int] = {}
    for origin in origins:
        if origin in sums or origin not in edges:
            continue
        sums[origin] = 0
        queue = deque([origin])
        while queue:
            node = queue.popleft()
            for other, value in edges[node].items():
                if other not in sums:
                    sums[other] = sums[node] + value
                    queue.append(other)
    return sums
