"""Tells delays that have a cause from a busy machine's noise.

Noise comes in all sizes and falls on any rank. So delays count as a fault if they stand clear of all
smaller ones, or if one rank has far more than its share. Evidence is minus the logarithm of the chance
that noise alone would look so.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from math import log

import numpy as np

from otel_torch._report.arrays import places_in_group
from otel_torch._report.spans import Array

# Noise is taken to have a Pareto tail with this index, which is heavier than a loaded machine's.
_TAIL = 1.5
_ENOUGH_APART = 7.0
# Higher, because a rank that shares a core with something is unlucky for many steps in a row.
_ENOUGH_ON_ONE_RANK = 16.0
_LEAST_DELAYS = 3
_LEAST_GAP = 1.25
_ABOVE_BACKGROUND = 2
_ENOUGH_BY_REGULARITY = 10.0
# A fault's own delays vary, so those this close below its smallest are its own too.
_FRINGE = 0.7
# More delays than this prove themselves by their number.
_FEW = 12


@dataclass
class Delays:
    """Columns with a row for each delay in one phase, largest first."""

    size: Array
    row: Array  # of `Run.rank_steps`
    number: Array  # of the step
    rank: Array
    stage: Array
    peers: Array  # how many ranks its stage has
    warm_up: Array

    def __len__(self) -> int:
        return len(self.size)

    def __getitem__(self, chosen: Array | slice) -> Delays:
        return Delays(*(getattr(self, field.name)[chosen] for field in fields(self)))


class Sifting:
    """One phase's delays. Its faults can be told only once the noise in every phase is known."""

    def __init__(self, delays: Delays, next_size: float, ranks: int) -> None:
        """`next_size` is that of the largest delay that is too small to matter."""
        self._all, self._measured, self._ranks = delays, delays[~delays.warm_up], ranks
        self._apart = _without_strays(self._measured, _standing_apart(self._measured, next_size, ranks))
        self._on_one_rank = np.zeros(len(self._measured), bool)
        for stage in np.unique(self._measured.stage):
            own = self._measured.stage == stage
            self._on_one_rank[own] = _on_one_rank(self._measured[own])

    def unexplained(self) -> Array:
        return np.asarray(self._measured.size[~self._apart & ~self._on_one_rank])

    def faults(self, background: Array) -> Delays:
        """`background` is the unexplained delays of all phases, largest first."""
        measured, apart = self._measured, self._measured[self._apart]
        # A scheduler deals out time in slices, so its delays also leave gaps. But it spares no phase.
        noise = background[1 + len(apart) // 4 :][:1].sum()
        like_noise = len(apart) and apart.size[len(apart) // 2] < _ABOVE_BACKGROUND * noise
        found = self._apart & (not like_noise or _regularity(apart, self._ranks) >= _ENOUGH_BY_REGULARITY)
        found |= self._on_one_rank & ~np.isin(measured.rank, measured.rank[found])
        # Warm-up proves nothing, but a fault that is proved strikes there too.
        least = _FRINGE * measured.size[found].min(initial=np.inf)
        chosen = np.isin(self._all.rank, measured.rank[found]) & (self._all.size >= least)
        chosen[~self._all.warm_up] = found
        return self._all[chosen]


def _standing_apart(delays: Delays, next_size: float, ranks: int) -> Array:
    """The largest delays, down to a gap that noise would not leave."""
    sizes, count = np.append(delays.size, max(next_size, 1)), np.arange(_LEAST_DELAYS, len(delays) + 1)
    evidence = np.full(len(count), -np.inf)
    # A few strays may lie in the gap.
    for width in (np.ones_like(count), np.minimum(1 + count // 4, len(sizes) - count)):
        gap = sizes[count - 1] / sizes[count - 1 + width]
        # In such a tail, each count * index * log(size / next size) is a standard exponential.
        total = _TAIL * count * np.log(gap)
        strays = (width - 1) * (1 + np.log(np.maximum(1, total / width)))
        evidence = np.where(gap >= _LEAST_GAP, np.maximum(evidence, total - strays - np.log(count)), evidence)
    for place in np.flatnonzero(count <= _FEW):
        evidence[place] += _regularity(delays[: count[place]], ranks)
    if not (evidence > _ENOUGH_APART).any():
        return np.zeros(len(delays), bool)
    return np.asarray(delays.size > _FRINGE * sizes[count[evidence.argmax()] - 1])


def _regularity(delays: Delays, ranks: int) -> float:
    """What delays gain by being on one rank, and by coming at even intervals."""
    evidence = (len(delays) - 1) * log(ranks) if len(np.unique(delays.rank)) == 1 else 0
    strides = np.unique(np.diff(np.sort(delays.number)))
    return evidence + ((len(delays) - 2) * log(max(strides[0], 1)) if len(strides) == 1 else 0)


def _without_strays(delays: Delays, chosen: Array) -> Array:
    """Where one rank has most of them, another's single delay is noise that happened to be large."""
    counts = np.bincount(delays.rank, chosen)
    most = counts.max(initial=0)
    return chosen if most < 0.6 * chosen.sum() else chosen & (counts[delays.rank] > max(1, most // 8))


def _on_one_rank(delays: Delays) -> Array:
    """Among peers, the delays of ranks that have far more than their share of the largest."""
    ranks, seen, own = delays.peers[0], np.arange(1, len(delays) + 1), places_in_group(delays.rank) + 1
    found = np.zeros(len(delays), bool)
    if not len(places := np.flatnonzero((own >= _LEAST_DELAYS) & (own * ranks > 1.8 * seen))):
        return found
    seen, own = seen[places], own[places]
    others = (seen - own) * np.log(np.maximum(seen - own, 1) / (seen - seen / ranks))
    evidence = own * np.log(own * ranks / seen) + others - log(ranks)
    for rank in np.unique(delays.rank[places[evidence > _ENOUGH_ON_ONE_RANK]]):
        best = places[np.where(delays.rank[places] == rank, evidence, 0).argmax()]
        found |= (delays.rank == rank) & (delays.size >= delays.size[best])
    return found
