"""Pairs each collective across ranks, and learns from the pairs: transfer times, clocks and stages."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import TypeVar

from otel_torch import _names
from otel_torch._analysis.model import Attempt
from otel_torch._analysis.numbers import median
from otel_torch._analysis.spans import Span

_Node = TypeVar("_Node", int, str)

# No rank can leave these before all have entered, so they end at nearly the same moment everywhere.
_MEETINGS = ("all_", "reduce_scatter", "barrier")
# One odd pair of ends must not move a clock.
_LEAST_PAIRS = 3


class Calls:
    """The collectives of one attempt."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._calls: dict[tuple[object, ...], list[tuple[int, Span]]] = defaultdict(list)
        self._neighbours: dict[int, set[int]] = defaultdict(set)
        for piece in attempt.pieces:
            for span in piece.spans.values():
                if span.kind == _names.Kind.COLLECTIVE:
                    self._add(piece.rank, span)

    def _add(self, rank: int, span: Span) -> None:
        what: object = span.name
        if _names.COLLECTIVE_PEER in span.attributes:
            peer = span.number(_names.COLLECTIVE_PEER) or 0
            self._neighbours[rank].add(peer)
            self._neighbours[peer].add(rank)
            what = (rank, peer) if "send" in span.name else (peer, rank)
        sequence = span.number(_names.COLLECTIVE_SEQUENCE)
        if sequence is not None and span.attributes.get(_names.TIMING) != _names.Timing.LAUNCH_ONLY:
            self._calls[span.text(_names.COLLECTIVE_GROUP), sequence, what].append((rank, span))

    def transfer_times(self) -> dict[Span, int]:
        """How long each call took once every rank was there: as long as it took the last to arrive."""
        times: dict[Span, int] = {}
        for members in self._calls.values():
            if len(members) > 1:
                spans = [span for _, span in members]
                times.update(dict.fromkeys(spans, min([span.end - span.start for span in spans])))
        return times

    def last_arrivals(self) -> dict[int, float]:
        """For each rank, the share of its device-timed calls to which it came last."""
        calls: Counter[int] = Counter()
        last: Counter[int] = Counter()
        for members in self._calls.values():
            if len(members) > 1 and _names.DEVICE_STREAM in members[0][1].attributes:
                calls.update([rank for rank, _ in members])
                last[min(members, key=lambda member: member[1].end - member[1].start)[0]] += 1
        return {rank: count / calls[rank] for rank, count in last.items()}

    def clock_offsets(self) -> dict[str, int]:
        """How far each machine is ahead of the lowest rank's that it can be compared with."""
        machines = self._attempt.machines
        if len(set(machines.values())) < 2:
            return {}
        differences: dict[tuple[str, str], list[int]] = defaultdict(list)
        for (_, _, what), members in self._calls.items():
            if isinstance(what, str) and not what.startswith(_MEETINGS):
                continue
            ends: dict[str, int] = {}
            for rank, span in members:
                # Noticing an end only ever makes it later, so the earliest on each machine is the truest.
                if span.error is None and span.end < ends.get(machines[rank], span.end + 1):
                    ends[machines[rank]] = span.end
            first, *others = sorted(ends) or [""]
            for other in others:
                differences[first, other].append(ends[other] - ends[first])
        ahead: dict[str, dict[str, int]] = defaultdict(dict)
        for (first, other), values in differences.items():
            if len(values) >= _LEAST_PAIRS:
                ahead[first][other] = int(median(values))
                ahead[other][first] = -ahead[first][other]
        return _sums_along_paths(ahead, (machines[rank] for rank in sorted(machines)))

    def stages(self) -> dict[int, int]:
        """Each rank's place in its pipeline, which is a chain of ranks that send to one another."""
        edges = {rank: dict.fromkeys(peers, 0) for rank, peers in self._neighbours.items()}
        stages: dict[int, int] = {}
        for first in sorted(edges):
            if first not in stages:
                chain = sorted(_sums_along_paths(edges, [first]))
                stages.update({rank: place for place, rank in enumerate(chain)})
        return stages


def _sums_along_paths(edges: dict[_Node, dict[_Node, int]], origins: Iterable[_Node]) -> dict[_Node, int]:
    """For each node, the sum along the shortest path from the first origin that reaches it."""
    sums: dict[_Node, int] = {}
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
