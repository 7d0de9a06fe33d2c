"""Sorts a run's spans into its attempts."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from otel_torch._analysis.spans import UNNAMED, Piece, SpanStore
from otel_torch._names import Kind


@dataclass
class _Group:
    id: str
    pieces: list[Piece]
    start: int
    end: int
    ranks: set[int]
    training: set[int]  # the ranks that have steps


def by_attempt(store: SpanStore, run_id: str) -> list[tuple[str, list[Piece]]]:
    if run_id != UNNAMED:
        _name_the_unnamed(store)
    attempts: dict[str, list[Piece]] = defaultdict(list)
    # In an order of their own, so that the report does not depend on the order of reading.
    for piece in sorted(store.pieces.values(), key=attrgetter("rank", "start")):
        if piece.process.run_id == run_id:
            attempts[piece.process.attempt].append(piece)
    if len(attempts) == 1:
        return list(attempts.items())
    return [(group.id, group.pieces) for group in _joined([_group(*item) for item in attempts.items()])]


def _name_the_unnamed(store: SpanStore) -> None:
    """Under an application's provider, a trace whose topmost span never ended names no run.

    It belongs with what the same rank sent last before it.
    """
    if not (unnamed := [piece for piece in store.pieces.values() if piece.process.run_id == UNNAMED]):
        return
    named: dict[int, list[Piece]] = defaultdict(list)
    for piece in sorted(store.pieces.values(), key=lambda piece: piece.start):
        if piece.process.run_id != UNNAMED:
            named[piece.rank].append(piece)
    for piece in unnamed:
        if index := bisect_right(named[piece.rank], piece.start, key=lambda other: other.start):
            piece.process = named[piece.rank][index - 1].process


def _group(name: str, pieces: list[Piece]) -> _Group:
    training = {piece.rank for piece in pieces if any(span.step is not None for span in piece.spans.values())}
    start, end = min(piece.start for piece in pieces), max(piece.end for piece in pieces)
    return _Group(name, pieces, start, end, {piece.rank for piece in pieces}, training)


def _joined(groups: list[_Group]) -> list[_Group]:
    """Until ranks meet, each has an attempt id of its own, and some never do meet."""
    joined: list[_Group] = []
    for group in sorted(groups, key=lambda group: (len(group.ranks) == 1, not group.training, group.start)):
        hosts = [other for other in joined if len(group.ranks) == 1 and _fits(group, other)]
        if host := min(hosts, key=lambda other: other.start, default=None):
            host.pieces += group.pieces
            host.training |= group.training
            host.end = max(host.end, group.end)
        else:
            joined.append(group)
    return joined


def _fits(lone: _Group, other: _Group) -> bool:
    if other.start < lone.end:
        return lone.start < other.end and lone.training.isdisjoint(other.training)
    # What came before the ranks met belongs to the attempt that followed, unless it got stuck there.
    kinds = {span.kind for piece in lone.pieces for span in piece.spans.values()}
    return kinds.isdisjoint((Kind.RANK, Kind.STALL))
