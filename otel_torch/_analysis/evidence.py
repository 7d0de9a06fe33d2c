"""Tells delays that have a cause from a busy machine's noise.

Noise comes in all sizes and falls on any rank. So delays count as a fault if they stand clear of all
smaller ones, or if one rank has far more than its share. Evidence is minus the logarithm of the chance
that noise alone would look so.
"""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from math import log
from typing import NamedTuple

from otel_torch._analysis.model import Step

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


class Delay(NamedTuple):
    size: float
    step: Step
    rank: int


class Delays(NamedTuple):
    """Those of one phase, among ranks that do the same work."""

    large: list[Delay]
    next_size: float  # of the largest that is too small to matter
    ranks: int


def after_warm_up(delays: list[Delay]) -> list[Delay]:
    return [delay for delay in delays if not delay.step.warm_up]


class Sifting:
    """One phase's delays. Its faults can be told only once the noise in every phase is known."""

    def __init__(self, phase: str, groups: list[Delays]) -> None:
        self.phase = phase
        self._all = sorted((delay for group in groups for delay in group.large), key=lambda d: -d.size)
        self.measured = after_warm_up(self._all)
        self._ranks = sum(group.ranks for group in groups)
        next_size = max(group.next_size for group in groups)
        self._apart = _without_strays(_standing_apart(self.measured, next_size, self._ranks))
        self._on_one_rank = [delay for group in groups for delay in _on_one_rank(group)]

    def unexplained(self) -> list[float]:
        suspects = {*self._apart, *self._on_one_rank}
        return [delay.size for delay in self.measured if delay not in suspects]

    def faults(self, background: list[float]) -> list[Delay]:
        """`background` is the unexplained delays of all phases, largest first."""
        faults = self._apart
        # A scheduler deals out time in slices, so its delays also leave gaps. But it spares no phase.
        noise = background[1 + len(faults) // 4 :][:1] or [0]
        if faults and faults[len(faults) // 2].size < _ABOVE_BACKGROUND * noise[0]:
            faults = faults if _regularity(faults, self._ranks) >= _ENOUGH_BY_REGULARITY else []
        blamed = {delay.rank for delay in faults}
        if not (faults := faults + [delay for delay in self._on_one_rank if delay.rank not in blamed]):
            return []
        # Warm-up proves nothing, but a fault that is proved strikes there too.
        ranks, least = {delay.rank for delay in faults}, _FRINGE * min(delay.size for delay in faults)
        return faults + [d for d in self._all if d.step.warm_up and d.rank in ranks and d.size >= least]


def _standing_apart(delays: list[Delay], next_size: float, ranks: int) -> list[Delay]:
    """The largest delays, down to a gap that noise would not leave. `delays` are largest first."""
    sizes = [*(delay.size for delay in delays), max(next_size, 1)]
    best, best_count = _ENOUGH_APART, 0
    for count in range(_LEAST_DELAYS, len(sizes)):
        # A few strays may lie in the gap.
        for width in {1, min(1 + count // 4, len(sizes) - count)}:
            if (gap := sizes[count - 1] / sizes[count - 1 + width]) < _LEAST_GAP:
                continue
            # In such a tail, each count * index * log(size / next size) is a standard exponential.
            total = _TAIL * count * log(gap)
            strays = width - 1 + (width - 1) * log(max(1, total / width))
            evidence = (
                total - strays - log(count) + (_regularity(delays[:count], ranks) if count <= _FEW else 0)
            )
            if evidence > best:
                best, best_count = evidence, count
    return [delay for delay in delays if delay.size > _FRINGE * sizes[best_count - 1]] if best_count else []


def _regularity(delays: list[Delay], ranks: int) -> float:
    """What delays gain by being on one rank, and by coming at even intervals."""
    evidence = (len(delays) - 1) * log(ranks) if len({delay.rank for delay in delays}) == 1 else 0
    strides = {after - before for before, after in pairwise(sorted(delay.step.number for delay in delays))}
    return evidence + ((len(delays) - 2) * log(max(strides.pop(), 1)) if len(strides) == 1 else 0)


def _without_strays(delays: list[Delay]) -> list[Delay]:
    """Where one rank has most of them, another's single delay is noise that happened to be large."""
    counts = Counter(delay.rank for delay in delays)
    most = max(counts.values(), default=0)
    if most < 0.6 * len(delays):
        return delays
    return [delay for delay in delays if counts[delay.rank] > max(1, most // 8)]


def _on_one_rank(group: Delays) -> list[Delay]:
    """The delays of ranks that have far more than their share of the largest."""
    delays, ranks = sorted(after_warm_up(group.large), key=lambda delay: -delay.size), group.ranks
    counts: Counter[int] = Counter()
    best: dict[int, tuple[float, float]] = {}  # evidence, and the size down to which it holds
    for seen, delay in enumerate(delays, 1):
        counts[delay.rank] += 1
        own = counts[delay.rank]
        if own >= _LEAST_DELAYS and own * ranks > 1.8 * seen:
            others = (seen - own) * log((seen - own) / (seen - seen / ranks)) if seen > own else 0
            evidence = own * log(own * ranks / seen) + others - log(ranks)
            if evidence > best.get(delay.rank, (_ENOUGH_ON_ONE_RANK, 0))[0]:
                best[delay.rank] = evidence, delay.size
    return [delay for delay in delays if delay.rank in best and delay.size >= best[delay.rank][1]]
