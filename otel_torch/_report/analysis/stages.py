"""Tells a pipeline from other traffic between ranks, and numbers its stages."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from otel_torch._common.names import Kind, Phase
from otel_torch._report.arrays import latest_before
from otel_torch._report.model import JITTER, Calls
from otel_torch._report.spans import Array, Spans

_Link = tuple[int, int]  # sender and receiver


def find_stages(spans: Spans, calls: Calls, of_attempt: Array) -> dict[int, int]:
    """Each rank's stage. `of_attempt` says for each code of `spans.attempt` whether it is this one.

    One rank feeds another if, in most steps, it sends after a forward and the other receives before one.
    A pipeline is a chain of such ranks.
    """
    wanted = (calls.peer >= 0) & of_attempt[spans.attempt.codes[calls.span]]
    if not wanted.any():
        return {}
    rows, peer = calls.span[wanted], calls.peer[wanted]
    own = of_attempt[spans.attempt.codes] & spans.has_step
    steps = np.bincount(spans.rank[own & spans.kind.among(Kind.RANK)], minlength=spans.rank.max() + 1)
    computing = spans.kind.among(Kind.PHASE) & spans.name.among(
        Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER
    )
    if not len(phases := np.flatnonzero(own & computing)):
        return {}
    is_forward = np.append(spans.name.take(phases).among(Phase.FORWARD), False)
    rank, sends = spans.rank[rows], spans.name.take(rows).map(lambda name: "send" in name, False)
    slack = np.minimum(JITTER, (spans.end[phases] - spans.start[phases]) // 2)
    before = latest_before(spans.rank[phases], spans.start[phases] + slack, rank, spans.start[rows])
    after = latest_before(spans.rank[phases], slack - spans.end[phases], rank, -spans.end[rows])

    def usual(chosen: Array) -> set[_Link]:
        counts = Counter(zip(rank[chosen].tolist(), peer[chosen].tolist(), strict=True))
        return {pair for pair, count in counts.items() if 2 * count >= steps[pair[0]]}

    feeding = sends & is_forward[before]
    links = usual(feeding) & {(sender, receiver) for receiver, sender in usual(~sends & is_forward[after])}
    # Ring attention also passes activations on, but from inside forward, and no rank comes first.
    inside = usual(feeding & (spans.start[rows] < (spans.end[phases] - slack)[before]))
    fed = {receiver for _, receiver in inside}
    return _places(links - {link for link in inside if {sender for sender, _ in inside} <= fed})


def _places(links: set[_Link]) -> dict[int, int]:
    """Each rank's place among those that it is linked to, however indirectly."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    for one, other in links:
        neighbours[one].add(other)
        neighbours[other].add(one)
    places: dict[int, int] = {}
    for first in sorted(neighbours):
        if first not in places:
            chain, newest = {first}, {first}
            while newest := {other for rank in newest for other in neighbours[rank]} - chain:
                chain |= newest
            places |= {rank: place for place, rank in enumerate(sorted(chain))}
    return places
